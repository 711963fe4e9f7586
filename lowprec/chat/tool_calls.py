"""Find the tool calls in an answer. Their form is learned from the chat template, by having it write two."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from lowprec.chat.control_tokens import unescape
from lowprec.chat.messages import Conversation
from lowprec.chat.templates import ChatFormat
from lowprec.chat.tool_arguments import Reader, Types, read_gemma, read_json, read_python, tagged_reader
from lowprec.errors import ConfigError
from lowprec.json_schema import Schema

Call = dict[str, Any]  # as in a dataset: {"type": "function", "function": {"name": ..., "arguments": {...}}}

_NAME, PROBE_ID = "probename", "probeid00"  # Mistral wants nine letters or digits
_ARGUMENTS = {"probekeya": "probevaluea", "probekeyb": "probevalueb"}
_ANY_NAME = r"[\w.-]+"


def as_call(name: str, arguments: dict[str, Any]) -> Call:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool's schema, with or without OpenAI's wrapping."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _argument_types(tools: list[dict], name: str) -> Types:
    with contextlib.suppress(LookupError, TypeError, AttributeError):  # an unknown tool, or a schema that says little
        schema = Schema([function_of(tool) for tool in tools if function_of(tool)["name"] == name][0]["parameters"])
        declared = next(schema.alternatives(schema.root), {}).get("properties", {})
        return {key: schema.types(part) for key, part in declared.items()}
    return {}


def _loose(text: str) -> str:
    """A pattern for `text` with any spacing, and with any name or id where it has the probe's."""
    pattern = r"\s*".join(re.escape(word) for word in text.split())
    return re.sub(f"{_NAME}|{PROBE_ID}", lambda _: _ANY_NAME, rf"\s*{pattern}\s*" if pattern else r"\s*")


@dataclass(frozen=True)
class CallForm:
    """Calls are written as: opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing."""

    opening: str
    middle: str
    between: str
    closing: str
    read_arguments: Reader
    written: str  # a whole answer in this form, with every special token that it needs

    @property
    def mark(self) -> str:
        """The text with which the calls start."""
        return re.split(r"\s|(?<=[>\]])", self.opening.strip(), maxsplit=1)[0]

    def parse(self, text: str, tools: list[dict]) -> tuple[str, list[Call]]:
        """What an answer says beside its calls, and the calls. One that is malformed or cut short stays text."""
        tail = f"({_ANY_NAME}){_loose(self.middle) if self.middle else ''}"
        first, later = (re.compile(_loose(before) + tail) for before in (self.opening, self.between))
        calls: list[Call] = []
        said, place = "", 0
        while found := (calls and later.match(text, place)) or first.search(text, place):
            try:
                arguments, end = self.read_arguments(text, found.end(), _argument_types(tools, found[1]))
                json.dumps(arguments, allow_nan=False)
            except (ValueError, RecursionError):
                break
            said += self._unclosed(text[place : found.start()]) if calls else text[: found.start()]
            calls.append(as_call(found[1], arguments))
            place = end
        return (said + self._unclosed(text[place:]) if calls else text), calls

    def _unclosed(self, text: str) -> str:
        rest = re.sub(rf"\A{_loose(self.closing)}", "", text).rstrip()
        return rest and f"\n{rest}"


def _written(chat: ChatFormat, count: int, ends: tuple[str, ...]) -> str:
    """An answer of so many calls, without the empty thought before it or the token that ends it."""
    parameters = {"type": "object", "properties": {key: {"type": "string", "description": "a"} for key in _ARGUMENTS}}
    tool = {"type": "function", "function": {"name": _NAME, "description": "a", "parameters": parameters}}
    answer = {"role": "assistant", "content": "", "tool_calls": [as_call(_NAME, _ARGUMENTS) | {"id": PROBE_ID}] * count}
    rendered = chat.transcript(Conversation([{"role": "user", "content": "Question"}, answer], [tool]), "A tool call")
    text = unescape(rendered.text[slice(*rendered.spans[-1])]).rpartition("</think>")[2].strip()
    text = re.sub(r"call\d{5}", PROBE_ID, text)  # as the calls were numbered, if they had to be
    return next((text.removesuffix(end) for end in ends if text.endswith(end)), text)


def _readers(after_name: str) -> Iterator[Reader]:
    yield from (read_json, read_python, read_gemma)
    to_key, to_value, to_next_key, *_ = re.split(r"probe(?:key|value)[ab]", after_name)
    before_key = commonprefix([to_key[::-1], to_next_key[::-1]])[::-1]
    yield tagged_reader(before_key, to_value, to_next_key.removesuffix(before_key))


def _learn(one: str, two: str) -> CallForm:
    opening, _, after_name = one.partition(_NAME)
    for read in _readers(after_name):
        for start in range(after_name.index("probekey") + 1):
            with contextlib.suppress(ValueError):
                arguments, end = read(after_name, start, {})
                if arguments == _ARGUMENTS:
                    closing = after_name[end:]
                    between, second, _ = two[len(opening) + len(_NAME) + end :].partition(_NAME)
                    between = between if second else closing + opening
                    return CallForm(opening, after_name[:start], between, closing, read, two)
    raise ValueError("its arguments are in no form that lowprec reads")


@functools.lru_cache(maxsize=4)
def _form_of(tokenizer: Any, templates: str, ends: tuple[str, ...]) -> CallForm | None:
    with contextlib.suppress(ConfigError, ValueError):
        chat = ChatFormat(tokenizer, None)
        return _learn(_written(chat, 1, ends), _written(chat, 2, ends))
    return None


def call_form(tokenizer: Any, stops: list[int]) -> CallForm | None:
    """How this model writes tool calls, or None if lowprec cannot read them. `stops` are the tokens that end a turn."""
    return _form_of(tokenizer, str(tokenizer.chat_template), tuple(tokenizer.convert_ids_to_tokens(stops)))
