"""Which writer each file needs."""

from collections.abc import Collection
from pathlib import Path

from lowprec.readers.files import TEXT_SUFFIXES, suffix
from lowprec.readers.workbooks import WORKBOOK_SUFFIXES
from lowprec.storage import whole_file
from lowprec.writers.added import Added
from lowprec.writers.tables import extend_json, extend_json_lines, extend_parquet, extend_table, extend_text
from lowprec.writers.workbooks import extend_workbook

# By the source's suffix: the suffix that is written, and how.
_WRITERS = {
    ".csv": (".csv", extend_table),
    ".tsv": (".tsv", extend_table),
    ".jsonl": (".jsonl", extend_json_lines),
    ".ndjson": (".ndjson", extend_json_lines),
    ".json": (".json", extend_json),
    ".parquet": (".parquet", extend_parquet),
    **dict.fromkeys(WORKBOOK_SUFFIXES, (".xlsx", extend_workbook)),
    **dict.fromkeys(TEXT_SUFFIXES, (".csv", extend_text)),
}


def write_extended(stem: Path, source: Path, expected: Collection[str], sheet: str | None, added: Added) -> Path:
    """Write the table that `read_records(source, expected, sheet)` reads, with more columns. Gives its path."""
    written, extend = _WRITERS[suffix(source)]
    with whole_file(stem.with_suffix(written)) as file:
        extend(file, source, expected, sheet, added)
    return stem.with_suffix(written)
