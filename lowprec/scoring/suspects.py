"""suspects.csv: the training rows whose labels are likeliest to be wrong."""

import collections
import csv
import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from lowprec.chat.messages import is_missing
from lowprec.scoring.label_stats import label_set
from lowprec.scoring.scores import Scores
from lowprec.storage import whole_file

SUSPECTS_FILE = "suspects.csv"
Suspect = dict[str, Any]
_OURS = ("prediction", "confidence", "label_probability", "reason", "row")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def find_suspects(scores: Scores, questions: np.ndarray) -> list[Suspect]:
    """The rows that a model which had not learned them gave other labels, and equal texts whose labels differ."""
    predictions = [several[0] for several in scores.by_case]
    expected = [label_set(each.case.expected) for each in predictions]
    given_to: dict[int, set[frozenset[str]]] = collections.defaultdict(set)
    for question, labels in zip(questions.tolist(), expected, strict=True):
        given_to[question].add(labels)
    suspects = []
    for prediction, question, labels in zip(predictions, questions.tolist(), expected, strict=True):
        answer, has_conflict = prediction.classification, len(given_to[question]) > 1
        if answer is None or (frozenset(answer.labels) == labels and not has_conflict):
            continue
        reason = "the same text has another label" if has_conflict else "the model gives another label"
        ours = (answer.text, answer.confidence, answer.probability_of(labels), reason, prediction.case.where)
        own = {f"input_{name}" if name in _OURS else name: cell for name, cell in prediction.case.record.items()}
        suspects.append(own | dict(zip(_OURS, ours, strict=True)))
    return sorted(suspects, key=lambda suspect: suspect["label_probability"])


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does, unless an apostrophe comes first."""
    if is_missing(value):
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value


def write_suspects(folder: Path, suspects: list[Suspect]) -> None:
    columns = [*dict.fromkeys(name for row in suspects for name in row if name not in _OURS), *_OURS]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    for row in suspects:
        rounded = row | {name: f"{row[name]:.4g}" for name in ("confidence", "label_probability")}
        writer.writerow(_cell(rounded.get(name)) for name in columns)
    with whole_file(folder / SUSPECTS_FILE) as file:
        content = text.getvalue()  # Excel reads UTF-8 only after a byte order mark
        file.write(content.encode("utf-8" if content.isascii() else "utf-8-sig", errors="backslashreplace"))
