"""CSV, TSV and Parquet. A cell of a text table is always text: `NA`, `007` and `1.50` stay as they are."""

import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lowprec.errors import ConfigError
from lowprec.notices import notice_once
from lowprec.readers.columns import column_name, column_names
from lowprec.readers.formulas import unescaper
from lowprec.readers.text import MAX_RECORD, Records, read_lines, too_large

HEADER_LINES = 20
_QUOTED_CELL = re.compile(r'"[^"]*(""[^"]*)*"')


def find_header(lines: list[str], delimiters: str, expected: Collection[str]) -> tuple[int, str]:
    """The header's index in `lines`, and the delimiter: where most expected names are, else the first full row."""
    best, choice = (-1, False, 0, 0), (0, delimiters[0])
    for delimiter in delimiters:
        widest_above = 0
        for index, line in enumerate(lines):
            cells = [column_name(c) for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            width = sum(map(bool, cells))
            if not width or not line.strip(f"{delimiters} \n"):
                continue
            named = len(set(cells).intersection(expected))
            if named == 1 and widest_above >= max(width, 2):
                named = 0  # a row of data that happens to say "text"
            if (rank := (named, named > 0 or width > 1, -index, width)) > best:
                best, choice = rank, (index, delimiter)
            widest_above = max(widest_above, width)
    return choice


def _has_no_quoting(lines: Iterator[str]) -> bool:
    """Whether a TSV's quotes are text: each line is a whole row, and some cell is not as quoting would leave it."""
    width, has_bare_quote = len(next(lines).rstrip().split("\t")), False
    for line in lines:
        cells = line.rstrip("\n").split("\t")
        if line.strip() and (len(cells) < max(width, 2) or any(cell.strip() for cell in cells[width:])):
            return False
        has_bare_quote |= any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    return has_bare_quote


def _rows(lines: Iterator[str], path: Path, skipped: int, **dialect: Any) -> Iterator[tuple[str, list]]:
    reader = csv.reader(lines, strict=True, **dialect)
    while True:
        where = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where) from None
            raise ConfigError(
                f'{where}: a quoted cell is not closed properly. Put the whole cell in quotes, and double each " in it.'
            ) from None
        if row is None:
            return
        if any(cell.strip() for cell in row):
            yield where, row


def table_rows(path: Path, delimiter: str, expected: Collection[str]) -> tuple[str, Iterator[tuple[str, list[str]]]]:
    """The delimiter, and the rows from the header on. `delimiter` is the suffix's; the header may show another."""
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    lines = read_lines(path)
    opening = list(itertools.islice(lines, HEADER_LINES))
    if not opening:
        return delimiter, iter(())
    start, delimiter = find_header(opening, delimiter + ",;\t|".replace(delimiter, ""), expected)
    if titles := [line.strip() for line in opening[:start] if line.strip(f"{delimiter} \n")]:
        notice_once(f"{path}: the header is on line {start + 1}; skipped what is above it ({titles[0]!r:.60}).")
    # A header typed as "a, b" shows that the space belongs to the delimiter.
    names = opening[start].rstrip("\n").split(delimiter)
    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    is_unquoted = delimiter == "\t" and '"' not in opening[start]
    is_unquoted = is_unquoted and _has_no_quoting(itertools.islice(read_lines(path), start, None))
    quoting = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    lines = itertools.chain(opening[start:], lines)
    return delimiter, _rows(lines, path, start, delimiter=delimiter, skipinitialspace=spaced, quoting=quoting)


def read_table(path: Path, delimiter: str, expected: Collection[str]) -> Records:
    delimiter, rows = table_rows(path, delimiter, expected)
    unescaped = None
    for where, record in table_records(
        rows, f"Put cells that hold {delimiter!r} or a line break in quotes, and remove"
    ):
        unescaped = unescaped or unescaper(record)
        yield where, {name: unescaped(cell) for name, cell in record.items()}


def table_records(rows: Iterator[tuple[str, list[str]]], remedy: str = "Remove") -> Records:
    """The records of a table whose first row is its header. `remedy` begins the advice for a row that does not fit."""
    where, header = next(rows, ("", []))
    columns = column_names(header, where)
    width = max((index + 1 for index, name in enumerate(columns) if name), default=0)
    nameless = {index: where for index, name in enumerate(columns[:width]) if not name}
    for where, row in rows:
        if len(row) < width or any(cell.strip() for cell in row[width:]):
            raise ConfigError(
                f"{where} has {len(row)} cell(s), but the header has {width} ({', '.join(columns[:width]):.200}). "
                f"{remedy} notes and totals."
            )
        for index in [index for index in nameless if row[index].strip()]:
            notice_once(f"{nameless.pop(index)}: column {index + 1} has no name, so it is not used.")
        if [row[0].lstrip("\ufeff"), *row[1:]] != header:  # joined exports repeat it
            yield where, {name: cell for name, cell in zip(columns, row, strict=False) if name}


class Struct(dict):
    """An object from an Arrow column, without its null fields.

    Arrow gives each object every field that any in its column has, so a call would get the arguments of all others.
    """

    def __init__(self, fields: dict[str, Any]) -> None:
        self.with_nulls = {name: from_arrow(value) for name, value in fields.items()}
        super().__init__({name: value for name, value in self.with_nulls.items() if value is not None})


def from_arrow(value: Any) -> Any:
    """A cell of Parquet or of a hub dataset, as JSON Lines would have given it."""
    if isinstance(value, list):
        return [from_arrow(item) for item in value]
    return Struct(value) if isinstance(value, dict) else value


def with_class_names(value: Any, feature: Any) -> Any:
    """A value of the `datasets` library, with each `ClassLabel` as its name. Its -1 means that there is no label."""
    if value is None:
        return None
    if isinstance(value, int) and (names := getattr(feature, "names", None)):
        return names[value] if 0 <= value < len(names) else None
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [with_class_names(item, feature.feature) for item in value]
    if isinstance(value, dict) and isinstance(feature, dict):
        return {name: with_class_names(item, feature.get(name)) for name, item in value.items()}
    return value


def _features(schema: Any) -> Any:
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return None
    import datasets  # which takes a second

    return datasets.Features.from_arrow_schema(schema)


def read_parquet(path: Path) -> Records:
    """A record from each row."""
    import pyarrow
    import pyarrow.parquet

    try:
        with contextlib.closing(pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)) as file:
            columns = column_names(file.schema_arrow.names, str(path))
            batches = file.iter_batches(batch_size=64, use_threads=False)
            features = _features(file.schema_arrow)
            stored = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            rows = (with_class_names(row, features) for row in stored)
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", dict(zip(columns, map(from_arrow, row.values()), strict=True))
    except (pyarrow.ArrowException, OSError, KeyError, ValueError) as error:
        raise ConfigError(f"Cannot read {path} as Parquet: {str(error).splitlines()[0]}") from None
