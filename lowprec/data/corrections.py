"""A file from `predict` as training data: only what a person has corrected or confirmed is an answer."""

import itertools
import json
import re
from typing import Any

from lowprec.chat.messages import is_missing
from lowprec.data.config import DatasetConfig
from lowprec.data.labels import label_key
from lowprec.errors import ConfigError
from lowprec.notices import notice_once
from lowprec.readers.columns import LABELS, NAMES, column_name
from lowprec.readers.text import Record, Records
from lowprec.writers.added import KEPT_PREFIX, as_cell

PREDICTION, ORIGINAL, CONFIRMED = "prediction", "original_prediction", "confirmed"
FIELD_PREFIX = "predicted_"  # of a JSON field's column, where the field's own name is taken
_ADDED = (PREDICTION, "confidence", "runner_up", "needs_review", CONFIRMED, ORIGINAL)
_YES, _NO = ("x", "y", "yes", "ok", "true", "1", "✓", "✔"), ("", "n", "no", "false", "0", "-", "?")


def is_prediction(record: Record) -> bool:
    return PREDICTION in record and (ORIGINAL in record or "needs_review" in record)


def _text(cell: Any) -> str:
    return "" if is_missing(cell) else as_cell(cell).strip()


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _fields(text: str) -> dict[str, Any]:
    return value if isinstance(value := _json(text), dict) else {}


def _field_value(cell: Any, usual: Any, place: str) -> Any:
    """A corrected cell, of the type of the field's `usual` value."""
    if not isinstance(cell, str) or isinstance(usual, str | None):
        return cell
    value = _json(cell.lower() if isinstance(usual, bool) else cell)
    if type(value) is not type(usual) and {type(value), type(usual)} != {int, float}:
        raise ConfigError(f"{place} is {cell!r:.40}. Write it as JSON, like this other value: {as_cell(usual):.60}")
    return value


class _Round:
    """The columns that one run of `predict` added. A later run puts `input_` before an earlier one's."""

    def __init__(self, records: list[Record], age: int) -> None:
        self._prefix, names = KEPT_PREFIX * age, records[0]
        self._usual: dict[str, Any] = {}  # a value of each JSON field
        for record in records:
            self._usual |= {key: value for key, value in _fields(self._guess(record)).items() if value is not None}
        self._columns = {}
        for key in self._usual:
            spellings = (FIELD_PREFIX * count + column_name(key) for count in range(age + 3, -1, -1))
            if found := [name for name in spellings if name in names and name not in _ADDED][age:]:
                self._columns[key] = found[0]
        self.columns = {*(self._prefix + name for name in _ADDED), *self._columns.values()}

    def _guess(self, record: Record) -> str:
        return _text(record.get(self._prefix + ORIGINAL, record.get(self._prefix + PREDICTION)))

    def _is_confirmed(self, record: Record, where: str) -> bool:
        mark = _text(record.get(self._prefix + CONFIRMED))
        if mark.lower() not in (*_YES, *_NO):
            raise ConfigError(
                f"{where}: {CONFIRMED} is {mark!r:.40}. Put x there if the prediction is right. If it is wrong, type "
                f"the right answer under {PREDICTION}, or leave {CONFIRMED} empty."
            )
        return mark.lower() in _YES

    def _with_fields(self, answer: str, record: Record, where: str) -> str:
        guessed, fields, is_changed = _fields(self._guess(record)), _fields(answer), False
        for key, column in self._columns.items():
            if _text(cell := record.get(column)) == _text(guessed.get(key)):
                continue
            if not _text(cell):
                fields.pop(key, None)
            elif (value := _field_value(cell, self._usual[key], f"{where}: {column}")) != guessed.get(key):
                fields[key] = value
            else:  # such as 1.0, which a spreadsheet saves as 1
                continue
            is_changed = True
        return json.dumps(fields, ensure_ascii=False) if is_changed else answer

    def answer(self, record: Record, where: str) -> str | None:
        """None for a guess that nobody has touched."""
        guess, is_confirmed = self._guess(record), self._is_confirmed(record, where)
        answer = self._with_fields(_text(record.get(self._prefix + PREDICTION)), record, where)
        if isinstance(_json(guess), list) and answer and not answer.startswith("["):  # several labels, typed plainly
            answer = json.dumps(
                [label.strip() for label in re.split("[,;|]", answer) if label.strip()], ensure_ascii=False
            )
        return answer if answer != guess or is_confirmed else None


def _notice_new_labels(rows: list[Record], answers: list[str]) -> None:
    """A slip of the keyboard would otherwise become a class in silence."""

    def labels(text: str) -> list[str]:
        return [*map(str, listed)] if isinstance(listed := _json(text), list) else [text]

    known = {
        label_key(label) for row in rows for name in (ORIGINAL, "runner_up") for label in labels(_text(row.get(name)))
    }
    if new := sorted(
        {label for answer in answers if answer for label in labels(answer) if label_key(label) not in known}
    ):
        notice_once(f"The corrections have labels that the model never guessed; check their spelling: {new!r:.300}")


def with_corrections(records: Records, cfg: DatasetConfig) -> Records:
    """Any other file passes unchanged, as does one whose `prediction` the user has named as the output."""
    mapped = column_name((cfg.column_map or {}).get("output", ""))
    first = list(itertools.islice(records, 1))
    if not first or not is_prediction(first[0][1]) or mapped == PREDICTION:
        yield from itertools.chain(first, records)
        return
    placed = [*first, *records]
    rows = [record for _, record in placed]
    ages = itertools.takewhile(lambda age: KEPT_PREFIX * age + PREDICTION in rows[0], itertools.count())
    rounds = [_Round(rows, age) for age in ages if not age or KEPT_PREFIX * age + ORIGINAL in rows[0]]
    added, has_labels = set().union(*(each.columns for each in rounds)), "confidence" in rows[0]
    answer_columns = [name for name in rows[0] if name in (*NAMES["output"], *LABELS) and name not in added]
    column = mapped or next(iter(answer_columns), "label" if has_labels else "output")
    reviewed, corrections = [], []
    for where, record in placed:
        own = {name: cell for name, cell in record.items() if name not in added}
        if answers := [answer for each in rounds if (answer := each.answer(record, where)) is not None]:
            own[column] = answers[0]
            corrections.append(answers[0])
        own.setdefault(column, "")
        reviewed.append((where, own))
    if has_labels:
        _notice_new_labels(rows, corrections)
    if guesses := sum(not _text(own[column]) for _, own in reviewed):
        notice_once(
            f"{len(rows) - guesses:,} row(s) of the predictions are corrected, confirmed or labelled. The guesses in "
            f"the other {guesses:,} are not taken for answers. To confirm one, put x in its column {CONFIRMED}; to "
            f"learn them all, set column_map.output={PREDICTION} in the dataset's section."
        )
    yield from reviewed
