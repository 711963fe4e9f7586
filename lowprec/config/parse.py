"""From a YAML tree and command-line overrides to a typed config, and back to YAML."""

import json
import os
from collections.abc import Iterable
from typing import Any

import yaml

from lowprec.config.interpolation import escape, interpolate, map_text
from lowprec.config.redact import redact
from lowprec.config.schema import Key, Tree, build, find_key, with_defaults
from lowprec.config.values import NULLS, is_text
from lowprec.config.yaml_text import MAX_DEPTH, Unquoted, parse_yaml
from lowprec.errors import ConfigError


class _Valued(str):
    """An override from Python, whose `value` is used as it is."""

    value: Any


def as_override(path: str, value: Any) -> str:
    """A key and a Python value as an override. Text is read as on the command line."""
    if isinstance(value, str | os.PathLike):
        return f"{path}={os.fspath(value)}"
    text = json.dumps(value, default=lambda other: str(other).removeprefix("torch."))
    override = _Valued(f"{path}={text}")
    override.value = json.loads(text)
    return override


def _assign(tree: Tree, root: Key, path: str, value: Any) -> None:
    """Set a dotted key. A mapping merges into what is there."""
    if path.count(".") >= MAX_DEPTH:
        raise ConfigError(f"{path:.60} is nested more than {MAX_DEPTH} levels deep, the limit for a config.")
    key = find_key(root, path)
    *sections, name = path.split(".")
    node = tree
    for section in (*sections, name) if isinstance(value, dict) else sections:
        if not isinstance(node.get(section), dict):
            node[section] = {}
        node = node[section]
    if not isinstance(value, dict):
        node[name] = None if key.section and value in NULLS else value
    elif key.section:
        for child, item in value.items():
            _assign(tree, root, f"{path}.{child}", item)
    else:
        node.update(value)


def _restore(tree: Tree, root: Key, path: str) -> None:
    find_key(root, path)
    *sections, name = path.split(".")
    node: Any = tree
    for section in sections:
        node = node.get(section) if isinstance(node, dict) else None
    if isinstance(node, dict):
        node.pop(name, None)


def _typed(text: str, key: Key, path: str) -> Any:
    """An override's value. A text field takes it as typed, except that `null` unsets an optional name or path."""
    if is_text(key.kind):
        return None if key.optional and not key.verbatim and text in ("null", "None", "") else text
    if text.lstrip().startswith(("[", "{")):
        return parse_yaml(text, f"The value of {path}")
    return Unquoted(text)


def merge(root: Key, file: Tree, overrides: Iterable[str]) -> Tree:
    """A config file's values after `overrides`, with every key checked against `root`."""
    tree: Tree = {}
    for name, value in file.items():
        _assign(tree, root, name, value)
    for override in overrides:
        path, equals, text = override.partition("=")
        if path.startswith("~") and not equals:
            _restore(tree, root, path[1:])
        elif isinstance(override, _Valued):
            _assign(tree, root, path, override.value)
        elif equals and path:
            _assign(tree, root, path, _typed(text, find_key(root, path), path))
        else:
            raise ConfigError(
                f"{override!r:.60} is not an override. Write key=value with no spaces around the =, "
                "and quote a value that holds spaces. A config file goes after --config."
            )
    return tree


def _refuse_alternatives(section: Key, typed: Tree, given: Tree, prefix: str = "") -> None:
    """An override of a key that is `instead_of` one that is set. A saved config lists both, so a file may have them."""
    for name, value in typed.items():
        key = section.child(name)
        if key and key.section and isinstance(value, dict):
            _refuse_alternatives(key, value, given[name], f"{prefix}{name}.")
        elif key and key.field and given.get(other := key.field.metadata.get("instead_of", "")) not in (None, *NULLS):
            raise ConfigError(f"{prefix}{other} takes the place of {prefix}{name}. Set one, not both.")


def parse_config(schema: Any, file: Tree, overrides: Iterable[str] = ()) -> Any:
    """An instance of the dataclass `schema`.

    One that leaves choices open has a method `settle`. That gives values to replace the file's, and values to replace
    the overrides too.
    """
    overrides = list(overrides)
    cfg = _parsed(schema, file, overrides)
    if not hasattr(cfg, "settle"):
        return cfg
    defaults, decided = cfg.settle()
    if not (defaults or decided):
        return cfg
    root = Key(schema)
    settled = [as_override(path, escape(value) if isinstance(value, str) else value) for path, value in decided.items()]
    return _parsed(schema, merge(root, file, [as_override(*item) for item in defaults.items()]), overrides + settled)


def _parsed(schema: Any, file: Tree, overrides: list[str]) -> Any:
    root = Key(schema)
    given = merge(root, file, overrides)
    _refuse_alternatives(root, merge(root, {}, overrides), given)
    return build(root, interpolate(given, with_defaults(schema, given), root))


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Quotes keep text such as "1e5" or "None" from being read back as a number or as unset.
        bare = text[:1].isalpha() and text.isprintable() and text.lower() not in ("none", "inf", "infinity", "nan")
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if bare else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def escaped(tree: Tree, schema: Any) -> Tree:
    """Resolved values, written so that interpolation leaves them as they are."""
    return map_text(tree, Key(schema), lambda text, key, _: text if key.verbatim else type(text)(escape(text)))


def to_yaml(tree: Tree, schema: Any) -> str:
    """YAML that `parse_config` reads back to the same values, hub tokens aside."""
    safe = map_text(escaped(tree, schema), Key(Any), lambda text, *_: redact(str(text)))
    return yaml.dump(safe, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
