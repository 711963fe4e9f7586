"""Excel and OpenDocument workbooks. A sheet is read as the CSV that it would be saved as."""

import bisect
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import python_calamine

from lowprec.errors import ConfigError
from lowprec.notices import notice_once
from lowprec.readers.columns import column_name
from lowprec.readers.sheets import Cells, Sheet, Sheets, other_sheets, xlsx_sheets
from lowprec.readers.tables import HEADER_LINES, find_header, table_records
from lowprec.readers.text import Records

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_MOST_NAMED = 10


def _as_row(cells: Cells, width: int = 0) -> list[str]:
    return [cells.get(column, "") for column in range(max(width, max(cells) + 1))]


def _header_number(sheet: Sheet, expected: Collection[str]) -> int:
    numbers = list(sheet.rows)[:HEADER_LINES]
    lines = ["\t".join(column_name(cell).replace('"', "") for cell in _as_row(sheet.rows[n])) for n in numbers]
    return numbers[find_header(lines, "\t", expected)[0]]


def _choose_sheet(path: Path, openings: dict[str, Sheet], expected: Collection[str], wanted: str | None) -> str:
    """The sheet that was asked for, or else the first whose header has the most expected names."""

    def expected_names(name: str) -> int:
        header = openings[name].rows[_header_number(openings[name], expected)]
        return len({column_name(cell) for cell in header.values()}.intersection(expected))

    def is_held_out(name: str) -> bool:
        return column_name(name).startswith(("test", "val", "dev", "eval"))

    if wanted is None:
        return max(openings, key=lambda name: (expected_names(name), not is_held_out(name)))
    for name in openings:
        if column_name(name) == column_name(wanted):
            return name
    raise ConfigError(f"{path} has no sheet {wanted!r} with anything in it. Its sheets are {', '.join(openings)}.")


def _read_chosen(path: Path, sheets: Sheets, expected: Collection[str], wanted: str | None) -> tuple[str, Sheet]:
    """Of the other sheets, only the first rows are read."""
    openings = {name: opening for name, read in sheets.items() if (opening := read(HEADER_LINES)).rows}
    if not openings:
        return "", Sheet({})
    name = _choose_sheet(path, openings, expected, wanted)
    if others := [other for other in openings if other != name]:
        notice_once(f"{path}: reading the sheet {name}, and not {', '.join(others)}. Choose another with name=SHEET.")
    return name, sheets[name](None)


def _open_sheet(path: Path, expected: Collection[str], wanted: str | None) -> tuple[str, Sheet, bool]:
    """Its name, its cells, and whether openpyxl could read it."""
    is_xlsx = path.suffix.lower() in (".xlsx", ".xlsm")
    try:
        with xlsx_sheets(path) if is_xlsx else other_sheets(path) as sheets:
            if sheets or not is_xlsx:
                return *_read_chosen(path, sheets, expected, wanted), is_xlsx
    except ConfigError:
        raise
    except Exception as error:  # openpyxl passes on whatever zipfile, the XML parser or its own checks raise
        if not is_xlsx:
            raise _unreadable(path, error) from None
    try:  # openpyxl refuses Strict Open XML, and some programs' styles
        with other_sheets(path) as sheets:
            chosen = _read_chosen(path, sheets, expected, wanted)
    except (python_calamine.CalamineError, OSError) as error:
        raise _unreadable(path, error) from None
    notice_once(f"{path} is not in Excel's usual form, so any hidden rows are read without being named.")
    return *chosen, False


def _unreadable(path: Path, error: Exception) -> ConfigError:
    return ConfigError(f'Cannot read {path} as a workbook: {error}. Save it again, or as "CSV UTF-8".')


def _fill_merged(sheet: Sheet, header: int) -> None:
    """A cell that is merged over several records belongs to each, though only the first row stores it."""
    numbers = sorted(sheet.rows)
    for column, first, last in sheet.merged:
        if first > header and (text := sheet.rows.get(first, {}).get(column)):
            for number in numbers[bisect.bisect_right(numbers, first) : bisect.bisect_right(numbers, last)]:
                sheet.rows[number][column] = text


def _table_rows(sheet: Sheet, header: int, where: str) -> Iterator[tuple[str, list[str]]]:
    width = len(_as_row(sheet.rows[header]))
    return ((f"{where}, row {n}", _as_row(cells, width)) for n, cells in sheet.rows.items() if n >= header)


def row_number(where: str) -> int:
    """Of a record that `read_workbook` gave."""
    return int(where.rpartition(", row ")[2])


class Table(NamedTuple):
    sheet: str
    header: int  # its row's number
    names: list[str]
    is_usual_xlsx: bool


def find_table(path: Path, expected: Collection[str], sheet: str | None) -> Table:
    """Where `read_workbook` finds its records."""
    name, chosen, is_usual_xlsx = _open_sheet(path, expected, sheet)
    header = _header_number(chosen, expected)
    return Table(name, header, _as_row(chosen.rows[header]), is_usual_xlsx)


def read_workbook(path: Path, expected: Collection[str], sheet: str | None = None) -> Records:
    """The records of one sheet. The others are named."""
    name, chosen, _ = _open_sheet(path, expected, sheet)
    if not chosen.rows:
        return
    header, first = _header_number(chosen, expected), next(iter(chosen.rows))
    if header != first:
        title = " ".join(chosen.rows[first].values()).strip()
        notice_once(f"{path}: the header is in row {header}; skipped what is above it ({title!r:.60}).")
    if hidden := [number for number in chosen.hidden if number > header and number in chosen.rows]:
        listed = ", ".join(map(str, hidden[:_MOST_NAMED])) + (", ..." if len(hidden) > _MOST_NAMED else "")
        notice_once(
            f"{path}, sheet {name}: {len(hidden):,} hidden row(s) are read too: row {listed}. "
            "Delete any that are not data."
        )
    _fill_merged(chosen, header)
    yield from table_records(_table_rows(chosen, header, f"{path}, sheet {name}"))
