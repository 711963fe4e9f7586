"""Read YAML with its scalars left as text, so that a field's type, not YAML's guess, decides what `no` or `007` is."""

import itertools
from pathlib import Path
from typing import Any

import yaml

from lowprec.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 10_000


class Unquoted(str):
    """A scalar written without quotes, which may be a number or a flag where the field has no type."""


class _Composer(yaml.SafeLoader):
    """Applies the limits while parsing, before a huge or deep document has cost time or stack."""

    depth = 0
    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.values += 1
        _check_limits(self.depth, self.values)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _check_limits(depth: int, values: int) -> None:
    if depth > MAX_DEPTH:
        raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} levels deep, the limit for a config")
    if values > MAX_VALUES:
        raise yaml.YAMLError(f"it holds more than {MAX_VALUES:,} values, the limit for a config")


def _value(node: yaml.Node, depth: int, counter: "itertools.count[int]") -> Any:
    _check_limits(depth, next(counter))  # again, because aliases multiply both
    if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
        raise yaml.MarkedYAMLError(problem=f"the tag {node.tag} is not supported", problem_mark=node.start_mark)
    if isinstance(node, yaml.ScalarNode):
        if node.tag.endswith(":null"):
            return None
        return node.value if node.style else Unquoted(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, depth + 1, counter) for item in node.value]
    inherited: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, child in node.value:
        value = _value(child, depth + 1, counter)
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key must be a plain name", problem_mark=key.start_mark)
        if key.value in own:
            raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
        parents = value if isinstance(value, list) else [value]
        if key.tag.endswith(":merge") and all(isinstance(parent, dict) for parent in parents):
            for parent in parents:
                inherited = parent | inherited
        else:
            own[key.value] = value
    return inherited | own


def parse_yaml(text: str | bytes, where: str) -> Any:
    """Dicts, lists, None and strings."""
    try:
        node = yaml.compose(text, _Composer)
        return None if node is None else _value(node, 1, itertools.count(1))
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{where} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "Indent with spaces, and put text that holds a colon, a backslash or braces in single quotes."
        raise ConfigError(f"{where}{line}: invalid YAML: {error.problem}. {remedy}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{where} is refused: {error}.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over {MAX_BYTES // 1024} KiB, the limit for a config. Is it a data file?")
    tree = parse_yaml(data, str(path))
    if not isinstance(tree, dict | None):
        raise ConfigError(f"{path} is not a config: it must hold `key: value` lines, with a space after each colon.")
    return tree or {}
