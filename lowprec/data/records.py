"""What a record's columns mean: a conversation, an input and its output, or plain text."""

import itertools
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lowprec.data.columns import KNOWN, LABELS, NAMES, column_name
from lowprec.data.json_files import as_record
from lowprec.data.messages import (
    Conversation,
    Message,
    as_list,
    as_text,
    own_system,
    read_messages,
    read_tools,
    with_system,
)
from lowprec.data.preferences import Pair, find_pair, pair_refusal, rejecting_column
from lowprec.data.spec import DatasetConfig
from lowprec.data.summary import Summary
from lowprec.data.template import breaks_json, fill, template_columns
from lowprec.data.text import Record, Records
from lowprec.errors import ConfigError

# Beside an instruction or a question, these hold the material that it is about, as in Alpaca, Dolly and SQuAD.
_MATERIAL = ("input", "context")
_TOOL_COLUMNS = ("tools", "functions")
_LABELS_SEEN = 32  # records that are looked at to tell whether labels are words
_NUMBER = re.compile(r"[-+\d\s.,%]*")

Roles = dict[str, tuple[str, ...]]  # role to columns; none where a template gives the role


@dataclass(frozen=True)
class _Reading:
    """How to read the records that have one list of columns."""

    columns: tuple[str, ...]
    roles: Roles
    unread: list[str]
    pair: Pair | None


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _as_messages(cell: Any) -> Any:
    """The messages in an input or output cell, in the form that `read_messages` takes; None if it is not such."""
    if isinstance(cell, dict) and not cell.keys().isdisjoint(("role", "from")):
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


class Layouts:
    """Reads records by the layout that their columns show, so the files of one dataset may differ."""

    def __init__(self, cfg: DatasetConfig, summary: Summary) -> None:
        self.cfg, self.summary = cfg, summary
        self.mapped = {role: column_name(column) for role, column in (cfg.column_map or {}).items()}
        self.templates = cfg.templates
        self._templated = set().union(*map(template_columns, self.templates.values()))
        self.expected = KNOWN.union(self.mapped.values(), self._templated)
        self._chosen_by_user = (self.mapped.keys() | self.templates.keys()) - {"system"}
        self._word_labels: set[str] = set()
        self._last: _Reading | None = None

    def read(self, records: Records) -> Iterator[tuple[str, Conversation | str]]:
        """The conversations and documents of one file, each with where it is."""
        opening = list(itertools.islice(records, 1))
        if any(label in record for _, record in opening for label in LABELS):
            opening += itertools.islice(records, _LABELS_SEEN)
        cells = [(label, record.get(label)) for _, record in opening for label in LABELS]
        self._word_labels = {label for label, cell in cells if isinstance(cell, str) and not _NUMBER.fullmatch(cell)}
        self._last = None
        for where, record in itertools.chain(opening, records):
            for example in self._instances(record, where):
                if (item := self._read(example, where)) is not None:
                    yield where, item

    def _instances(self, record: Record, where: str) -> list[Record]:
        """The record, or Self-Instruct's several examples of one instruction."""
        if self.templates or "instruction" not in record or not _is_conversation(record.get("instances")):
            return [record]
        shared = {column: cell for column, cell in record.items() if column != "instances"}
        return [shared | as_record(instance, where) for instance in record["instances"]]

    def _read(self, record: Record, where: str) -> Conversation | str | None:
        if self._last is None or self._last.columns != tuple(record):
            self._last = self._plan(record, where)
        roles, unread, pair = self._last.roles, list(self._last.unread), self._last.pair
        if "text" in roles:
            if self.cfg.system:
                raise ConfigError(f"{where} is plain text, which has no place for a system prompt. Remove system.")
            self.summary.unread_columns |= dict.fromkeys(unread)
            return self._text("text", roles, record, where)
        if verdict := rejecting_column(record, unread):
            self._drop_rejected(verdict, roles, where)
            return None
        conversation = self._conversation(roles, record, where, unread)
        if pair and not self._chosen_by_user and not self._ends_with_chosen(conversation, record[pair.chosen], where):
            raise pair_refusal(pair, record, where)
        self.summary.unread_columns |= dict.fromkeys(unread)
        self.summary.unread_keys |= dict.fromkeys(conversation.unread_keys)
        return conversation

    def _drop_rejected(self, verdict: str, roles: Roles, where: str) -> None:
        if not self._chosen_by_user:
            role = "output" if "output" in roles else "messages"
            raise ConfigError(
                f"{where} is preference data: {verdict} marks its answer as a bad one, and fine-tuning learns from "
                f"good answers only. To train on those, set column_map.{role}={shlex.quote(roles[role][0])} in the "
                "dataset's section."
            )
        self.summary.tally["rejected"] += 1

    @staticmethod
    def _ends_with_chosen(conversation: Conversation, chosen: Any, where: str) -> bool:
        """Some preference datasets also have a column for fine-tuning, which repeats the chosen answer."""
        turns = read_messages(_as_messages(chosen), where)
        answer = turns[-1]["content"] if turns else chosen
        return _said(conversation.messages[-1:]) == [("assistant", answer)]

    def _text(self, role: str, roles: Roles, record: Record, where: str) -> str:
        if role not in self.templates:
            cells = [as_text(record[column], where, column) for column in roles.get(role, ())]
            return "\n\n".join(cell for cell in cells if cell.strip())
        if breaks_json(self.templates[role], record, where):
            advice = "write a field as {name|json}, with no quotes around it"
            self.summary.flaw(f"a value breaks the JSON of template.{role}; {advice}", where)
        return fill(self.templates[role], record, where)

    def _conversation(self, roles: Roles, record: Record, where: str, unread: list[str]) -> Conversation:
        """Columns that turn out to hold tools or earlier turns are removed from `unread`."""
        keys: list[str] = []

        def turns(role: str, speaker: str) -> list[Message]:
            if roles[role]:
                column, *material = roles[role]
                holds_messages = role == "messages" or column in NAMES["messages"]
                if (cell := record[column] if holds_messages else _as_messages(record[column])) is not None:
                    unread.extend(material)
                    return read_messages(cell, where, column, keys)
            return [{"role": speaker, "content": self._text(role, roles, record, where)}]

        if "messages" in roles:
            messages = turns("messages", "") if record[roles["messages"][0]] is not None else []
        else:
            asked, answered = turns("input", "user"), turns("output", "assistant")
            if len(answered) > len(asked) and _said(answered[: len(asked)]) == _said(asked):
                answered = answered[len(asked) :]  # a chosen conversation often repeats its prompt
            # Only the output is trained, even where the input is a conversation with answers of its own.
            messages = [turn | {"weight": 0} for turn in asked] + answered
            if "history" in unread and _has_history(record):
                unread.remove("history")
                earlier = read_messages(_history(record["history"], where), where, "history", keys)
                opening = int(own_system(messages) is not None)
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
        return Conversation(messages, tools, keys)

    def _plan(self, record: Record, where: str) -> _Reading:
        columns = list(record)
        pair = find_pair(columns)
        try:
            roles = self._recognise(columns, where)
        except ConfigError:
            if pair and not self._chosen_by_user:
                raise pair_refusal(pair, record, where) from None
            raise
        if pair:
            targets = [column for role in ("output", "messages", "text") for column in roles.get(role, ())]
            if pair.rejected in (*targets, *template_columns(self.templates.get("output", ""))):
                raise pair_refusal(pair, record, where)
        described = ", ".join(f"{role}={'+'.join(names) or 'template'}" for role, names in roles.items())
        self.summary.layouts[described] = None
        read = self._templated.union(*roles.values())
        return _Reading(tuple(columns), roles, [column for column in columns if column not in read], pair)

    def _text_or_classes(self, text: str, free: list[str]) -> Roles:
        """A text with nothing but a label that is a word is a classification. Otherwise the label is only advised."""
        labels = [column for column in free if column in LABELS]
        if labels and len(free) == 2 and labels[0] in self._word_labels:
            return {"input": (text,), "output": (labels[0],)}
        if labels:
            self.summary.advice[
                f"{text} is trained as plain text. To learn {labels[0]} from it, set column_map.input={text} and "
                f"column_map.output={labels[0]} in the dataset's section."
            ] = None
        return {"text": (text,)}

    def _recognise(self, columns: list[str], where: str) -> Roles:
        listing = f"{', '.join(columns):.300}" or "none"
        for role, column in self.mapped.items():
            if column not in columns:
                raise ConfigError(f"{where}: column_map.{role} names {column!r}, but the columns are {listing}.")
        free = [column for column in columns if column not in self.mapped.values()]
        found = {role: [name for name in names if name in free] for role, names in NAMES.items()}
        chosen: Roles = {role: (column,) for role, column in self.mapped.items()} | dict.fromkeys(self.templates, ())
        asked = self._chosen_by_user
        if "output" in asked:  # then a conversation or a text can only be what it answers
            found["input"] = found["input"] or found["messages"] or found["text"]

        def pick(role: str) -> tuple[str, ...]:
            if role in chosen:
                return chosen[role]
            material = [name for name in _MATERIAL if role == "input" and name in free and name != found[role][0]]
            if len(rivals := [name for name in found[role] if name not in material]) > 1:
                raise ConfigError(
                    f"{where}: the {role} could be any of the columns {', '.join(rivals)}. "
                    f"Choose one, as in column_map.{role}={rivals[0]} in the dataset's section."
                )
            return (found[role][0], *material)

        has = {role for role in NAMES if found[role] or role in chosen}
        if "text" in asked:
            return {"text": pick("text")}
        if not asked and has - {"system"} == {"text"}:
            if "role" in columns:
                raise ConfigError(
                    f'{where} is a single message. Put each conversation in one record, as {{"messages": [...]}}; '
                    f"or, to train on it as plain text, set column_map.text={found['text'][0]}."
                )
            return self._text_or_classes(pick("text")[0], free)
        system = {"system": pick("system")} if "system" in has else {}
        if "messages" in asked or (not asked and "messages" in has):
            return system | {"messages": pick("messages")}
        if has >= {"input", "output"}:
            return system | {"input": pick("input"), "output": pick("output")}
        others = iter(name for name in free if name not in (*found["input"], *found["output"]))
        example = " ".join(
            f"dataset.column_map.{role}={shlex.quote(next(others, 'COLUMN'))}"
            for role in ("input", "output")
            if role not in has
        )
        raise ConfigError(
            f"{where}: the columns found ({listing}) are not a known layout. Say which is which, as in {example} "
            "(or column_map.messages, or column_map.text)."
        )
