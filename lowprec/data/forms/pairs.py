"""Pairs of a better and a worse answer to one prompt."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

from lowprec.chat.messages import Conversation, as_text, read_messages
from lowprec.data.cells import parsed
from lowprec.data.config import DatasetConfig
from lowprec.data.forms.base import SIDES, Continuation, Item, read_conversations, reader_with_roles
from lowprec.data.preferences import Pair, find_pair
from lowprec.data.records import RecordReader, as_messages
from lowprec.data.summary import Summary
from lowprec.errors import ConfigError
from lowprec.readers.columns import NAMES, column_name
from lowprec.readers.json_files import as_record
from lowprec.readers.text import Record, Records

_PROMPT_COLUMNS = (*NAMES["input"], *NAMES["messages"], *NAMES["text"])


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
        self.expected = reader_with_roles(cfg, summary).expected.union(SIDES, mapped.values())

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
            self._summary.begin_pair()
            cells = [_side(record[column], where, column) for column in (pair.chosen, pair.rejected)]
            rest = _prompt_columns(record, pair, cells[0], where)
            has_prompt = (
                self._cfg.templates or self._mapped.keys() - {*SIDES, "system"} or rest.keys() & _PROMPT_COLUMNS
            )
            if all(_is_whole_conversation(cell, where) for cell in cells):
                items = self._sides(rest, _after_history(rest, cells, where), where, "messages", pair.chosen)
            elif has_prompt:
                items = self._sides(rest, cells, where, "output", pair.chosen)
            else:
                items = self._continuations(rest, cells, where, pair)
            self._summary.readings[f"rejected={pair.rejected}"] = None
            for item in items:
                yield where, dataclasses.replace(item, record=record) if isinstance(item, Conversation) else item

    def _sides(self, rest: Record, cells: list[Any], where: str, role: str, column: str) -> list[Item]:
        if role == "messages" and (self._cfg.templates or self._mapped.keys() - {*SIDES, "system"}):
            role = "output"  # after the prompt that the user chose
        if (key := f"{role}={column}") not in self._readers:
            self._readers[key] = reader_with_roles(self._cfg, self._summary, False, **{role: column})
        (chosen, *more), (rejected, *_) = (
            read_conversations(self._readers[key], rest | {column: cell}, where) for cell in cells
        )
        if more:
            raise ConfigError(f"{where} has one pair of answers and several instances. Give each a record of its own.")
        alike = sum(
            1 for _ in itertools.takewhile(bool, map(operator.eq, chosen.messages[:-1], rejected.messages[:-1]))
        )
        if any(turn["role"] != "assistant" for each in (chosen, rejected) for turn in each.messages[alike : alike + 1]):
            self._summary.flaw("the two sides differ before their answers, so they answer different prompts", where)
        for each in (chosen, rejected):  # the turns that both begin with are the prompt
            each.messages[:alike] = [turn | {"weight": 0} for turn in each.messages[:alike]]
        return [chosen, rejected]

    def _continuations(self, rest: Record, cells: list[Any], where: str, pair: Pair) -> list[Item]:
        """Two texts with no prompt of their own: that is the words with which both begin."""
        texts = [as_text(cell, where, column) for cell, column in zip(cells, (pair.chosen, pair.rejected), strict=True)]
        common = commonprefix(texts)
        has_words = len(set(texts)) > 1 and (common.isascii() or len(common.split()) > 1)  # Chinese has no spaces
        start = max(common.rfind(" "), common.rfind("\n")) if has_words else len(common)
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


def _side(cell: Any, where: str, column: str) -> Any:
    """One side of a pair: a text, a message or a conversation."""
    if isinstance(cell, list | dict) and cell and as_messages(cell) is None:
        raise ConfigError(f"{where}: {column} must be one answer, as a text or as messages, not {cell!r:.60}.")
    return "" if cell in ([], {}) else parsed(cell, where, column)


def _prompt_columns(record: Record, pair: Pair, chosen: Any, where: str) -> Record:
    """The columns beside a pair, without the chosen answer where a conversation among them ends with it."""
    rest = {column: cell for column, cell in record.items() if column not in (pair.chosen, pair.rejected)}
    if isinstance(rest.get("input"), dict) and "messages" in rest["input"]:  # OpenAI's form, with any tools
        rest |= as_record(rest.pop("input"), where)
    if _is_whole_conversation(chosen, where):
        return rest
    turns = read_messages(as_messages(chosen), where)
    answer = turns[-1]["content"] if turns else chosen
    for column in rest.keys() & NAMES["messages"]:
        if earlier := as_messages(parsed(rest[column], where, column)):
            [last] = read_messages(earlier[-1:], where, column)
            if answer and (last["role"], last["content"]) == ("assistant", answer):
                rest[column] = earlier[:-1]
    return rest


def _after_history(rest: Record, sides: list[Any], where: str) -> list[Any]:
    """Sides that begin with a question may follow earlier turns, which are then taken out of the column `prompt`."""
    earlier = as_messages(parsed(rest.get("prompt"), where, "prompt"))
    history = read_messages(earlier or [], where, "prompt")
    if not history or history[-1]["role"] != "assistant" or history[-1] in read_messages(as_messages(sides[0]), where):
        return sides
    del rest["prompt"]
    return [[*(earlier or ()), *(as_messages(side) or ())] for side in sides]


def _is_whole_conversation(cell: Any, where: str) -> bool:
    turns = as_messages(cell)
    return turns is not None and read_messages(turns[:1], where)[0]["role"] in ("system", "user")
