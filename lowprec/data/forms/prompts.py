"""Prompts that the model answers itself. A row may also have the answer, for a reward."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from lowprec.chat.messages import as_list, is_answer, is_missing, read_messages
from lowprec.data.cells import parsed, spells_messages
from lowprec.data.config import DatasetConfig
from lowprec.data.forms.base import Item, read_conversations, reader_with_roles
from lowprec.data.records import RecordReader, as_messages
from lowprec.data.summary import Summary
from lowprec.readers.columns import LABELS, NAMES, column_name
from lowprec.readers.text import Record, Records

TO_COME = "(the model's answer)"  # stands in for the answer of a row that has none


class PromptReader:
    """Reads rows as examples. One that has no answer is given `TO_COME`."""

    def __init__(self, cfg: DatasetConfig, summary: Summary) -> None:
        self._cfg, self._summary = cfg, summary
        self._mapped = {role: column_name(column) for role, column in (cfg.column_map or {}).items()}
        self._readers = {"": RecordReader(cfg, summary)}
        self.expected = self._readers[""].expected

    def _roles(self, record: Record, where: str) -> dict[str, str]:
        """The roles to add to the user's; none if the row is an ordinary example as it stands."""
        chosen = {*self._mapped, *self._cfg.templates} - {"system"}
        if "output" in chosen or (not chosen and "instruction" in record and as_messages(record.get("instances"))):
            return {}
        answers, labels = (
            [name for name in names if name in record and name not in self._mapped.values()]
            for names in (NAMES["output"], LABELS)
        )
        if len(answers) != 1:
            answers = [name for name in labels if not is_missing(record[name])]
        has_answer = len(answers) == 1 and _can_be_answer(record[answers[0]])
        chats = [self._mapped.get("messages")] if chosen else [name for name in NAMES["messages"] if name in record]
        if chats and (chat := chats[0]):
            last = read_messages(as_list(record.get(chat), where, chat)[-1:], where, chat)
            is_open = len(chats) == 1 and last and last[0]["role"] != "assistant"
            return {"input": chat, "output": answers[0]} if has_answer and is_open else {}
        has_input = "input" in chosen or (not chosen and record.keys() & NAMES["input"])
        if has_answer and has_input and answers[0] in NAMES["output"]:
            return {}
        return {"output": answers[0] if has_answer else TO_COME}

    def read(self, records: Records) -> Iterator[tuple[str, Item]]:
        for where, record in records:
            roles = self._roles(record, where)
            if (key := " ".join(roles.values())) not in self._readers:
                self._readers[key] = reader_with_roles(self._cfg, self._summary, False, **roles)
            cells = record | {TO_COME: TO_COME} if TO_COME in roles.values() else record
            answers = {name: parsed(record[name], where, name) for name in record.keys() & NAMES["output"]}
            for conversation in read_conversations(self._readers[key], cells | answers, where):
                turns = conversation.messages
                if turns and turns[-1]["role"] == "assistant" and not is_answer(turns[-1]):
                    turns.pop()
                if turns and turns[-1]["role"] != "assistant":
                    turns.append({"role": "assistant", "content": TO_COME})
                yield where, dataclasses.replace(conversation, record=record)


def _can_be_answer(cell: Any) -> bool:
    """Other values, such as a list of tests, are for a reward function."""
    return not isinstance(cell, list | dict) or (as_messages(cell) is not None and spells_messages(repr(cell)))
