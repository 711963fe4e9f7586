"""Released config keys and command-line flags remain. Additions are allowed."""

import dataclasses
import importlib
import json
import re
import typing
from pathlib import Path

import pytest

from lowprec.cli import main
from lowprec.decoding.sampling import Sampling

RELEASED = json.loads((Path(__file__).parent / "keys_and_flags.json").read_bytes())


def defaults(section, prefix=""):
    """The default of each key of a config dataclass as text, by dotted name."""
    found, types = {}, typing.get_type_hints(section)
    for field in dataclasses.fields(section):
        default = field.default
        if default is None and not prefix:  # a key of an answer is left to the model, and then to Sampling
            default = getattr(Sampling, field.name, None)
        found[prefix + field.name] = repr(default) if isinstance(default, int | float | str | tuple | None) else "..."
        for kind in typing.get_args(types[field.name]) or [types[field.name]]:
            if dataclasses.is_dataclass(kind):
                found |= defaults(kind, f"{prefix}{field.name}.")
    return found


@pytest.mark.parametrize("recipe", RELEASED["keys"])
def test_released_keys_keep_their_defaults(recipe):
    current = defaults(importlib.import_module(f"lowprec.recipes.{recipe}").Config)
    assert {key: current.get(key) for key in RELEASED["keys"][recipe]} == RELEASED["keys"][recipe]


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_released_flags_remain(command, capsys):
    assert main([command, "--help"]) == 0
    assert set(RELEASED["flags"][command]) <= set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", capsys.readouterr().out))
