"""The forms in which a dataset is read: answers to learn, pairs of a better and a worse one, or prompts alone."""

import dataclasses
import itertools
import operator
import re
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any, Literal, NamedTuple

from lowprec.data.columns import LABELS, NAMES, column_name
from lowprec.data.json_files import parse_json
from lowprec.data.messages import Conversation, as_text, is_answer, read_messages
from lowprec.data.preferences import Pair, find_pair
from lowprec.data.records import RecordReader, as_messages
from lowprec.data.spec import DatasetConfig
from lowprec.data.summary import Summary
from lowprec.data.text import Record, Records
from lowprec.errors import ConfigError

Form = Literal["examples", "pairs", "prompts"]
SIDES = ("chosen", "rejected")
TO_COME = "(the model's answer)"  # stands in for the answer of a row that has none
_PROMPT_COLUMNS = (*NAMES["input"], *NAMES["messages"], *NAMES["text"])
_JSON_MESSAGES = re.compile(r'\s*\[?\s*\{(?=.*"(role|from)"\s*:)\s*"(role|content|from|value)"\s*:', re.DOTALL)


class Continuation(NamedTuple):
    """Plain text, of which all from `start` on is the answer."""

    text: str
    start: int


Item = Conversation | Continuation | str


def _reader(cfg: DatasetConfig, summary: Summary, **roles: str) -> RecordReader:
    """A reader of ordinary examples, for which the user's `column_map` has these roles too."""
    kept = {role: column for role, column in (cfg.column_map or {}).items() if role not in SIDES}
    if "output" in roles and (conversation := kept.pop("messages", None) or kept.pop("text", None)):
        kept["input"] = conversation
    return RecordReader(dataclasses.replace(cfg, column_map=kept | roles), summary)


def _only(reader: RecordReader, record: Record, where: str) -> Conversation:
    prompts = {column: _parsed(record[column], where, column) for column in NAMES["input"] if column in record}
    [(_, conversation)] = reader.read(iter([(where, record | prompts)]))
    assert isinstance(conversation, Conversation)
    return conversation


class PairReader:
    """Gives two items for each record: its chosen answer, then its rejected one."""

    def __init__(self, cfg: DatasetConfig, summary: Summary) -> None:
        mapped = {role: column_name(column) for role, column in (cfg.column_map or {}).items()}
        if "output" in (*mapped, *cfg.templates) or cfg.train_on_input:
            raise ConfigError(
                "Pairs are compared by their answers, so column_map.output, template.output and train_on_input do not "
                "apply. Name the answers' columns with column_map.chosen and column_map.rejected."
            )
        self._cfg, self._summary, self._mapped = cfg, summary, mapped
        self._readers: dict[str, RecordReader] = {}
        self.expected = _reader(cfg, summary).expected.union(SIDES, mapped.values())

    def _pair(self, record: Record, where: str) -> Pair:
        found = find_pair(list(record)) or Pair(*SIDES)
        pair = Pair(*(self._mapped.get(side, getattr(found, side)) for side in SIDES))
        if pair.chosen == pair.rejected or not {pair.chosen, pair.rejected} <= record.keys():
            raise ConfigError(
                f"{where}: dpo needs a better and a worse answer, and the columns are {', '.join(record):.300}. "
                "Name them chosen and rejected, or set dataset.column_map.chosen and dataset.column_map.rejected."
            )
        return pair

    def read(self, records: Records) -> Iterator[tuple[str, Item]]:
        for where, record in records:
            pair = self._pair(record, where)
            rest = {column: cell for column, cell in record.items() if column not in (pair.chosen, pair.rejected)}
            cells = [_parsed(record[column], where, column) for column in (pair.chosen, pair.rejected)]
            has_prompt = (
                self._cfg.templates or self._mapped.keys() - {*SIDES, "system"} or rest.keys() & _PROMPT_COLUMNS
            )
            if all(_is_whole_conversation(cell, where) for cell in cells):
                items = self._conversations(rest, cells, where, "messages", pair.chosen)
            elif has_prompt:
                items = self._conversations(rest, cells, where, "output", pair.chosen)
            else:
                items = self._continuations(rest, cells, where, pair)
            self._summary.readings[f"rejected={pair.rejected}"] = None
            for item in items:
                yield where, dataclasses.replace(item, record=record) if isinstance(item, Conversation) else item

    def _conversations(self, rest: Record, cells: list[Any], where: str, role: str, column: str) -> list[Item]:
        if role == "messages" and (self._cfg.templates or self._mapped.keys() - {*SIDES, "system"}):
            role = "output"  # after the prompt that the user chose
        if (key := f"{role}={column}") not in self._readers:
            self._readers[key] = _reader(self._cfg, self._summary, **{role: column})
        chosen, rejected = (_only(self._readers[key], rest | {column: cell}, where) for cell in cells)
        alike = sum(
            1 for _ in itertools.takewhile(bool, map(operator.eq, chosen.messages[:-1], rejected.messages[:-1]))
        )
        for each in (chosen, rejected):  # the turns that both begin with are the prompt
            each.messages[:alike] = [turn | {"weight": 0} for turn in each.messages[:alike]]
        return [chosen, rejected]

    def _continuations(self, rest: Record, cells: list[Any], where: str, pair: Pair) -> list[Item]:
        """Two texts with no prompt of their own: that is the words with which both begin."""
        texts = [as_text(cell, where, column) for cell, column in zip(cells, (pair.chosen, pair.rejected), strict=True)]
        common = commonprefix(texts)
        start = len(common) if len(set(texts)) == 1 else max(common.rfind(" "), common.rfind("\n"))
        if start <= 0 and all(texts):
            raise ConfigError(
                f"{where} has no prompt: no column is named prompt, and its two answers do not begin alike. "
                "Name the prompt's column with dataset.column_map.input."
            )
        if self._cfg.system:
            raise ConfigError(f"{where} is plain text, which has no place for a system prompt. Remove system.")
        self._summary.readings[f"plain text={pair.chosen}"] = None
        self._summary.unread_columns |= dict.fromkeys(rest)
        return [Continuation(text, max(0, start)) for text in texts]


def _parsed(cell: Any, where: str, column: str) -> Any:
    """A table holds a message or a conversation as JSON."""
    is_json = isinstance(cell, str) and _JSON_MESSAGES.match(cell)
    return parse_json(cell, f"{where}, in {column}") if is_json else cell


def _is_whole_conversation(cell: Any, where: str) -> bool:
    turns = as_messages(cell)
    return turns is not None and read_messages(turns[:1], where)[0]["role"] in ("system", "user")


class PromptReader:
    """Reads rows as examples. One that has no answer is given `TO_COME`."""

    def __init__(self, cfg: DatasetConfig, summary: Summary) -> None:
        self._ordinary = RecordReader(cfg, summary)
        self._mapped, self._names_answer = cfg.column_map or {}, "output" in (*(cfg.column_map or {}), *cfg.templates)
        self._unanswered = self._ordinary if self._names_answer else _reader(cfg, summary, output=TO_COME)
        self._templates, self.expected = cfg.templates, self._ordinary.expected

    def _is_ordinary(self, record: Record) -> bool:
        """Whether it holds a conversation or one column that is plainly its answer."""
        if self._names_answer or "messages" in self._mapped:
            return True
        if record.keys() & NAMES["messages"] and not ("input" in self._mapped or self._templates):
            return True
        has_input = "input" in self._mapped or self._templates or record.keys() & NAMES["input"]
        return bool(has_input) and len(record.keys() & NAMES["output"]) == 1

    def read(self, records: Records) -> Iterator[tuple[str, Item]]:
        for where, record in records:
            if self._is_ordinary(record):
                conversation = _only(self._ordinary, record, where)
            else:
                labels = [record[column] for column in LABELS if isinstance(record.get(column), str)]
                answer = labels[0] if len(labels) == 1 else TO_COME
                conversation = _only(self._unanswered, record | {TO_COME: answer}, where)
            turns = conversation.messages
            if turns and turns[-1]["role"] == "assistant" and not is_answer(turns[-1]):
                turns.pop()
            if turns and turns[-1]["role"] != "assistant":
                turns.append({"role": "assistant", "content": TO_COME})
            yield where, dataclasses.replace(conversation, record=record)


def reader_for(form: Form, cfg: DatasetConfig, summary: Summary) -> RecordReader | PairReader | PromptReader:
    if form != "pairs" and (sides := (cfg.column_map or {}).keys() & SIDES):
        raise ConfigError(f"column_map.{min(sides)} is for preference data. Train on that with --config dpo.")
    if form == "examples":
        return RecordReader(cfg, summary)
    return PairReader(cfg, summary) if form == "pairs" else PromptReader(cfg, summary)
