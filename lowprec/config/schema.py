"""A config dataclass seen as a tree of keys, and the ways between that tree and an instance."""

import dataclasses
import difflib
import enum
import functools
import json
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowprec.config.values import alternatives, convert, guess
from lowprec.errors import ConfigError

Tree = dict[str, Any]


def setting(default: Any, meaning: str, *, common: bool = False, secret: bool = False, **metadata: Any) -> Any:
    """A config's field, with its line in `--help`. Those that are `common` are listed first."""
    metadata |= {"meaning": meaning, "common": common}
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Key:
    kind: Any
    field: dataclasses.Field | None = None
    verbatim: bool = False

    @property
    def section(self) -> Any:
        """The dataclass, if this key holds other keys."""
        return next((option for option in alternatives(self.kind) if dataclasses.is_dataclass(option)), None)

    @property
    def optional(self) -> bool:
        return types.NoneType in alternatives(self.kind)

    def default(self) -> Any:
        assert self.field is not None
        factory = self.field.default_factory
        return self.field.default if factory is dataclasses.MISSING else factory()

    def child(self, name: str) -> "Key | None":
        if self.section:
            return keys(self.section).get(name) or (Key(Any) if open_field(self.section) else None)
        for option in alternatives(self.kind):
            if option is Any or (typing.get_origin(option) or option) is dict:
                return Key((typing.get_args(option) or (Any,))[-1], verbatim=self.verbatim)
        return None


@functools.cache
def keys(section: Any) -> dict[str, Key]:
    hints = typing.get_type_hints(section)
    return {
        field.name: Key(hints[field.name], field, bool(field.metadata.get("verbatim")))
        for field in dataclasses.fields(section)
        if field.init and not field.metadata.get("open")
    }


def open_field(section: Any) -> str | None:
    """The field that collects the keys meant for this section's `_component_`."""
    return next((field.name for field in dataclasses.fields(section) if field.metadata.get("open")), None)


def paths(section: Any, prefix: str = "") -> Iterator[str]:
    for name, key in keys(section).items():
        yield prefix + name
        if key.section:
            yield from paths(key.section, f"{prefix}{name}.")


def unknown_key(root: Key, path: str) -> ConfigError:
    def likeness(known: str) -> float:
        whole = difflib.SequenceMatcher(None, path.lower(), known).ratio()
        last = difflib.SequenceMatcher(None, path.lower().rpartition(".")[2], known.rpartition(".")[2]).ratio()
        same_section = path.rpartition(".")[0] == known.rpartition(".")[0]
        return last if same_section else max(whole - 0.1, last - 0.15)

    known = list(paths(root.section))
    nearest = max(known, key=likeness, default="")
    if likeness(nearest) >= 0.6:
        return ConfigError(f"Unknown key {path!r}. Did you mean {nearest!r}?")
    beside = [name for name in known if name.rpartition(".")[0] == path.rpartition(".")[0]]
    return ConfigError(f"Unknown key {path!r}. The keys here are: {', '.join(beside or keys(root.section)) or 'none'}.")


def find_key(root: Key, path: str) -> Key:
    key = root
    for name in path.split("."):
        child = key.child(name)
        if child is None:
            raise unknown_key(root, path)
        key = child
    return key


def _presets(key: Key) -> Tree:
    """Where a section's default differs from its class's, as in `default_factory=lambda: Section(x=1)`."""
    default = key.default()
    if not dataclasses.is_dataclass(default):
        return {}
    values = to_tree(default)
    try:
        stock = to_tree(key.section())
    except (TypeError, ConfigError):  # the class has required fields
        return values
    return {name: value for name, value in values.items() if value != stock.get(name)}


def with_defaults(section: Any, given: Tree) -> Tree:
    """`given`, with the default of every key that it leaves out."""
    tree = {}
    for name, key in keys(section).items():
        if key.section and isinstance(given.get(name), dict):
            tree[name] = with_defaults(key.section, _presets(key) | given[name])
        elif name in given:
            tree[name] = given[name]
        elif (default := key.default()) is not dataclasses.MISSING:
            tree[name] = to_tree(default)
    return given | tree


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def build(root: Key, given: Tree, path: str = "") -> Any:
    """The instance that `given` describes; `path` names a section of `root`."""
    section = (find_key(root, path) if path else root).section
    prefix = f"{path}." if path else ""
    known = keys(section)
    values: Tree = {}
    if extra := {name: guess(value) for name, value in given.items() if name not in known}:
        collector = open_field(section)
        if collector is None or not given.get("_component_"):
            raise unknown_key(root, prefix + next(iter(extra)))
        values[collector] = extra
    for name, key in known.items():
        value = given.get(name)
        if name not in given or (key.section and value is None and not key.optional):
            if key.default() is not dataclasses.MISSING:
                continue
            if not key.section:
                raise ConfigError(f"{prefix}{name} is required. Add {prefix}{name}=VALUE.")
            value = {}
        if key.section and isinstance(value, dict):
            values[name] = build(root, _presets(key) | value, prefix + name)
        elif key.section and value is not None:
            example = f"{prefix}{name}.{next(iter(keys(key.section)), 'KEY')}"
            raise ConfigError(f"{prefix}{name} is a section, not a value. Set its keys, as in {example}=VALUE.")
        elif key.field and key.field.metadata.get("takes_list") and _is_list_of_texts(value):
            values[name] = json.dumps(value, ensure_ascii=False)  # as the command line spells it
        else:
            values[name] = convert(value, key.kind, prefix + name)
    return section(**values)


def to_tree(value: Any) -> Any:
    """Plain dicts, lists and scalars, in the shape that a config file has."""
    if dataclasses.is_dataclass(value):
        section: Any = type(value)
        collector = open_field(section)
        declared = {name: getattr(value, name) for name in keys(section)}
        return to_tree(declared | (getattr(value, collector) if collector else {}))
    if isinstance(value, dict):
        return {name: to_tree(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_tree(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.name
    return str(value) if isinstance(value, Path) else value
