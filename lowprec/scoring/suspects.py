"""suspects.csv: the training rows whose labels are likeliest to be wrong."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lowprec.data.cases import Case
from lowprec.labels.classification import Classification
from lowprec.scoring.label_stats import label_set
from lowprec.storage import whole_file
from lowprec.writers.added import as_cell
from lowprec.writers.tables import write_csv

SUSPECTS_FILE = "suspects.csv"
Suspect = dict[str, Any]
_OURS = ("prediction", "confidence", "label_probability", "reason", "row")


def find_suspects(cases: Sequence[Case], answers: Sequence[Classification], questions: np.ndarray) -> list[Suspect]:
    """The rows that a model which had not learned them gave other labels, and equal texts whose labels differ."""
    expected = [label_set(case.expected) for case in cases]
    given_to: dict[int, set[frozenset[str]]] = collections.defaultdict(set)
    for question, labels in zip(questions.tolist(), expected, strict=True):
        given_to[question].add(labels)
    suspects = []
    for case, answer, question, labels in zip(cases, answers, questions.tolist(), expected, strict=True):
        has_conflict = len(given_to[question]) > 1
        if frozenset(answer.labels) == labels and not has_conflict:
            continue
        reason = "the same text has another label" if has_conflict else "the model gives another label"
        ours = (answer.text, answer.confidence, answer.probability_of(labels), reason, case.where)
        own = {f"input_{name}" if name in _OURS else name: cell for name, cell in case.record.items()}
        suspects.append(own | dict(zip(_OURS, ours, strict=True)))
    return sorted(suspects, key=lambda suspect: suspect["label_probability"])


def write_suspects(folder: Path, suspects: list[Suspect]) -> None:
    columns = [*dict.fromkeys(name for row in suspects for name in row if name not in _OURS), *_OURS]
    rounded = [row | {name: round(row[name], 4) for name in ("confidence", "label_probability")} for row in suspects]
    rows: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in rounded)]
    is_ascii = all(as_cell(cell).isascii() for row in rows for cell in row)
    with whole_file(folder / SUSPECTS_FILE) as file:
        write_csv(file, rows, encoding="utf-8" if is_ascii else "utf-8-sig")  # by the mark, Excel knows UTF-8
