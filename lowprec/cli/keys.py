"""`tune run RECIPE --help`: the recipe's keys, with their values and what they take."""

import json
from collections.abc import Iterator
from typing import Any

from lowprec.cli import torchtune
from lowprec.cli.catalog import RECIPES, config_path
from lowprec.cli.runner import load_recipe
from lowprec.config.parse import merge
from lowprec.config.redact import redact
from lowprec.config.schema import Key, Tree, keys, with_defaults
from lowprec.config.values import accepted
from lowprec.config.yaml_text import read_yaml

_SETTING_WIDTH = 44  # columns


def _shown(value: Any) -> str:
    is_plain = isinstance(value, str) and value.isprintable()
    return value if is_plain else json.dumps(value, default=str).replace('"', "")


def _rows(section: Any, given: Tree, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each key with its value, and what it takes."""
    values = with_defaults(section, given)
    for name, key in keys(section).items():
        path, value = prefix + name, values.get(name)
        if key.section:
            if key.optional and value is None:
                yield f"{path}=null", "off until one of its keys is set"
            yield from _rows(key.section, value if isinstance(value, dict) else {}, f"{path}.")
        elif name not in values:
            yield f"{path}=", f"{accepted(key.kind)} (required)"
        elif path != "recipe":
            yield f"{path}={_shown(value)}", accepted(key.kind)


def list_keys(recipe: str, config: str | None) -> None:
    name, module = load_recipe("finetune" if recipe in torchtune.ALIASES else recipe)
    if config is None and name in RECIPES:
        config = torchtune.ALIASES.get(recipe) or RECIPES[name][0]
    file = read_yaml(config_path(config)) if config else {}
    if torchtune.is_torchtune(file):  # its keys are not ours
        config, file = None, {}
    file.pop("recipe", None)
    rows = list(_rows(module.Config, merge(Key(module.Config), file, ())))
    print(f"\nkeys of {recipe}, with {f'their values in --config {config}' if config else 'their defaults'}:")
    for setting, takes in rows:
        print(f"  {redact(setting):<{_SETTING_WIDTH}}  {takes}")
