"""Excel and OpenDocument workbooks. A sheet is read as the CSV that it would be saved as."""

import datetime
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import python_calamine

from lowprec.data.columns import column_name
from lowprec.data.tables import HEADER_LINES, find_header, table_records
from lowprec.data.text import Records
from lowprec.errors import ConfigError
from lowprec.notices import notice_once

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

Rows = list[tuple[int, list[str]]]  # each with its number in the sheet


def _cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        is_exact = value.is_integer() and abs(value) <= 2**53  # such as an id, of which every digit counts
        return str(int(value)) if is_exact else f"{value:.15g}"  # a spreadsheet's precision
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ")
    return str(value).replace("\r\n", "\n")


def _rows(sheet: Any) -> Rows:
    rows = ([_cell_text(cell) for cell in row] for row in sheet.to_python())
    first = (sheet.start or (0, 0))[0] + 1
    return [(number, row) for number, row in enumerate(rows, first) if any(cell.strip() for cell in row)]


def _sheets(path: Path) -> Iterator[tuple[str, Rows]]:
    """The sheets that hold anything, the hidden ones last."""
    try:
        with python_calamine.CalamineWorkbook.from_path(path) as workbook:
            visible = python_calamine.SheetVisibleEnum.Visible
            for about in sorted(workbook.sheets_metadata, key=lambda about: about.visible != visible):
                is_table = about.typ == python_calamine.SheetTypeEnum.WorkSheet
                if is_table and (rows := _rows(workbook.get_sheet_by_name(about.name))):
                    yield about.name, rows
    except (python_calamine.CalamineError, OSError) as error:
        raise ConfigError(f'Cannot read {path} as a workbook: {error}. Save it again, or as "CSV UTF-8".') from None


def _header_index(rows: Rows, expected: Collection[str]) -> int:
    lines = ["\t".join(column_name(cell).replace('"', "") for cell in row) for _, row in rows[:HEADER_LINES]]
    return find_header(lines, "\t", expected)[0]


def _choose_sheet(path: Path, sheets: dict[str, Rows], expected: Collection[str], wanted: str | None) -> str:
    """The sheet that was asked for, or else the first whose header has the most expected names."""

    def expected_names(name: str) -> int:
        _, header = sheets[name][_header_index(sheets[name], expected)]
        return len({column_name(cell) for cell in header}.intersection(expected))

    def is_held_out(name: str) -> bool:
        return column_name(name).startswith(("test", "val", "dev", "eval"))

    if wanted is None:
        return max(sheets, key=lambda name: (expected_names(name), not is_held_out(name)))
    for name in sheets:
        if column_name(name) == column_name(wanted):
            return name
    raise ConfigError(f"{path} has no sheet {wanted!r} with anything in it. Its sheets are {', '.join(sheets)}.")


def read_workbook(path: Path, expected: Collection[str], sheet: str | None = None) -> Records:
    """The records of one sheet. The others are named."""
    sheets = dict(_sheets(path))
    if not sheets:
        return
    name = _choose_sheet(path, sheets, expected, sheet)
    if others := [other for other in sheets if other != name]:
        notice_once(f"{path}: reading the sheet {name}, and not {', '.join(others)}. Choose another with name=SHEET.")
    rows = sheets[name]
    start = _header_index(rows, expected)
    if start:
        title = " ".join(rows[0][1]).strip()
        notice_once(f"{path}: the header is in row {rows[start][0]}; skipped what is above it ({title!r:.60}).")
    yield from table_records((f"{path}, sheet {name}, row {number}", row) for number, row in rows[start:])
