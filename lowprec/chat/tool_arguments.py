"""The ways in which chat templates write a tool call's arguments.

A reader takes a text and the place where the arguments start. It gives them and the place where they end, or raises
ValueError. `types` are those that the tool's schema allows, by argument.
"""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from lowprec.json_schema import type_of

Arguments = dict[str, Any]
Types = Mapping[str, Collection[str]]
Reader = Callable[[str, int, Types], tuple[Arguments, int]]

_NOT_A_LITERAL = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
_GEMMA_QUOTE = re.escape('<|"|>')
_GEMMA_PIECE = re.compile(rf"{_GEMMA_QUOTE}(?P<text>.*?){_GEMMA_QUOTE}|(?P<key>[\w.$-]+):|.", re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}


def read_json(text: str, start: int, types: Types) -> tuple[Arguments, int]:
    """{"city": "Oslo"}"""
    arguments, end = json.JSONDecoder().raw_decode(text, start)
    if not isinstance(arguments, dict):
        raise ValueError("not an object")
    return arguments, end


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _literal(node: ast.expr) -> Any:
    """A Python literal as JSON would give it. Nothing is run."""
    return json.loads(json.dumps(ast.literal_eval(_JsonWords().visit(node))))


def read_python(text: str, start: int, types: Types) -> tuple[Arguments, int]:
    """(city='Oslo')"""
    ends = [start + found.end() for found in re.finditer(r"\)", text[start:])] if text.startswith("(", start) else []
    for end in ends:
        with contextlib.suppress(*_NOT_A_LITERAL):
            call = ast.parse(f"tool{text[start:end]}", mode="eval").body
            if isinstance(call, ast.Call) and not call.args and all(keyword.arg for keyword in call.keywords):
                return {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}, end
    raise ValueError("not a call")


def read_gemma(text: str, start: int, types: Types) -> tuple[Arguments, int]:
    """{city:<|"|>Oslo<|"|>}, which is JSON with bare keys and other quotes."""
    as_json, depth = "", 0
    for piece in _GEMMA_PIECE.finditer(text, start):
        if piece["text"] is not None:
            as_json += json.dumps(piece["text"])
        else:
            as_json += f'"{piece["key"]}":' if piece["key"] else piece[0]
        depth += {"{": 1, "}": -1}.get(piece[0], 0)
        if depth == 0:
            return read_json(as_json, 0, types)[0], piece.end()
    raise ValueError("not closed")


def tagged_reader(before_key: str, before_value: str, after_value: str) -> Reader:
    """<parameter=city>Oslo</parameter> and the like, where only the tool's schema can tell 7 from "7"."""
    between = re.escape(before_value).replace("true", "(?:true|false)")  # DeepSeek says here whether it is a string
    pair = re.compile(rf"{re.escape(before_key)}([^\s<>]+?){between}(.*?){re.escape(after_value)}", re.DOTALL)

    def read(text: str, start: int, types: Types) -> tuple[Arguments, int]:
        arguments = {}
        while found := pair.match(text, start):
            key, value, start = found[1], found[2], found.end()
            arguments[key] = _typed(value, types.get(key, ()))
        if text.startswith(before_key, start):
            raise ValueError("an argument is not closed")
        return arguments, start

    return read


def _typed(written: str, types: Collection[str]) -> Any:
    """The value that `written` spells, unless the argument can be a string and cannot be that."""
    value = _value_or_text(written)
    kind = type_of(value)
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    return written if "string" in types and (kind == "string" or not is_allowed) else value


def _value_or_text(written: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(written)
    with contextlib.suppress(*_NOT_A_LITERAL):
        return _literal(ast.parse(written, mode="eval").body)
    return written
