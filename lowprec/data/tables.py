"""CSV, TSV and Parquet. A cell of a text table is always text: `NA`, `007` and `1.50` stay as they are."""

import contextlib
import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from lowprec.data.columns import column_name, column_names
from lowprec.data.text import MAX_RECORD, Records, read_lines, too_large
from lowprec.errors import ConfigError
from lowprec.notices import notice

HEADER_LINES = 20


def _find_header(lines: list[str], delimiters: str, expected: Collection[str]) -> tuple[int, str]:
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


def _rows(lines: Iterator[str], path: Path, skipped: int, delimiter: str, spaced: bool) -> Iterator[tuple[str, list]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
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


def read_table(path: Path, delimiter: str, expected: Collection[str]) -> Records:
    """`delimiter` is the one that the suffix implies; the header may show another."""
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    lines = read_lines(path)
    opening = list(itertools.islice(lines, HEADER_LINES))
    if not opening:
        return
    start, delimiter = _find_header(opening, delimiter + ",;\t|".replace(delimiter, ""), expected)
    if titles := [line.strip() for line in opening[:start] if line.strip(f"{delimiter} \n")]:
        notice(f"{path}: the header is on line {start + 1}; skipped what is above it ({titles[0]!r:.60}).")
    # A header typed as "a, b" shows that the space belongs to the delimiter.
    names = opening[start].rstrip("\n").split(delimiter)
    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    rows = _rows(itertools.chain(opening[start:], lines), path, start, delimiter, spaced)
    where, header = next(rows, (str(path), []))
    columns = column_names(header, where)
    width = max((index + 1 for index, name in enumerate(columns) if name), default=0)
    for where, row in rows:
        if len(row) < width or any(cell.strip() for cell in row[width:]):
            raise ConfigError(
                f"{where} has {len(row)} cell(s), but the header has {width} ({', '.join(columns[:width]):.200}). "
                f"Put cells that hold {delimiter!r} or a line break in quotes, and remove notes and totals."
            )
        if [row[0].lstrip("\ufeff"), *row[1:]] != header:  # joined exports repeat it
            yield where, {name: cell for name, cell in zip(columns, row, strict=False) if name}


def read_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with contextlib.closing(pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)) as file:
            columns = column_names(file.schema_arrow.names, str(path))
            batches = file.iter_batches(batch_size=64, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", dict(zip(columns, row.values(), strict=True))
    except (pyarrow.ArrowException, OSError) as error:
        raise ConfigError(f"Cannot read {path} as Parquet: {str(error).splitlines()[0]}") from None
