"""The filled cells of a workbook's sheets, as text."""

import contextlib
import datetime
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import python_calamine

Cells = dict[int, str]  # of one row, by column from 0


@dataclass
class Sheet:
    """Rows are numbered from 1, as a spreadsheet shows them."""

    rows: dict[int, Cells]
    merged: list[tuple[int, int, int]] = field(default_factory=list)  # first column, first row, last row
    hidden: list[int] = field(default_factory=list)


# By name, the hidden ones last. Each reads its sheet when called: so many filled rows of it, or all.
Sheets = dict[str, Callable[[int | None], Sheet]]


def _cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        is_exact = value.is_integer() and abs(value) <= 2**53  # such as an id, of which every digit counts
        return str(int(value)) if is_exact else f"{value:.15g}"  # a spreadsheet's precision
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value).replace("\r\n", "\n")


def _as_shown(number: float, number_format: str) -> float | str:
    """With the formats that change what a number says: a percentage, and a code's leading zeros. No digit is lost."""
    if re.fullmatch(r"[0#,.]+ ?%", number_format):
        return f"{number * 100:.15g}%"
    if re.fullmatch("0+", number_format) and number == int(number):
        return str(int(number)).zfill(len(number_format))
    return number


def _filled(rows: Iterator[tuple[int, dict[int, Any]]], most: int | None) -> dict[int, Cells]:
    def texts(values: dict[int, Any]) -> Cells:
        return {column: text for column, value in values.items() if (text := _cell_text(value)).strip()}

    return dict(itertools.islice(((number, cells) for number, values in rows if (cells := texts(values))), most))


@contextlib.contextmanager
def xlsx_sheets(path: Path) -> Iterator[Sheets]:
    """Through openpyxl's streaming parser. Its worksheets, like calamine's, hold every cell up to the farthest one."""
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.styles.numbers import BUILTIN_FORMATS_MAX_SIZE, builtin_format_code
    from openpyxl.styles.stylesheet import apply_stylesheet
    from openpyxl.utils.escape import unescape
    from openpyxl.worksheet._reader import WorkSheetParser

    @functools.cache
    def number_format(style: int) -> str:
        code = file.wb._cell_styles[style].numFmtId
        return (
            builtin_format_code(code)
            if code < BUILTIN_FORMATS_MAX_SIZE
            else file.wb._number_formats[code - BUILTIN_FORMATS_MAX_SIZE]
        )

    def value(cell: dict[str, Any]) -> Any:
        if cell["data_type"] == "n" and cell["style_id"]:
            return _as_shown(cell["value"], number_format(cell["style_id"]) or "")
        return unescape(cell["value"]) if isinstance(cell["value"], str) else cell["value"]

    def values(cells: list[dict[str, Any]]) -> dict[int, Any]:
        filled = (cell for cell in cells if cell["value"] is not None and cell["data_type"] != "e")
        return {cell["column"] - 1: value(cell) for cell in filled}

    def reader_of(member: str) -> Callable[[int | None], Sheet]:
        def read(most: int | None) -> Sheet:
            book = file.wb
            with file.archive.open(member) as xml:
                dates = book.epoch, book._date_formats, book._timedelta_formats
                parser = WorkSheetParser(xml, file.shared_strings, True, *dates)
                rows = _filled(((number, values(cells)) for number, cells in parser.parse()), most)
            ranges = parser.merged_cells.mergeCell if parser.merged_cells else ()
            hidden = [int(n) for n, about in parser.row_dimensions.items() if about.get("hidden") in ("1", "true")]
            return Sheet(rows, [(each.min_col - 1, each.min_row, each.max_row) for each in ranges], hidden)

        return read

    with path.open("rb") as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of features that it could not save again
        file = ExcelReader(stream, read_only=True, data_only=True, keep_links=False)
        file.read_manifest()
        file.read_strings()
        file.read_workbook()
        apply_stylesheet(file.archive, file.wb)  # which says what numbers are dates
        listed = sorted(file.parser.find_sheets(), key=lambda found: found[0].state != "visible")
        yield {about.name: reader_of(link.target) for about, link in listed if link.Type.endswith("/worksheet")}


@contextlib.contextmanager
def other_sheets(path: Path) -> Iterator[Sheets]:
    """Through calamine, which reads every format, but does not say which rows are hidden."""

    def reader_of(name: str) -> Callable[[int | None], Sheet]:
        def read(most: int | None) -> Sheet:
            sheet = book.get_sheet_by_name(name)
            top, left = sheet.start or (0, 0)
            rows = ((number, dict(enumerate(row, left))) for number, row in enumerate(sheet.to_python(), top + 1))
            merged = [(column, first + 1, last + 1) for (first, column), (last, _) in sheet.merged_cell_ranges or ()]
            return Sheet(_filled(rows, most), merged)

        return read

    with python_calamine.CalamineWorkbook.from_path(path) as book:
        visible, table = python_calamine.SheetVisibleEnum.Visible, python_calamine.SheetTypeEnum.WorkSheet
        listed = sorted(book.sheets_metadata, key=lambda about: about.visible != visible)
        yield {about.name: reader_of(about.name) for about in listed if about.typ == table}
