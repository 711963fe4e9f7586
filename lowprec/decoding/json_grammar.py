"""A JSON schema as rules for llguidance, in two forms.

`in_schema_order` is llguidance's own: one line, with every required key, in the schema's order. It leads a model that
has never seen the schema. `in_any_order` takes every spelling of a valid value, so that it never pushes a model which
knows its answer: keys in any order, any spacing, any escape, and no need to write a key whose value is implied.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lowprec.json_schema import JSON_TYPES, KNOWN_FORMATS, WIDER_FORMATS, Node, Schema, all_parts, rewritten, type_of

_LEXER_STATES = 50_000  # that one answer may visit
MATCHER_BYTES = 1500 * _LEXER_STATES  # at the most, by llguidance's figure for a state
_LIMITS = LLParserLimits(
    max_items_in_row=5000, step_max_items=100_000, max_lexer_states=_LEXER_STATES, verbose_errors=False
)
# llguidance takes these for ASCII, and pydantic for Unicode.
_WORD = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}"
_UNICODE_CLASSES = {r"\w": f"[{_WORD}]", r"\W": f"[^{_WORD}]", r"\d": r"\p{Nd}", r"\D": r"\P{Nd}"}
_LARGEST_BOUND = 2**53  # llguidance holds bounds as doubles, and fails near 2**63
_MOST_KEYS = 63  # that a rule's 64-bit parameter can keep track of

_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_FOR_NUMBERS = _BOUNDS | {"multipleOf"}
_FOR_STRINGS = {"minLength", "maxLength", "pattern", "format"}
_FOR_ARRAYS = {"items", "prefixItems", "minItems", "maxItems"}
_FOR_OBJECTS = {"properties", "required", "additionalProperties"}
_BY_TYPE = {"type"} | _FOR_NUMBERS | _FOR_STRINGS | _FOR_ARRAYS | _FOR_OBJECTS
_OTHER_CONSTRAINTS = {
    *("$ref", "anyOf", "oneOf", "allOf", "enum", "const", "patternProperties", "minProperties", "maxProperties"),
    *("additionalItems", "$id", "$anchor"),
}

# Spacing is bounded, since a small model can otherwise write spaces until its tokens run out.
SHARED_RULES = r"""
SPACE: /[ \t\r\n]{1,64}/
GAP: /[ \t\r\n]{1,4}/
COMMA: SPACE? "," SPACE?
COLON: SPACE? ":" SPACE?
BEGIN_OBJECT: "{" SPACE?
END_OBJECT: SPACE? "}"
BEGIN_ARRAY: "[" SPACE?
END_ARRAY: SPACE? "]"
STRING: /"([^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u([0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))*"/
INTEGER: /-?(0|[1-9][0-9]*)(\.0{1,4})?([eE]\+?[0-9]{1,2})?/
NO_FRACTION: /\.0{1,4}/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?/
BELOW_ONE: /[1-9](\.[0-9]+)?[eE]-0?[1-9][0-9]?/
ABOVE_ONE: /[1-9](\.[0-9]+)?[eE]\+?[0-9]{1,2}/
any_value: STRING | NUMBER | "true" | "false" | "null" | any_object | any_array
any_object: BEGIN_OBJECT (STRING COLON any_value (COMMA STRING COLON any_value)* END_OBJECT | "}")
any_array: BEGIN_ARRAY (any_value (COMMA any_value)* END_ARRAY | "]")
"""  # noqa: E501


def compiled(vocabulary: LLTokenizer, *rules: str) -> LLMatcher:
    """A matcher for rules that define `start`. It may be in a state of error."""
    lark = LLMatcher.grammar_from_lark("\n".join([*rules, SHARED_RULES]))
    matcher = LLMatcher(vocabulary, lark, log_level=0, limits=_LIMITS)
    if not matcher.is_error():
        matcher.compute_bitmask()  # which each copy would otherwise work out afresh
    return matcher


def enforceable(root: dict[str, Any]) -> dict[str, Any]:
    """The same schema, with what pydantic writes and llguidance lacks said in other words."""
    schema = Schema(root)

    def reword(node: dict) -> dict:
        if isinstance(node.get("format"), str) and node["format"] not in KNOWN_FORMATS:
            del node["format"]  # such as "path", which asserts nothing
        names = list(schema.alternatives(node["propertyNames"])) if "propertyNames" in node else []
        if len(names) == 1 and isinstance(names[0].get("enum"), list) and "properties" not in node:
            values = node.get("additionalProperties", True)
            node |= {"properties": dict.fromkeys(map(str, names[0]["enum"]), values), "additionalProperties": False}
            del node["propertyNames"]
        return node

    schema = Schema(rewritten(root, reword))
    return rewritten(schema.root, lambda node: _with_required_tag(node, schema))


def _with_required_tag(union: dict, schema: Schema) -> dict:
    """A discriminated union's members cannot overlap once each must have its tag, even a tag with a default."""
    tag = union["discriminator"].get("propertyName") if isinstance(union.get("discriminator"), dict) else None
    if not isinstance(tag, str) or not isinstance(union.get("oneOf"), list) or "anyOf" in union:
        return union
    members = [member for each in union.pop("oneOf") for member in schema.alternatives(each)]
    return union | {"anyOf": [each | {"required": list({*each.get("required", ()), tag})} for each in members]}


def _within_doubles(node: dict) -> dict:
    bounds = {key: node[key] for key in _BOUNDS & node.keys() if type(node[key]) in (int, float)}
    for key, bound in bounds.items():
        if key.endswith("aximum") and bound > _LARGEST_BOUND:
            node[key] = _LARGEST_BOUND
        elif key.endswith("inimum") and bound < -_LARGEST_BOUND:
            node[key] = -_LARGEST_BOUND
    return node


def _with_unicode_classes(pattern: str, is_lax: bool) -> str:
    """A model that has to be led keeps to ASCII, where that is the narrower reading."""
    if not (is_lax or re.search(r"\\[WD]|\[\^", pattern)):
        return pattern
    return re.sub(r"\\.", lambda escape: _UNICODE_CLASSES.get(escape[0], escape[0]), pattern)


def _as_validated(node: dict, is_lax: bool) -> dict:
    """With its patterns and formats as `Schema.fault` reads them."""
    if isinstance(node.get("pattern"), str):
        node["pattern"] = _with_unicode_classes(node["pattern"], is_lax)
    if isinstance(parts := node.get("patternProperties"), dict):
        node["patternProperties"] = {_with_unicode_classes(key, True): part for key, part in parts.items()}
    if is_lax and isinstance(node.get("format"), str) and node["format"] in WIDER_FORMATS:
        node["allOf"] = [*node.get("allOf", ()), {"pattern": WIDER_FORMATS[node.pop("format")]}]
    return _within_doubles(node)


def in_schema_order(node: dict[str, Any], lenient: bool, is_lax: bool = False) -> str:
    """The body of a rule. `lenient` passes over keywords that cannot be enforced. `is_lax` takes every valid text."""
    # These also take the place of a schema's own `x-guidance`, which could let through what the schema forbids.
    style = {
        "item_separator": ", ?",
        "key_separator": ": ?",
        "whitespace_flexible": False,
        "whitespace_pattern": None,
        "json_allow_general_unicode_escapes": True,
        "coerce_one_of": lenient,
        "lenient": lenient,
    }
    node = rewritten(node, lambda part: _as_validated(part, is_lax))
    return f"%json {json.dumps(node | {'x-guidance': style})}"


def in_any_order(root: dict[str, Any], name: str, lenient: bool) -> str:
    """Rules that define `name`, to go with SHARED_RULES, for a schema that `in_schema_order` can enforce."""
    rules = _Rules(Schema(root), name, lenient)
    try:
        return "\n".join([f"{name}: {rules.of(root)}", *rules.lines])
    except _NeedsWholeSchema:
        return f"{name}: {in_schema_order(root, lenient, is_lax=True)}"


class _NeedsWholeSchema(Exception):
    """A part that only llguidance can enforce refers to other parts."""


def _spellings(value: Any) -> str:
    texts = {json.dumps(value), json.dumps(value, ensure_ascii=False)}
    return " | ".join(json.dumps(text) for text in sorted(texts))


def _up_to(limit: int) -> str:
    """A regular expression for the whole numbers from 1 to `limit`, which has several digits."""
    digits = str(limit)
    options = [digits, f"[1-9][0-9]{{0,{len(digits) - 2}}}"]
    for place, digit in enumerate(map(int, digits)):
        least = 0 if place else 1
        if digit > least:
            options.append(f"{digits[:place]}[{least}-{digit - 1}][0-9]{{{len(digits) - place - 1}}}")
    return f"/{'|'.join(options)}/"


class _Rules:
    def __init__(self, schema: Schema, prefix: str, lenient: bool) -> None:
        self._schema, self._prefix, self._lenient = schema, prefix, lenient
        self._names: dict[int, str] = {}
        self._count = 0
        self.lines: list[str] = []

    def _new_name(self) -> str:
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def _rule(self, body: str) -> str:
        self.lines.append(f"{(name := self._new_name())}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        self.lines.append(f"{(name := self._new_name().upper())}: {body}")
        return name

    def of(self, node: Node) -> str:
        """The name of the rule for a part of the schema."""
        if node is True:
            return "any_value"
        if not isinstance(node, dict):
            raise _NeedsWholeSchema
        if id(node) not in self._names:
            self._names[id(node)] = name = self._new_name()  # first, since a part may refer to itself
            self.lines.append(f"{name}: {' | '.join(self._options(node))}")
        return self._names[id(node)]

    def _by_llguidance(self, node: dict) -> str:
        if any("$ref" in part for part in all_parts(node)):
            raise _NeedsWholeSchema
        return self._rule(in_schema_order(node, self._lenient, is_lax=True))

    def _options(self, node: dict) -> list[str]:
        keywords = node.keys() & (_BY_TYPE | _OTHER_CONSTRAINTS)
        if keywords == {"$ref"}:
            return [self.of(self._schema.target(node["$ref"]))]
        if keywords in ({"anyOf"}, {"oneOf"}) or (keywords == {"allOf"} and len(node["allOf"]) == 1):
            return [self.of(branch) for branch in node[keywords.pop()] if branch is not False]
        named = node.get("type", JSON_TYPES)
        types = {named} if isinstance(named, str) else set(named)
        if keywords - {"type"} in ({"enum"}, {"const"}):
            values = node["enum"] if "enum" in node else [node["const"]]
            escaped = [value for value in values if type_of(value) == "string" and not value.isascii()]
            others = [self._terminal(" | ".join(map(_spellings, escaped)))] if escaped and "string" in types else []
            whole = [int(value) for value in values if type(value) in (int, float) and value % 1 == 0]
            if whole and types & {"integer", "number"}:
                others.append(self._terminal(" | ".join(f'"{value}.0"' for value in whole)))
            return [self._by_llguidance(node), *others]
        if not keywords <= _BY_TYPE:
            return [self._by_llguidance(node)]
        return [option for kind in sorted(types) for option in self._of_type(kind, node)]

    def _of_type(self, kind: str, node: dict) -> Iterator[str]:
        def only(keywords: set[str]) -> dict:
            return {key: node[key] for key in sorted(keywords & node.keys())}

        if kind == "object":
            yield self._object(node) if only(_FOR_OBJECTS) else "any_object"
        elif kind == "array":
            yield self._array(node)
        elif kind == "string":
            yield self._by_llguidance(only(_FOR_STRINGS) | {"type": kind}) if only(_FOR_STRINGS) else "STRING"
        elif kind in ("integer", "number") and only(_FOR_NUMBERS):
            bounded = self._by_llguidance(only(_FOR_NUMBERS) | {"type": kind})
            yield f"{bounded} NO_FRACTION?" if kind == "integer" else bounded
            if "multipleOf" not in node:
                yield from self._extreme_numbers(kind, node)
        else:
            yield {"integer": "INTEGER", "number": "NUMBER", "boolean": '"true" | "false"', "null": '"null"'}[kind]

    def _extreme_numbers(self, kind: str, node: dict) -> Iterator[str]:
        """Between bounds, llguidance takes no exponent, and no integer beyond a double's."""
        low = max(node.get("minimum", -math.inf), node.get("exclusiveMinimum", -math.inf))
        high = min(node.get("maximum", math.inf), node.get("exclusiveMaximum", math.inf))
        if kind == "number" and low <= 0 and high >= 1:
            yield "BELOW_ONE"
        if kind == "number" and low < 1 and high >= 1e100:
            yield "ABOVE_ONE"
        for sign, far, near, exclusive in (
            ("", high, low, "exclusiveMaximum"),
            ('"-" ', -low, -high, "exclusiveMinimum"),
        ):
            if _LARGEST_BOUND < far < 2**128 and near < _LARGEST_BOUND:
                limit = math.ceil(far) - 1 if exclusive in node else math.floor(far)
                yield self._terminal(f"{sign}({_up_to(limit)} & ~{_up_to(_LARGEST_BOUND - 1)})")

    def _array(self, node: dict) -> str:
        first, rest = node.get("prefixItems", []), node.get("items", True)
        least, most = int(node.get("minItems", 0)), node.get("maxItems")
        if most is not None and most >= 2**31:  # no answer is that long, and a rule cannot count so far
            most = None
        if rest is False:
            most = len(first) if most is None else min(most, len(first))
        if most == 0:
            return self._rule('BEGIN_ARRAY "]"')
        leading = [self.of(item) for item in (first or [rest])[: most and int(most)]]
        items = ""
        if most is None or most > len(leading):
            more = f"{{{max(least - len(leading), 0)},{'' if most is None else int(most) - len(leading)}}}"
            items = f"{self._rule(f'COMMA {self.of(rest)}')}{more}"
        for index in reversed(range(1, len(leading))):
            items = f"(COMMA {leading[index]} {items})" + ("?" if index >= least else "")
        return self._rule(f"BEGIN_ARRAY ({leading[0]} {items} END_ARRAY" + (")" if least else ' | "]")'))

    def _object(self, node: dict) -> str:
        """Each key has a bit in the rules' parameter, which is set once it is written. The needed ones come first."""
        others = node.get("additionalProperties", True)
        declared = dict.fromkeys(node.get("required", ()), others) | node.get("properties", {})
        implied = self._schema.implied_values(node)
        needed = [key for key in dict.fromkeys(node.get("required", ())) if key not in implied]
        keys = needed + [key for key, part in declared.items() if key not in needed and part is not False]
        if len(keys) > _MOST_KEYS:
            return self._by_llguidance(node | {"type": "object"})
        other_key = self._terminal(f"STRING & ~({' | '.join(map(_spellings, declared))})") if declared else "STRING"
        other = f"{other_key} COLON {self.of(others)}" if others is not False else ""
        if not keys:
            return self._rule(
                f'BEGIN_OBJECT ({other} (COMMA {other})* END_OBJECT | "}}")' if other else 'BEGIN_OBJECT "}"'
            )

        member, rest = self._new_name(), self._new_name()
        if_whole = f" %if is_ones([0:{len(needed)}])" if needed else ""
        pairs = (f"{self._terminal(_spellings(key))} COLON {self.of(declared[key])}" for key in keys)
        options = [f"{pair} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, pair in enumerate(pairs)]
        if other:  # unless the schema invites them, they wait: a model could make up keys without end
            options.append(f"{other} {rest}::_" + ("" if "additionalProperties" in node else if_whole))
        if_any_left = "" if other else f" %if not(is_ones([0:{len(keys)}]))"
        self.lines.append(f"{member}::_: {' | '.join(options)}")
        self.lines.append(f"{rest}::_: END_OBJECT{if_whole} | COMMA {member}::_{if_any_left}")
        return self._rule(f"BEGIN_OBJECT {member}::0x0" + ("" if needed else ' | BEGIN_OBJECT "}"'))
