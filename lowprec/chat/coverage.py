"""Which pieces of a conversation are not in the text that a template made of it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from lowprec.chat.messages import Conversation, Message
from lowprec.chat.turns import Span

# The kinds of piece, as the summary names them.
SYSTEM, TOOLS, MESSAGE, NAME = "the system prompt", "the list of tools", "a message", "a speaker's name"
REASONING, EARLIER_REASONING = "an answer's reasoning", "the reasoning of an earlier answer"
CALL, RESULT = "a tool call", "a tool's result"
BESIDE_CALL = "the text beside a tool call, or moves it past the call's end"

_KIND_OF_TEXT = {"system": SYSTEM, "user": MESSAGE, "assistant": MESSAGE, "tool": RESULT}


def _is_in(piece: str, text: str) -> bool:
    """Templates trim, indent and escape what they write, so failing the whole piece, each of its words will do."""
    if piece.strip() in text:
        return True
    return all(word in text or json.dumps(word)[1:-1] in text for word in set(re.findall(r"\w+", piece)))


def _words_of(value: Any) -> Iterator[str]:
    """The keys, texts and whole numbers in a JSON value. Templates spell the other values in several ways."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield str(key)
            yield from _words_of(item)
    elif isinstance(value, list):
        for item in value:
            yield from _words_of(item)
    elif type(value) in (str, int):
        yield str(value)


def _tool_pieces(tool: dict) -> Iterator[str]:
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    parameters = function.get("parameters")
    properties = parameters.get("properties", parameters) if isinstance(parameters, dict) else None
    yield from _words_of([function.get("name"), function.get("description")])
    if isinstance(properties, dict):
        yield from (str(name) for name, schema in properties.items() if isinstance(schema, dict))


def _pieces(message: Message, is_last: bool) -> Iterator[tuple[str, str]]:
    """Each piece of a message, after its kind."""
    content, calls = message["content"], message.get("tool_calls", ())
    reasoning = REASONING if is_last else EARLIER_REASONING
    if message["role"] == "assistant" and "</think>" in content:
        thought, _, content = content.partition("</think>")
        yield reasoning, thought.replace("<think>", "")
    yield reasoning, message.get("reasoning_content", "")
    yield BESIDE_CALL if calls else _KIND_OF_TEXT[message["role"]], content
    for call in calls:
        function = call["function"]
        yield from ((CALL, words) for words in _words_of([function["name"], function["arguments"]]))


def left_out(conversation: Conversation, text: str, spans: dict[int, Span]) -> set[str]:
    """The kinds of piece that `text` lacks. The pieces of a trained answer count only inside its own span."""
    messages = conversation.messages
    kinds = {TOOLS for tool in conversation.tools for piece in _tool_pieces(tool) if not _is_in(piece, text)}
    for index, message in enumerate(messages):
        place = text[slice(*spans[index])] if index in spans else text
        kinds |= {kind for kind, piece in _pieces(message, index == len(messages) - 1) if not _is_in(piece, place)}
        if message["role"] != "tool" and not _is_in(str(message.get("name", "")), text):  # a tool's is in its call
            kinds.add(NAME)
    return kinds
