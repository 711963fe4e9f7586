"""What a JSON schema says of a value: its types, whether it is valid, and the keys that may go unsaid."""

import contextlib
import contextvars
import functools
import json
import re
import time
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
MAX_CHECK_SECONDS = 2  # of CPU time, for one value
_DEADLINE: contextvars.ContextVar[float | None] = contextvars.ContextVar("deadline", default=None)

KNOWN_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_DAY = "(0[1-9]|1[0-9]|2[0-9])"
_DATE = f"[0-9]{{4}}-(02-{_DAY}|(0[469]|11)-({_DAY}|30)|(0[13578]|1[02])-({_DAY}|3[01]))"
_HOURS, _SIXTY = "([01][0-9]|2[0-3])", "[0-5][0-9]"
_TIME = rf"{_HOURS}:{_SIXTY}(:{_SIXTY}(\.[0-9]{{1,9}})?)?([zZ]|[+-]{_HOURS}:?{_SIXTY})?"
_AMOUNT = r"[0-9]{1,9}(\.[0-9]{1,9})?"
_HEX = "[0-9a-fA-F]"
# Where pydantic takes more than the RFC that llguidance follows, such as a time with no seconds or offset.
WIDER_FORMATS = {
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}([tT ]{_TIME})?$",
    "duration": f"^-?P(({_AMOUNT}[YMWD]){{1,4}}(T({_AMOUNT}[HMS]){{1,3}})?|T({_AMOUNT}[HMS]){{1,3}})$",
    "uuid": f"^({_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}|{_HEX}{{32}})$",
}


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


@functools.cache
def byte_vocabulary() -> Any:
    """For matching text with llguidance where no model is at hand. A token's number is its byte."""
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


@functools.cache
def _format_matcher(name: str) -> Any:
    from llguidance import LLMatcher

    keyword = {"pattern": WIDER_FORMATS[name]} if name in WIDER_FORMATS else {"format": name}
    return LLMatcher(byte_vocabulary(), LLMatcher.grammar_from_json_schema({"type": "string"} | keyword), log_level=0)


def _has_format(text: str, name: str) -> bool:
    """By the grammar that answers are held to, so that the check and the constraint cannot differ."""
    matcher = _format_matcher(name).deep_copy()
    tokens = list(json.dumps(text, ensure_ascii=False).encode(errors="replace"))
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """Patterns and unions can make validation take exponential time. Nested uses share the outermost limit."""
    token = _DEADLINE.set(_DEADLINE.get() or time.thread_time() + MAX_CHECK_SECONDS)
    try:
        yield
    except (TimeoutError, RecursionError):
        raise ConfigError(
            f"json_schema takes over {MAX_CHECK_SECONDS} seconds to check a value, or never gets to its end. "
            "Simplify its patterns, unions and $refs."
        ) from None
    finally:
        _DEADLINE.reset(token)


def _seconds_left() -> float:
    deadline = _DEADLINE.get()
    assert deadline is not None
    if (left := deadline - time.thread_time()) <= 0:
        raise TimeoutError
    return left


def _matches(pattern: str, text: str) -> bool:
    import regex  # which has a timeout, and Unicode's classes as pydantic does

    try:
        return regex.search(pattern, text, timeout=_seconds_left()) is not None
    except regex.error as error:
        raise ConfigError(f"json_schema has a malformed pattern, {pattern!r:.80}: {error}.") from None


@functools.cache
def _validator_class() -> Any:
    """Draft 2020-12, with formats asserted, and a look at the clock wherever the work can multiply."""
    from jsonschema import Draft202012Validator, ValidationError, validators  # which takes a tenth of a second

    def reference(validator: Any, target: str, value: Any, node: dict) -> Iterator[Any]:
        _seconds_left()
        yield from Draft202012Validator.VALIDATORS["$ref"](validator, target, value, node)

    def pattern(validator: Any, pattern: str, value: Any, node: dict) -> Iterator[Any]:
        if isinstance(value, str) and not _matches(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def format(validator: Any, name: str, value: Any, node: dict) -> Iterator[Any]:
        if isinstance(value, str) and name in KNOWN_FORMATS and not _has_format(value, name):
            yield ValidationError(f"{value!r} is not a {name!r}")

    def by_pattern(validator: Any, parts: dict, value: Any, node: dict) -> Iterator[Any]:
        for key in value if isinstance(value, dict) else ():
            for part in (part for pattern, part in parts.items() if _matches(pattern, key)):
                yield from validator.descend(value[key], part, path=key)

    def others(validator: Any, part: Node, value: Any, node: dict) -> Iterator[Any]:
        keys, patterns = value if isinstance(value, dict) else (), node.get("patternProperties", ())
        matched = {key: True for key in keys if any(_matches(pattern, key) for pattern in patterns)}
        declared = {"properties": node.get("properties", {}) | matched}
        yield from Draft202012Validator.VALIDATORS["additionalProperties"](validator, part, value, declared)

    keywords = {"$ref": reference, "pattern": pattern, "format": format}
    return validators.extend(
        Draft202012Validator, keywords | {"patternProperties": by_pattern, "additionalProperties": others}
    )


def _without_draft(node: Node) -> Node:
    """jsonschema would go over to its own validator for a part that names a draft."""
    return rewritten(node, lambda part: {key: value for key, value in part.items() if key != "$schema"})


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
        """An object's required keys that an answer may leave out, each with its value: its default, or else null.

        OpenAI's clients make every key required, and a model that was trained without the empty ones never writes them.
        They also drop a default that a factory makes, so in such an object a list or a mapping may be empty.
        """
        implied: dict[str, Any] = {}
        properties, required = node.get("properties"), node.get("required")
        if not (isinstance(properties, dict) and isinstance(required, list)):
            return {}
        for name in required:
            if not isinstance(name, str) or not isinstance(part := properties.get(name), dict):
                continue
            if part.get("default") is not None and self.fault(part["default"], part) is None:
                implied[name] = part["default"]
            elif "null" in (types := self.types(part)) and types != JSON_TYPES and self.fault(None, part) is None:
                implied[name] = None
            elif node.get("additionalProperties") is False and len(required) == len(properties):
                is_mapping = types == {"object"} and not any("properties" in each for each in self.alternatives(part))
                empty: list | dict = {} if is_mapping else []
                if (is_mapping or types == {"array"}) and self.fault(empty, part) is None:
                    implied[name] = empty
        return implied

    @functools.cached_property
    def implies_values(self) -> bool:
        return any(map(self.implied_values, all_parts(self.root)))

    @functools.cached_property
    def implies_inner_values(self) -> bool:
        """Whether any object but the outermost has `implied_values`."""
        *inner, _ = parts = all_parts(self.root)
        return any(map(self.implied_values, inner)) or any(part.get("$ref") == "#" for part in parts)

    @functools.cached_property
    def _validator(self) -> Any:
        import jsonschema
        import referencing

        try:
            jsonschema.Draft202012Validator.check_schema(self.root, format_checker=None)
        except jsonschema.SchemaError as error:
            raise ConfigError(
                f"json_schema is not a valid schema: {error.message:.200}, at {error.json_path}."
            ) from None
        return _validator_class()(_without_draft(self.root), registry=referencing.Registry())

    def fault(self, value: Any, node: Node | None = None) -> str | None:
        """Why `value` does not fit the schema, or that part of it; None if it does."""
        from jsonschema.exceptions import best_match
        from referencing.exceptions import Unresolvable

        validator = self._validator if node is None else self._validator.evolve(schema=_without_draft(node))
        try:
            with _time_limit():
                error = best_match(validator.iter_errors(value))
        except Unresolvable as reference:
            raise ConfigError(f"json_schema has a $ref to what is not a part of it: {reference.ref:.200}") from None
        return error and f"{error.message:.200}, at {error.json_path}"

    def part_for(self, value: Any, node: Node) -> dict:
        """The alternative of `node` that `value` is meant to fit."""
        kind = type_of(value)
        fitting = [each for each in self.alternatives(node) if kind in self.types(each)]
        if len(fitting) > 1:
            with _time_limit():
                fitting = [each for each in fitting if self.fault(value, each) is None] or [
                    each for each in fitting if self.fault(_added(value, self._additions(value, each)), each) is None
                ]
        return fitting[0] if fitting else {}

    def _additions(self, value: Any, node: Node) -> Additions:
        if not isinstance(value, dict | list):
            return {}
        _seconds_left()
        node = self.part_for(value, node)
        additions: Additions = {}
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            additions |= self._additions(item, child_schema(node, key))
        if isinstance(value, dict):
            additions[id(value)] = {key: item for key, item in self.implied_values(node).items() if key not in value}
        return additions

    def completed(self, value: Any) -> Any:
        """`value` with the `implied_values` that it lacks."""
        with _time_limit():
            return _added(value, self._additions(value, self.root))

    def completed_text(self, text: str) -> str:
        """The same for JSON text, of which nothing is changed: each addition goes just before its closing brace."""
        objects: list[dict] = []  # in the order in which they close

        def collect(each: dict) -> dict:
            objects.append(each)
            return each

        with _time_limit():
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
