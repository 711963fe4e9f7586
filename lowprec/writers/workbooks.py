"""A workbook as .xlsx, with its titles, other sheets, dates and number formats. A formula becomes its value."""

import copy
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

import python_calamine

from lowprec.readers.workbooks import find_table, row_number
from lowprec.writers.added import Added, as_cell

_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def _put(sheet: Any, row: int, column: int, value: Any) -> None:
    if value is None or value == "":
        return
    if not isinstance(value, str | list | dict):
        sheet.cell(row, column, value)
        return
    text = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", as_cell(value))
    sheet.cell(row, column, text).data_type = "s"  # or one that begins with = would be a formula


def _opened(source: Path, is_usual_xlsx: bool) -> Any:
    import openpyxl

    if is_usual_xlsx:
        with warnings.catch_warnings(), source.open("rb") as file:
            warnings.filterwarnings("ignore", module="openpyxl")
            return openpyxl.load_workbook(file, data_only=True, keep_links=False)
    book = openpyxl.Workbook()
    book.remove(book.active)
    with python_calamine.CalamineWorkbook.from_path(source) as stored:
        for name in stored.sheet_names:
            sheet = book.create_sheet(name)
            for row, values in enumerate(stored.get_sheet_by_name(name).to_python(skip_empty_area=False), 1):
                for column, value in enumerate(values, 1):
                    _put(sheet, row, column, value)
    return book


def extend_workbook(file: BinaryIO, source: Path, expected: Collection[str], sheet: str | None, added: Added) -> None:
    table = find_table(source, expected, sheet)
    book = _opened(source, table.is_usual_xlsx)
    cells, width = book[table.sheet], len(table.names)
    for column, name in enumerate(table.names, 1):
        if added.kept_name(name) != name:
            _put(cells, table.header, column, added.kept_name(name))
    for merged in [each for each in cells.merged_cells.ranges if each.max_col > width and each.max_row >= table.header]:
        cells.unmerge_cells(str(merged))  # it would cover the new cells
    for column, name in enumerate(added.types, width + 1):
        _put(cells, table.header, column, name)
        cells.cell(table.header, column)._style = copy.copy(cells.cell(table.header, width)._style)
    for where, new in added.rows():
        for column, name in enumerate(added.types, width + 1):
            _put(cells, row_number(where), column, new.get(name))
    book.active = cells
    book.save(file)
