"""A program written against the release's names, keys and flags still runs. Additions are allowed."""

import ast
import json
from pathlib import Path

import pytest

from tests.release import surface

RELEASED = json.loads((Path(__file__).parent / "surface.json").read_bytes())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def parsed(parameters):
    """The kind and the default (None if it has none) of each parameter, by name."""
    rows = ([*parameter.split(" ", 2), None] for parameter in parameters)
    return {row[0]: (row[1], row[2]) for row in rows}


def accepts_more(name, released, current):
    """A list of what is allowed may grow."""
    return name == "allowed" and set(ast.literal_eval(released)) <= set(ast.literal_eval(current))


def broken_calls(released, current):
    """Why a call that bound to the `released` parameters would fail, or mean something else, now."""
    old, new = parsed(released), parsed(current)
    positional = [name for name, (kind, _) in old.items() if kind in POSITIONAL]
    if [name for name, (kind, _) in new.items() if kind in POSITIONAL][: len(positional)] != positional:
        yield f"the positional parameters were {positional}"
    for name, (kind, default) in old.items():
        if name not in new or new[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is gone"
        elif default is not None and new[name][1] != default and not accepts_more(name, default, new[name][1]):
            yield f"the default of {name} was {default}"
    for name, (kind, default) in new.items():
        if name not in old and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and has no default"


@pytest.mark.parametrize(
    ("current", "breaks"),
    [
        (lambda a, b=1: None, False),
        (lambda a, b=1, c=2, *, d=3: None, False),
        (lambda a, c=2, b=1: None, True),
        (lambda a, b=2: None, True),
        (lambda a, *, b=1: None, True),
        (lambda a, b=1, *, c: None, True),
    ],
)
def test_the_comparison_tells_additions_from_breaks(current, breaks):
    assert any(broken_calls(surface.parameters(lambda a, b=1: None), surface.parameters(current))) == breaks


def test_released_calls_still_bind():
    problems = [
        f"{name}: {problem}"
        for name, released in RELEASED["signatures"].items()
        for problem in broken_calls(released, surface.parameters(surface.find(name)))
    ]
    assert problems == []


@pytest.mark.parametrize("recipe", surface.RECIPES)
def test_released_keys_keep_their_defaults(recipe):
    current = surface.config_keys(surface.find(f"lowprec.recipes.{recipe}:Config"))
    assert {key: current.get(key) for key in RELEASED["keys"][recipe]} == RELEASED["keys"][recipe]


@pytest.mark.parametrize("command", surface.COMMANDS)
def test_released_flags_remain(command):
    assert set(RELEASED["flags"][command]) <= set(surface.flags(command))
