"""One spelling for answers that are JSON: a single line, no \\u escapes, and each object's keys in one order.

A model learns the content sooner when the form never varies, and a schema's grammar then has no reason to interfere.
"""

import collections
import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lowprec.chat.messages import Conversation, Message, is_answer
from lowprec.errors import ConfigError
from lowprec.json_schema import Node, Schema, child_schema
from lowprec.readers.json_files import parse_json

SAMPLED_ANSWERS = 1000  # from which it is decided whether the answers are JSON, and how their keys are ordered
_USUAL = 0.9  # of the answers: so many being JSON, or having one key before another, makes that the rule
_MOST_ORDERED_KEYS = 100  # an object with more is a mapping, whose keys are data
_JSON_START = re.compile(r'\s*[{\[]+\s*["{]')

Path = tuple[str, ...]  # the keys that lead to an object


class _Number(float):
    """Keeps its spelling, since 1.50 may be a price."""

    def __init__(self, spelled: str) -> None:
        self.spelled = spelled


def split_reasoning(answer: str) -> tuple[str, str]:
    """Any reasoning in tags, and the rest. In an answer that opens as JSON, a tag is part of a string."""
    if "</think>" not in answer or _JSON_START.match(answer):
        return "", answer.strip()
    said = answer[answer.index("</think>") :].removeprefix("</think>").lstrip()
    if not _JSON_START.match(said):
        said = answer.rpartition("</think>")[2].lstrip()
    return answer[: len(answer) - len(said)], said.rstrip()


def _value(said: str) -> Any:
    """The value of a JSON text. Raises ConfigError for any other, or for one that repeats a key."""
    parse_json(said, "")
    return json.loads(said, parse_float=_Number)


def may_be_json(answer: str) -> bool:
    return split_reasoning(answer)[1].startswith(("{", "["))


def _structure(answer: str) -> dict | list | None:
    try:
        return _value(split_reasoning(answer)[1]) if may_be_json(answer) else None
    except ConfigError:
        return None


class CanonicalJson:
    """Keys follow the schema. Without one, they keep an order that nearly all answers have, and else are sorted."""

    def __init__(self, values: Iterable[Any], schema: dict[str, Any] | None) -> None:
        self.schema, self._schema = schema, None if schema is None else Schema(schema)
        self._before = collections.Counter[tuple[Path, str, str]]()  # how often one key came before another
        for value in values:
            self._count(value, ())

    @classmethod
    def for_answers(
        cls, answers: Iterable[str], schema: dict[str, Any] | None, earlier_schema: dict[str, Any] | None
    ) -> "CanonicalJson | None":
        """None if there is no schema and the answers are not JSON. Only as many are read as it takes to know."""
        values, others = [], 0
        for answer in itertools.islice(answers, SAMPLED_ANSWERS):
            if (value := _structure(answer)) is not None:
                values.append(value)
            elif (others := others + 1) > len(values) + 10:
                break
        is_json = values and len(values) >= _USUAL * (len(values) + others)
        if schema is not None:
            return cls(values, schema)
        return cls(values, earlier_schema) if is_json else None

    def _count(self, value: Any, path: Path) -> None:
        if isinstance(value, list):
            for item in value:
                self._count(item, path)
        elif isinstance(value, dict) and len(value) <= _MOST_ORDERED_KEYS:
            self._before.update((path, first, second) for first, second in itertools.combinations(value, 2))
            for key, item in value.items():
                self._count(item, (*path, key))

    def _usually_before(self, path: Path, first: str, second: str) -> bool:
        before, after = self._before[path, first, second], self._before[path, second, first]
        return before > 0 and before >= _USUAL * (before + after)

    def _ordered(self, keys: list[str], path: Path, node: dict) -> list[str]:
        ordered = [key for key in node.get("properties", ()) if key in keys]
        left = [key for key in keys if key not in ordered]
        pairs = itertools.permutations(left, 2) if len(left) <= _MOST_ORDERED_KEYS else ()
        if not any(self._before[path, first, second] for first, second in pairs):
            return ordered + left  # keys that were never seen together
        left.sort()
        while left:
            ready = (key for key in left if not any(self._usually_before(path, other, key) for other in left))
            ordered.append(next(ready, left[0]))
            left.remove(ordered[-1])
        return ordered

    def _text(self, value: Any, path: Path, node: Node) -> str:
        if isinstance(value, _Number):
            return value.spelled
        if not isinstance(value, dict | list):
            return json.dumps(value, ensure_ascii=False)
        node = self._schema.part_for(value, node) if self._schema else {}
        if isinstance(value, list):
            items = (self._text(item, path, child_schema(node, index)) for index, item in enumerate(value))
            return f"[{', '.join(items)}]"
        members = (
            f"{json.dumps(key, ensure_ascii=False)}: {self._text(value[key], (*path, key), child_schema(node, key))}"
            for key in self._ordered(list(value), path, node)
        )
        return f"{{{', '.join(members)}}}"

    def _checked(self, schema: Schema, said: str, where: str) -> Any:
        try:
            value = schema.completed(_value(said))
        except ConfigError:
            raise ConfigError(
                f"{where}: the answer is not JSON ({said!r:.60}), and json_schema is set. Correct the answer."
            ) from None
        if fault := schema.fault(value):
            raise ConfigError(
                f"{where}: the answer breaks json_schema: {fault}. Correct it, or set another generation.json_schema."
            )
        return value

    def _respelled(self, message: Message, where: str, must_fit: bool) -> Message:
        reasoning, said = split_reasoning(message["content"])
        value = self._checked(self._schema, said, where) if self._schema and must_fit else _structure(said)
        if not isinstance(value, dict | list):
            return message
        return message | {"content": reasoning + self._text(value, (), self._schema and self._schema.root)}

    def apply(self, conversation: Conversation, where: str, must_fit: bool) -> Conversation:
        """With its answers respelled. With `must_fit`, a last answer that breaks the schema is an error."""
        messages = list(conversation.messages)
        answers = [index for index, message in enumerate(messages) if is_answer(message)]
        for index in answers:
            if not messages[index].get("tool_calls"):
                messages[index] = self._respelled(messages[index], where, must_fit and index == answers[-1])
        return replace(conversation, messages=messages)
