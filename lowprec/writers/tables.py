"""CSV, TSV, JSON and Parquet, a row at a time."""

import codecs
import csv
import io
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from lowprec.readers.columns import as_spelled
from lowprec.readers.files import read_records, suffix
from lowprec.readers.formulas import as_text_cell, unescaper
from lowprec.readers.tables import table_rows
from lowprec.writers.added import Added, as_cell


def write_csv(file: BinaryIO, rows: Iterable[Iterable[Any]], delimiter: str = ",", encoding: str = "utf-8") -> None:
    """No cell is one that a spreadsheet would run as a formula."""
    text = io.TextIOWrapper(file, encoding, errors="backslashreplace", newline="")
    csv.writer(text, delimiter=delimiter).writerows([as_text_cell(as_cell(cell)) for cell in row] for row in rows)
    text.detach()


def extend_table(file: BinaryIO, source: Path, expected: Collection[str], sheet: str | None, added: Added) -> None:
    """With the source's own delimiter, and its byte-order mark, by which Excel knows UTF-8."""
    delimiter, rows = table_rows(source, "\t" if suffix(source) == ".tsv" else ",", expected)

    def extended() -> Iterator[list[Any]]:
        _, header = next(rows)
        width = max(index + 1 for index, name in enumerate(header) if name.strip())
        unescaped = unescaper(header)
        yield [*map(added.kept_name, header[:width]), *added.types]
        for where, cells in added.rows():
            row = next(row for place, row in rows if place == where)  # a repeated header is no record
            yield [*map(unescaped, row[:width]), *map(cells.get, added.types)]

    with source.open("rb") as start:
        has_mark = start.read(3) == codecs.BOM_UTF8
    write_csv(file, extended(), delimiter, "utf-8-sig" if has_mark else "utf-8")


def _records(source: Path, added: Added) -> Iterator[dict[str, Any]]:
    for (_, record), (_, cells) in zip(read_records(source), added.rows(), strict=True):
        own = {added.kept_name(name): value for name, value in as_spelled(record).items()}
        yield own | {name: cells.get(name) for name in added.types}


def _as_json(record: dict[str, Any]) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")


def extend_json_lines(file: BinaryIO, source: Path, expected: Collection[str], sheet: str | None, added: Added) -> None:
    file.writelines(_as_json(record) + b"\n" for record in _records(source, added))


def extend_json(file: BinaryIO, source: Path, expected: Collection[str], sheet: str | None, added: Added) -> None:
    separator = b"[\n"
    for record in _records(source, added):
        file.write(separator + _as_json(record))
        separator = b",\n"
    file.write(b"\n]\n")


def extend_text(file: BinaryIO, source: Path, expected: Collection[str], sheet: str | None, added: Added) -> None:
    """A text file has no columns, so it becomes a CSV."""
    write_csv(file, [["text", *added.types]])
    write_csv(file, (record.values() for record in _records(source, added)))


def extend_parquet(file: BinaryIO, source: Path, expected: Collection[str], sheet: str | None, added: Added) -> None:
    """The source's columns keep their Arrow types."""
    import pyarrow
    import pyarrow.parquet

    arrow_types = {str: pyarrow.string(), float: pyarrow.float64(), bool: pyarrow.bool_()}
    rows = (cells for _, cells in added.rows())
    with pyarrow.parquet.ParquetFile(source) as stored:
        fields = [field.with_name(added.kept_name(field.name)) for field in stored.schema_arrow]
        fields += [pyarrow.field(name, arrow_types[kind]) for name, kind in added.types.items()]
        schema = pyarrow.schema(fields, stored.schema_arrow.metadata)
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            for batch in stored.iter_batches(batch_size=8192):
                new = [next(rows) for _ in range(len(batch))]
                columns = list(batch.columns)
                for name, kind in added.types.items():
                    values = [cells.get(name) for cells in new]
                    if kind is str:
                        values = [None if value is None else as_cell(value) for value in values]
                    columns.append(pyarrow.array(values, arrow_types[kind]))
                writer.write_batch(pyarrow.record_batch(columns, schema=schema))
