"""A file from `predict` as training data: only what a person has corrected or confirmed is an answer."""

import contextlib
import json
from typing import Any

from lowprec.chat.messages import is_missing
from lowprec.data.config import DatasetConfig
from lowprec.notices import notice_once
from lowprec.readers.columns import LABELS, NAMES, column_name
from lowprec.readers.text import Record, Records
from lowprec.writers.added import as_cell

PREDICTION, ORIGINAL, CONFIRMED = "prediction", "original_prediction", "confirmed"
FIELD_PREFIX = "predicted_"  # of a JSON field's column, where the field's own name is taken


def _text(cell: Any) -> str:
    return "" if is_missing(cell) else as_cell(cell).strip()


def _is_confirmed(cell: Any) -> bool:
    return _text(cell).lower() not in ("", "n", "no", "false", "0", "-", "?")


def _field_value(cell: Any, original: Any) -> Any:
    """A corrected cell, of the type that its field had."""
    if not isinstance(cell, str):
        return cell
    if not isinstance(original, str):
        with contextlib.suppress(ValueError):
            return json.loads(cell.lower() if cell.strip().upper() in ("TRUE", "FALSE") else cell)
    return cell


def _with_corrected_fields(record: Record, columns: list[str]) -> str | None:
    """The JSON answer, if one of its fields' cells was changed."""
    try:
        answer = json.loads(_text(record[ORIGINAL]))
    except ValueError:
        answer = {}
    answer = answer if isinstance(answer, dict) else {}
    keys, is_changed = {column_name(key): key for key in answer}, False
    for column in columns:
        name = column if column in keys else column.removeprefix(FIELD_PREFIX)
        key = keys.get(name, getattr(column, "spelled", column)[-len(name) :])
        cell, original = record[column], answer.get(key)
        if _text(cell) == _text(original) or _field_value(cell, original) == original:
            continue
        is_changed = True
        if _text(cell):
            answer[key] = _field_value(cell, original)
        else:
            del answer[key]
    return json.dumps(answer, ensure_ascii=False) if is_changed else None


def _reviewed(record: Record, mapped: str | None) -> tuple[Record, bool]:
    """The row's own columns with its answer, and whether it has one."""
    names = list(record)
    ours = names[names.index(PREDICTION) : names.index(ORIGINAL) + 1]
    fields = (
        ours[ours.index("needs_review") + 1 : ours.index(CONFIRMED)] if {"needs_review", CONFIRMED} <= {*ours} else []
    )
    own = {name: cell for name, cell in record.items() if name not in ours}
    usual = "label" if "confidence" in ours else "output"
    column = mapped or next((name for name in own if name in (*NAMES["output"], *LABELS)), usual)
    if _text(record[PREDICTION]) != _text(record[ORIGINAL]):
        own[column] = record[PREDICTION]
    elif corrected := _with_corrected_fields(record, fields):
        own[column] = corrected
    elif _is_confirmed(record.get(CONFIRMED)):
        own[column] = record[PREDICTION]
    own.setdefault(column, "")
    return own, bool(_text(own[column]))


def with_corrections(records: Records, cfg: DatasetConfig) -> Records:
    """Any other file passes unchanged, as does one whose `prediction` the user has named as the output."""
    mapped = (cfg.column_map or {}).get("output")
    mapped = mapped and column_name(mapped)
    answered = guesses = 0
    for where, record in records:
        if PREDICTION in record and ORIGINAL in record and mapped != PREDICTION:
            record, has_answer = _reviewed(record, mapped)
            if has_answer:
                answered += 1
            else:
                guesses += 1
        yield where, record
    if guesses:
        notice_once(
            f"{answered:,} row(s) of the predictions are corrected, confirmed or labelled. The guesses in the other "
            f"{guesses:,} are not taken for answers. To confirm one, put x in its column {CONFIRMED}; to learn them "
            f"all, set column_map.output={PREDICTION} in the dataset's section."
        )
