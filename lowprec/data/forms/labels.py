"""Texts with labels, and texts without, tokenized for an encoder."""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from lowprec.chat.messages import Conversation, as_text, own_system
from lowprec.chat.templates import check_text
from lowprec.data.cases import Case
from lowprec.data.column_templates import framed
from lowprec.data.config import DatasetConfig
from lowprec.data.forms.base import Reading
from lowprec.data.forms.items import read_items
from lowprec.data.forms.prompts import TO_COME
from lowprec.data.labels import MAX_LABELS, LabelTally
from lowprec.data.questions import question_digest
from lowprec.data.records import RecordReader
from lowprec.data.summary import Summary
from lowprec.data.texts import PAIR_JOINER, LabelledTexts, TextRow
from lowprec.errors import ConfigError
from lowprec.labels.classification import labels_text
from lowprec.readers.columns import LABELS, NAMES, as_spelled, column_name
from lowprec.readers.json_files import parse_literal
from lowprec.readers.text import Records

USE_A_CAUSAL_LM = "A causal LM can learn it: set model=auto with --config task, or name one."


class LabelReader(RecordReader):
    """Reads rows as examples whose answer may be a list."""

    def __init__(self, cfg: DatasetConfig, summary: Summary) -> None:
        super().__init__(cfg, summary, heeds_verdicts=False)
        self._answers = {*LABELS, *NAMES["output"], column_name((cfg.column_map or {}).get("output", ""))}

    def read(self, records: Records) -> Iterator[tuple[str, Conversation | str]]:
        return super().read((where, self._with_lists_as_text(record)) for where, record in records)

    def _with_lists_as_text(self, record: dict) -> dict:
        lists = [name for name in record.keys() & self._answers if _is_flat_list(record[name])]
        return record | {name: json.dumps(record[name], ensure_ascii=False) for name in lists}


def _is_flat_list(cell: object) -> bool:
    return isinstance(cell, list) and not any(isinstance(item, list | dict) for item in cell)


def listed_labels(answer: str) -> list[str] | None:
    """The labels of an answer that spells a list of them, in JSON or as Python prints it."""
    if answer.startswith("[") and answer.endswith("]"):
        with contextlib.suppress(ConfigError):  # a label such as [bug]
            if _is_flat_list(items := parse_literal(answer, "")):
                return [label for item in items if (label := as_text(item, "", "").strip())]
    return None


class Entry(NamedTuple):
    """A row before it is tokenized."""

    text: str
    pair: str | None
    labels: list[str] | None  # None for a blank cell
    case: Case
    system: str | None

    def label_cases(self) -> list[Case]:
        """One for each of its labels."""
        return [dataclasses.replace(self.case, expected=label) for label in self.labels or ()]


def _entry(item: Conversation | str, where: str, cfg: DatasetConfig, summary: Summary) -> Entry:
    if isinstance(item, str):
        item = Conversation([{"role": "user", "content": item}], record={"text": item})
    turns = [turn for turn in item.messages if turn["role"] != "system"]
    roles = [turn["role"] for turn in turns]
    if item.tools or roles not in (["user"], ["user", "assistant"]) or turns[-1].get("tool_calls"):
        raise ConfigError(f"{where} is a conversation, and an encoder takes a text with its label. {USE_A_CAUSAL_LM}")
    if len(turns) < len(item.messages):
        summary.flaw("the system prompt is not used, as an encoder has none", where)
    text = check_text(turns[0]["content"], where)
    answer = turns[1]["content"].strip() if len(turns) == 2 and turns[1]["content"] != TO_COME else ""
    labels = listed_labels(answer)
    if labels is None and answer:
        parts = answer.split(cfg.label_separator) if cfg.label_separator else [answer]
        labels = [part.strip() for part in parts if part.strip()]
    if cfg.frame and text.strip():
        text = framed(text, cfg.frame)
    case = Case([{"role": "user", "content": text}], [], answer, [], as_spelled(item.record), where)
    if item.pair is not None:
        first, joiner, rest = text.rpartition(PAIR_JOINER + item.pair)
        return Entry(first + rest if joiner else "", item.pair, labels, case, own_system(item.messages))
    return Entry(text, None, labels, case, own_system(item.messages))


def read_entries(reading: Reading, summary: Summary) -> list[Entry]:
    """The rows that have a text."""

    def entries() -> Iterator[Entry]:
        for where, item in read_items(reading, summary):
            entry = _entry(item, where, reading.cfg, summary)
            if entry.case.messages[0]["content"].strip():
                yield entry
            else:
                summary.tally["empty"] += 1

    return list(itertools.islice(entries(), reading.cfg.max_examples))


def _respelled(entries: list[Entry], reading: Reading, summary: Summary) -> tuple[list[Entry], LabelTally]:
    def tallied() -> LabelTally:
        tally = LabelTally()
        for entry in entries:
            for case in entry.label_cases():
                tally.add(case, question_digest(case))
        return tally

    tally = tallied()
    if tally.has_any and not tally.could_be_labels(reading.labels):
        raise ConfigError(
            f"The answers of {reading.cfg.source} are not labels, which is what an encoder learns: at most "
            f"{MAX_LABELS:,} short ones that recur. If a cell holds several, set dataset.label_separator. "
            f"Otherwise: {USE_A_CAUSAL_LM}"
        )
    known = set(tally.choices or ())
    for label in sorted(known):
        if (mark := re.search("[;|,]", label)) and known >= {part.strip() for part in label.split(mark[0])}:
            raise ConfigError(f"The label {label!r} looks like several. Set dataset.label_separator={mark[0]!r}.")
    if changes := tally.respellings(reading.labels):
        summary.note_respellings(changes)
        entries = [
            entry._replace(labels=[changes.get(label, label) for label in entry.labels]) if entry.labels else entry
            for entry in entries
        ]
        tally = tallied()
    return entries, tally


def _rows(entries: list[Entry], reading: Reading, summary: Summary, is_multi_label: bool = False) -> list[TextRow]:
    """With `max_seq_len`, the tokenizer is left with that limit, so that a model is saved with it."""
    tokenizer = reading.tokenizer
    if reading.cfg.max_seq_len and not reading.keep_template:
        tokenizer.max_tokens = reading.max_length
    summary.max_length = tokenizer.max_tokens
    if odd := [entry for entry in entries if (entry.pair is None) != (entries[0].pair is None)]:
        raise ConfigError(f"{odd[0].case.where}: some rows are pairs of texts and some are not. Make them alike.")
    texts = [entry.text if entry.pair is None else (entry.text, entry.pair) for entry in entries]
    rows = []
    for entry, encoded in zip(entries, tokenizer.encode(texts), strict=True):
        if encoded.is_truncated:
            summary.tally["truncated"] += 1
        labels = None if entry.labels is None else tuple(sorted(set(entry.labels)))
        expected = "" if labels is None else labels_text(labels, is_multi_label)
        rows.append(TextRow(encoded, labels, dataclasses.replace(entry.case, expected=expected)))
    return rows


def encode_labels(reading: Reading) -> tuple[LabelledTexts, Summary]:
    """Rows with a blank label are set apart as `unlabelled`."""
    summary = Summary()
    entries, tally = _respelled(read_entries(reading, summary), reading, summary)
    # Lists that all hold one label are one label a row, as annotation tools export it.
    is_multi_label = any(entry.labels is not None and len(set(entry.labels)) != 1 for entry in entries)
    rows = _rows(entries, reading, summary, is_multi_label)
    labelled, unlabelled = [row for row in rows if row.labels is not None], [row for row in rows if row.labels is None]
    summary.tally["unlabelled"] = len(unlabelled)
    has_pairs = bool(entries) and entries[0].pair is not None
    texts = LabelledTexts.of(
        labelled,
        reading.cfg.all_templates.get("input"),
        tally=tally,
        is_multi_label=is_multi_label,
        has_pairs=has_pairs,
        columns=summary.text_columns,
    )
    return texts.with_unlabelled(unlabelled), summary


def encode_texts(reading: Reading) -> tuple[LabelledTexts, Summary]:
    """Whatever labels the rows have are not read."""
    summary = Summary()
    entries = [entry._replace(labels=None) for entry in read_entries(reading, summary)]
    has_pairs = bool(entries) and entries[0].pair is not None
    template = reading.cfg.all_templates.get("input")
    return LabelledTexts.of(_rows(entries, reading, summary), template, has_pairs=has_pairs), summary
