"""`tune run RECIPE --help`: the recipe's keys, with their values and meanings.

A built-in recipe imports torch, which takes seconds. So its keys are read from keys.tsv, which `make keys` writes.
"""

import csv
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lowprec.cli import torchtune
from lowprec.cli.catalog import RECIPES, config_path
from lowprec.cli.runner import load_recipe
from lowprec.config.redact import redact
from lowprec.config.schema import Tree, keys, with_defaults
from lowprec.config.values import accepted
from lowprec.config.yaml_text import read_yaml

BUILT_IN_KEYS = Path(__file__).with_name("keys.tsv")
_SETTING_WIDTH = 44  # columns


class Row(NamedTuple):
    group: str  # common, other, or section for one that is off until one of its keys is set
    path: str
    default: str
    meaning: str


def _shown(value: Any) -> str:
    is_plain = isinstance(value, str) and value.isprintable()
    return value if is_plain else json.dumps(value, default=str).replace('"', "")


def describe(section: Any, given: Tree, prefix: str = "", is_optional: bool = False) -> Iterator[Row]:
    """A row for each key of a config's class. One with no stated meaning gives its type."""
    defaults = with_defaults(section, given)
    for name, key in keys(section).items():
        assert key.field
        path, default, meaning = prefix + name, defaults.get(name), key.field.metadata.get("meaning")
        if key.section:
            if key.optional and default is None:
                yield Row("section", path, "null", f"{meaning or 'A section'}; off until one of its keys is set")
            yield from describe(key.section, default or {}, f"{path}.", is_optional or default is None)
        elif key.default() is dataclasses.MISSING:
            yield Row("other", path, "", f"{meaning or accepted(key.kind)} (required)")
        elif path != "recipe":
            is_common = key.field.metadata.get("common") and not is_optional
            yield Row("common" if is_common else "other", path, _shown(default), meaning or accepted(key.kind))


def built_in_table() -> list[list[str]]:
    return [[name, *row] for name in RECIPES for row in describe(load_recipe(name)[1].Config, {})]


def _rows(recipe: str) -> list[Row]:
    if recipe not in RECIPES:
        return list(describe(load_recipe(recipe)[1].Config, {}))
    with BUILT_IN_KEYS.open(encoding="utf-8", newline="") as file:
        return [Row(*row) for name, *row in csv.reader(file, delimiter="\t") if name == recipe]


def flattened(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        yield prefix + name, value
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")


def list_keys(recipe: str, config: str | None) -> None:
    name = "finetune" if recipe in torchtune.ALIASES else recipe
    rows = _rows(name)
    if config is None and name in RECIPES:
        config = torchtune.ALIASES.get(recipe) or RECIPES[name][0]
    file = read_yaml(config_path(config)) if config else {}
    if torchtune.is_torchtune(file):  # its keys are not ours
        config, file = None, {}
    given = {path: value for path, value in flattened(file) if value is not None}
    print(f"\nkeys of {recipe}, with {f'their values in --config {config}' if config else 'their defaults'}:")
    for row in sorted(rows, key=lambda row: row.group != "common"):
        if row.group == "section" and any(f"{path}.".startswith(f"{row.path}.") for path in given):
            continue
        setting = f"{row.path}={_shown(given[row.path]) if row.path in given else row.default}"
        print(f"  {redact(setting):<{_SETTING_WIDTH}}  {row.meaning}")


def write_built_in_keys() -> None:
    with BUILT_IN_KEYS.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows(built_in_table())
