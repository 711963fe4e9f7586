"""From a record to the conversation or the document that it holds."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

from lowprec.chat.messages import (
    ROLES,
    Conversation,
    Message,
    as_list,
    as_text,
    own_system,
    read_messages,
    read_tools,
    with_system,
)
from lowprec.data.advice import column_advice
from lowprec.data.cells import parsed, spells_messages
from lowprec.data.column_templates import breaks_json, empty_fields, fill
from lowprec.data.config import DatasetConfig
from lowprec.data.preferences import Pair, pair_refusal, rejecting_column
from lowprec.data.roles import Reading, RoleFinder, Roles, UnknownLayout
from lowprec.data.summary import Summary
from lowprec.data.texts import PAIR_JOINER
from lowprec.errors import ConfigError
from lowprec.readers.columns import NAMES
from lowprec.readers.json_files import as_record
from lowprec.readers.text import Record, Records
from lowprec.shell import quoted

_TOOL_COLUMNS = ("tools", "functions")
_RECORDS_FOR_ADVICE = 200


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def as_messages(cell: Any) -> Any:
    """The messages in an input or output cell, in the form that `read_messages` takes; None if it is not such."""
    if isinstance(cell, dict) and str(cell.get("role") or cell.get("from")).strip().lower() in ROLES:
        return [cell]
    return cell if _is_conversation(cell) else None


def _history(cell: Any, where: str) -> list[Message]:
    """Alpaca's earlier turns: pairs of a question and its answer."""
    turns = []
    for item in as_list(cell, where, "history"):
        if isinstance(item, list) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            turns.append(item)
    return turns


def _has_history(record: Record) -> bool:
    """Whether `history` holds turns, rather than something else by that name, such as a patient's."""
    cell = record.get("history")
    if isinstance(cell, str):
        return re.match(r"\s*(\[\s*[\[{\]]|$)", cell) is not None
    return cell is None or (isinstance(cell, list) and all(isinstance(item, list | dict) for item in cell))


def _said(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in messages]


def _joined(asked: list[Message], answered: list[Message]) -> list[Message]:
    """An input and its output, which may be a whole conversation that repeats it. Only what follows it is trained."""
    for start in range(len(answered) - len(asked)):
        end = start + len(asked)
        if _said(answered[start:end]) == _said(asked) and not (start and answered[0]["role"] == "assistant"):
            asked, answered = answered[:start] + asked, answered[end:]
            break
    return [turn | {"weight": 0} for turn in asked] + answered


class RecordReader:
    """Reads each record by the columns that it has, so the files of one dataset may differ."""

    def __init__(self, cfg: DatasetConfig, summary: Summary, heeds_verdicts: bool = True) -> None:
        self._heeds_verdicts = heeds_verdicts  # whether `label: false` can mark the output as a bad one
        self.cfg, self.summary, self.templates = cfg, summary, cfg.templates
        self._finder = RoleFinder(cfg, summary)
        self.expected = self._finder.expected  # the names by which to find a table's header
        self._last: Reading | None = None

    def read(self, records: Records) -> Iterator[tuple[str, Conversation | str]]:
        """The conversations and documents of one file, each with where it is."""
        self._last = None
        for where, record in records:
            for example in self._instances(record, where):
                try:
                    item = self._read(example, where)
                except UnknownLayout as error:
                    sample = [example]
                    with contextlib.suppress(ConfigError):  # a broken record further on is reported in its turn
                        sample.extend(later for _, later in itertools.islice(records, _RECORDS_FOR_ADVICE))
                    raise ConfigError(f"{error} {column_advice(sample, error.free, error.known)}") from None
                if item is not None:
                    yield where, item

    def _instances(self, record: Record, where: str) -> list[Record]:
        """The record, or Self-Instruct's several examples of one instruction."""
        if self.templates or "instruction" not in record or not _is_conversation(record.get("instances")):
            return [record]
        shared = {column: cell for column, cell in record.items() if column != "instances"}
        return [shared | as_record(instance, where) for instance in record["instances"]]

    def _read(self, record: Record, where: str) -> Conversation | str | None:
        if self._last is None or self._last.columns != tuple(record):
            self._last = self._finder.reading(record, where)
        roles, unread, pair = self._last.roles, list(self._last.unread), self._last.pair
        if "text" in roles:
            if self.cfg.system:
                raise ConfigError(f"{where} is plain text, which has no place for a system prompt. Remove system.")
            self.summary.unread_columns |= dict.fromkeys(unread)
            return self._text("text", roles, record, where)
        if self._heeds_verdicts and (verdict := rejecting_column(record, unread)):
            self._drop_rejected(verdict, roles, where)
            return None
        cells = self._with_messages(roles, record, where, pair)
        conversation = self._conversation(roles, cells, where, unread)
        conversation.record = record
        by_name = not self._finder.chosen_by_user
        if pair and by_name and not self._ends_with_chosen(conversation, record[pair.chosen], where):
            raise pair_refusal(pair, record, where)
        self.summary.unread_columns |= dict.fromkeys(unread)
        self.summary.unread_keys |= dict.fromkeys(conversation.unread_keys)
        return conversation

    def _with_messages(self, roles: Roles, record: Record, where: str, pair: Pair | None) -> Record:
        """The record with the messages that its input and output spell. One alone may be meant as text."""
        columns = [roles[role][0] for role in ("input", "output") if roles.get(role)]
        spelled = [column for column in columns if column not in NAMES["messages"] and spells_messages(record[column])]
        if len(spelled) == 2 or (pair and pair.chosen in spelled):
            return record | {column: parsed(record[column], where, column) for column in spelled}
        for column in spelled:
            self.summary.flaw(f"{column} is used as text, though it spells messages; JSON Lines can hold those", where)
        return record

    def _drop_rejected(self, verdict: str, roles: Roles, where: str) -> None:
        if not self._finder.chosen_by_user:
            role = "output" if "output" in roles else "messages"
            raise ConfigError(
                f"{where} is preference data: {verdict} marks its answer as a bad one, and fine-tuning learns from "
                f"good answers only. To train on those, set column_map.{role}={quoted(roles[role][0])} in the "
                "dataset's section."
            )
        self.summary.tally["rejected"] += 1

    @staticmethod
    def _ends_with_chosen(conversation: Conversation, chosen: Any, where: str) -> bool:
        """Some preference datasets also have a column for fine-tuning, which repeats the chosen answer."""
        turns = read_messages(as_messages(chosen), where)
        answer = turns[-1]["content"] if turns else chosen
        return _said(conversation.messages[-1:]) == [("assistant", answer)]

    def _text(self, role: str, roles: Roles, record: Record, where: str) -> str:
        if role not in self.templates:
            cells = [as_text(record[column], where, column) for column in roles.get(role, ())]
            return "\n\n".join(cell for cell in cells if cell.strip())
        if breaks_json(self.templates[role], record, where):
            advice = "write a field as {name|json}, with no quotes around it"
            self.summary.flaw(f"a value breaks the JSON of template.{role}; {advice}", where)
        for column in sorted(empty_fields(self.templates[role], record)):
            self.summary.flaw(f"template.{role} finds {column} empty", where)
        return fill(self.templates[role], record, where)

    def _conversation(self, roles: Roles, record: Record, where: str, unread: list[str]) -> Conversation:
        """Columns that turn out to hold tools or earlier turns are removed from `unread`."""
        keys: list[str] = []
        pair = None

        def turns(role: str, speaker: str) -> list[Message]:
            if roles[role]:
                column, *material = roles[role]
                holds_messages = role == "messages" or column in NAMES["messages"]
                if (cell := record[column] if holds_messages else as_messages(record[column])) is not None:
                    unread.extend(material)
                    return read_messages(cell, where, column, keys)
            return [{"role": speaker, "content": self._text(role, roles, record, where)}]

        if "messages" in roles:
            messages = turns("messages", "") if record[roles["messages"][0]] is not None else []
        else:
            asked, answered = turns("input", "user"), turns("output", "assistant")
            if "pair" in roles:
                pair = self._text("pair", roles, record, where)
                asked[-1]["content"] += PAIR_JOINER + pair
            if asked and answered and asked[-1]["role"] == answered[0]["role"] == "assistant":
                self.summary.flaw("the input ends with an answer, and the output is a turn of its own after it", where)
            messages = _joined(asked, answered)
            if "history" in unread and _has_history(record):
                unread.remove("history")
                earlier = read_messages(_history(record["history"], where), where, "history", keys)
                opening = 0 if own_system(messages) is None else 1
                messages[opening:opening] = earlier
        tools: list[dict] = []
        for column in _TOOL_COLUMNS:
            if column in unread and (listed := read_tools(record[column], where)) is not None:
                unread.remove(column)
                tools += listed
        for system in (self._text("system", roles, record, where), self.cfg.system):
            if system and own_system(messages) not in (None, "", system):
                self.summary.flaw("the data's own system prompt is replaced by `system`", where)
            messages = with_system(messages, system)
        return Conversation(messages, tools, keys, record, pair)
