"""Keep a spreadsheet from running a CSV's text as a formula, and read such a file back unchanged."""

import re
from collections.abc import Callable, Iterable

from lowprec.readers.columns import column_name

# Apostrophes that are there already count too, so that taking one off always gives the text back.
_FORMULA = re.compile(r"'*\s*(?![-+][\d.,]*(?:[eE][-+]?\d+)?%?\Z)[-+=@]")


def as_text_cell(cell: str) -> str:
    """With the apostrophe that marks text, if the cell needs one. A signed number does not."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _without_apostrophe(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def unescaper(header: Iterable[str]) -> Callable[[str], str]:
    """What undoes `as_text_cell` in a table that lowprec wrote, and changes nothing in any other."""
    names = set(map(column_name, header))
    is_ours = "prediction" in names and not names.isdisjoint(("confidence", "needs_review"))
    return _without_apostrophe if is_ours else str
