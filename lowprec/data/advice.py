"""For columns with unknown names: which look like the question and the answer, going by what they hold."""

import re
import statistics

from lowprec.chat.messages import is_missing
from lowprec.readers.columns import LABELS
from lowprec.readers.text import Record
from lowprec.shell import quoted

_WORD = re.compile(r"(?<![\w-])[^\W\d_]{2,}(?![\w-])")
_BOOKKEEPING = re.compile(r"(^|[\W_])(id|uuid|index|date|time|timestamp|created|updated|url)($|[\W_])")
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}.*")


def _cells(records: list[Record], column: str) -> list[str]:
    cells = (str(record[column]).strip() for record in records if not is_missing(record.get(column)))
    return [cell for cell in cells if cell]


def _candidates(records: list[Record], columns: list[str]) -> tuple[dict[str, float], list[str]]:
    """The columns of texts, with their mean letters; and those of classes. Ids, dates and constants are neither."""
    texts, classes = {}, []
    for column in columns:
        cells = _cells(records, column)
        distinct = len({cell.casefold() for cell in cells})
        is_constant = distinct == 1 and len(cells) > 2
        if not cells or is_constant or _BOOKKEEPING.search(column) or all(map(_DATE.fullmatch, cells)):
            continue
        letters = statistics.fmean(sum(map(len, _WORD.findall(cell))) for cell in cells)
        if column in LABELS or distinct <= len(cells) / 2:
            classes.append(column)
        if letters:
            texts[column] = letters
    return texts, classes


def column_advice(records: list[Record], free: list[str], known: dict[str, str]) -> str:
    """The `column_map` to write, for the roles that are not `known`, from among the `free` columns."""
    texts, classes = _candidates(records, free)
    varied = [column for column in texts if column not in classes]
    guess = dict(known)
    if "input" not in guess:
        is_pair = len(varied) == 2 and not classes and "output" not in guess  # such as a question and a long answer
        longest = max(varied or texts, key=texts.__getitem__, default=None)
        guess["input"] = varied[0] if is_pair else longest or next(iter(free), "COLUMN")
    # An answer is usually the last column, to the right of what it answers.
    answers = [column for column in reversed(free) if column != guess["input"] and column in (*texts, *classes)]
    answers.sort(key=lambda column: (column not in LABELS, column not in classes))
    if "output" not in guess:
        others = [column for column in free if column != guess["input"]]
        guess["output"] = (*answers, *reversed(others), "COLUMN")[0]
    keys = [f"dataset.column_map.{role}={quoted(guess[role])}" for role in ("input", "output") if role not in known]
    rivals = [] if "output" in known else answers[1:6]
    also = f" The answer could also be {' or '.join(rivals)}." if rivals else ""
    return f"Say which is which, as in {' '.join(keys)} (or column_map.messages, or column_map.text).{also}"
