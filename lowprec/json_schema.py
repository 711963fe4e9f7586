"""What a JSON schema says of a value: its types, whether it is valid, and the keys that may go unsaid."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from lowprec.errors import ConfigError

Node = Any  # a schema or a part of one: an object, or true or false
Additions = dict[int, dict[str, Any]]  # keys and values to add, by the id() of the object that lacks them

JSON_TYPES = frozenset({"object", "array", "string", "number", "integer", "boolean", "null"})
_NAMED_PARTS = ("properties", "patternProperties", "$defs", "definitions")
_LISTED_PARTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE_PARTS = ("items", "additionalProperties")
_STRING_OR_BRACE = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|\}')


def type_of(value: Any) -> str:
    """A JSON value's type, as a schema names it."""
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return next((name for kind, name in names.items() if isinstance(value, kind)), "null")


def rewritten(node: Node, rewrite: Callable[[dict], dict]) -> Node:
    """A copy in which `rewrite` has changed each part, the innermost first."""
    if not isinstance(node, dict):
        return node
    copy = dict(node)
    for key, part in node.items():
        if key in _NAMED_PARTS and isinstance(part, dict):
            copy[key] = {name: rewritten(each, rewrite) for name, each in part.items()}
        elif key in _LISTED_PARTS and isinstance(part, list):
            copy[key] = [rewritten(each, rewrite) for each in part]
        elif key in _SINGLE_PARTS:
            copy[key] = rewritten(part, rewrite)
    return rewrite(copy)


def all_parts(node: Node) -> list[dict]:
    """`node` and every schema within it."""
    parts: list[dict] = []

    def collect(part: dict) -> dict:
        parts.append(part)
        return part

    rewritten(node, collect)
    return parts


class Schema:
    """A whole schema. A `$ref` reaches only its own parts: nothing is ever fetched."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root

    def target(self, reference: Any) -> Node | None:
        """The part that a `$ref` points to; None unless it is a JSON pointer to one."""
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        node: Any = self.root
        try:
            for step in unquote(reference).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                node = node[int(step)] if isinstance(node, list) else node[step]
        except (LookupError, TypeError, ValueError):
            return None
        return node

    def alternatives(self, node: Node, seen: set[int] | None = None) -> Iterator[dict]:
        """The plain schemas of which a value must fit one, through references and unions."""
        seen = set() if seen is None else seen
        if node is True or node is None:
            yield {}
        if not isinstance(node, dict) or id(node) in seen:
            return
        seen.add(id(node))
        if "$ref" in node and "properties" not in node:
            yield from self.alternatives(self.target(node["$ref"]), seen)
        elif "properties" not in node and (branches := _branches(node)):
            for branch in branches:
                yield from self.alternatives(branch, seen)
        else:
            yield node

    def types(self, node: Node) -> set[str]:
        """The types that a value may have."""
        found: set[str] = set()
        for each in self.alternatives(node):
            if "const" in each or isinstance(each.get("enum"), list):
                found |= set(map(type_of, each.get("enum") or [each.get("const")]))
            elif isinstance(named := each.get("type"), str | list):
                found |= {named} if isinstance(named, str) else set(map(str, named))
            else:
                found |= JSON_TYPES
        return found

    def implied_values(self, node: dict) -> dict[str, Any]:
        """An object's required keys that an answer may leave out, each with its value: null, or else its default.

        OpenAI's clients make every key required, and a model that was trained without the empty ones never writes them.
        """
        implied = {}
        properties, required = node.get("properties"), node.get("required")
        for name in required if isinstance(properties, dict) and isinstance(required, list) else ():
            if not isinstance(name, str) or not isinstance(part := node["properties"].get(name), dict):
                continue
            if part.get("default") is not None and self.fault(part["default"], part) is None:
                implied[name] = part["default"]
            elif "null" in (types := self.types(part)) and types != JSON_TYPES and self.fault(None, part) is None:
                implied[name] = None
        return implied

    @functools.cached_property
    def implies_values(self) -> bool:
        return any(map(self.implied_values, all_parts(self.root)))

    @functools.cached_property
    def _validator(self) -> Any:
        import jsonschema  # which takes a tenth of a second
        import referencing

        try:
            jsonschema.Draft202012Validator.check_schema(self.root)
        except jsonschema.SchemaError as error:
            raise ConfigError(
                f"json_schema is not a valid schema: {error.message:.200}, at {error.json_path}."
            ) from None
        return jsonschema.Draft202012Validator(self.root, registry=referencing.Registry())

    def fault(self, value: Any, node: Node | None = None) -> str | None:
        """Why `value` does not fit the schema, or that part of it; None if it does."""
        from jsonschema.exceptions import best_match
        from referencing.exceptions import Unresolvable

        validator = self._validator if node is None else self._validator.evolve(schema=node)
        try:
            error = best_match(validator.iter_errors(value))
        except Unresolvable as reference:
            raise ConfigError(f"json_schema has a $ref to what is not a part of it: {reference.ref:.200}") from None
        return error and f"{error.message:.200}, at {error.json_path}"

    def part_for(self, value: Any, node: Node) -> dict:
        """The alternative of `node` that `value` is meant to fit."""
        kind = type_of(value)
        fitting = [each for each in self.alternatives(node) if kind in self.types(each)]
        if len(fitting) > 1:
            fitting = [each for each in fitting if self.fault(value, each) is None] or [
                each for each in fitting if self.fault(_added(value, self._additions(value, each)), each) is None
            ]
        return fitting[0] if fitting else {}

    def _additions(self, value: Any, node: Node) -> Additions:
        if not isinstance(value, dict | list):
            return {}
        node = self.part_for(value, node)
        additions: Additions = {}
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            additions |= self._additions(item, child_schema(node, key))
        if isinstance(value, dict):
            additions[id(value)] = {key: item for key, item in self.implied_values(node).items() if key not in value}
        return additions

    def completed(self, value: Any) -> Any:
        """`value` with the `implied_values` that it lacks."""
        return _added(value, self._additions(value, self.root))

    def completed_text(self, text: str) -> str:
        """The same for JSON text, of which nothing is changed: each addition goes just before its closing brace."""
        objects: list[dict] = []  # in the order in which they close

        def collect(each: dict) -> dict:
            objects.append(each)
            return each

        additions = self._additions(json.loads(text, object_hook=collect), self.root)
        closing = iter(objects)

        def close(found: re.Match) -> str:
            if found[0] != "}":
                return found[0]
            closed = next(closing)
            members = json.dumps(additions.get(id(closed), {}), ensure_ascii=False)[1:-1]
            return (", " if members and closed else "") + members + "}"

        return _STRING_OR_BRACE.sub(close, text)


def _branches(node: dict) -> list[Node]:
    for key in ("anyOf", "oneOf"):
        if isinstance(node.get(key), list):
            return node[key]
    return node["allOf"] if isinstance(node.get("allOf"), list) and len(node["allOf"]) == 1 else []


def child_schema(node: dict, key: str | int) -> Node:
    """The schema of an object's key, or of an array's item at that index."""
    if isinstance(key, str):
        return node.get("properties", {}).get(key, node.get("additionalProperties", True))
    first = node.get("prefixItems", [])
    return first[key] if key < len(first) else node.get("items", True)


def _added(value: Any, additions: Additions) -> Any:
    if isinstance(value, list):
        return [_added(item, additions) for item in value]
    if isinstance(value, dict):
        return {key: _added(item, additions) for key, item in value.items()} | additions.get(id(value), {})
    return value
