"""Which reader each file needs."""

import difflib
import re
from collections.abc import Collection
from pathlib import Path

from lowprec.errors import ConfigError
from lowprec.paths import user_path
from lowprec.readers.columns import KNOWN, column_name
from lowprec.readers.json_files import read_json, read_json_lines
from lowprec.readers.tables import HEADER_LINES, read_parquet, read_table
from lowprec.readers.text import Records, open_text, read_lines
from lowprec.readers.workbooks import WORKBOOK_SUFFIXES, read_workbook

TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *WORKBOOK_SUFFIXES, *TEXT_SUFFIXES)


def suffix(path: Path) -> str:
    """The suffix that tells a file's type: in lower case, and before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(path: str | Path, expected: Collection[str] = KNOWN, sheet: str | None = None) -> Records:
    """Each record of a file, with where it is. Column names are in lower case; a text file gives a `text` a line.

    `expected` names help to find a table's header, and `sheet` chooses one of a workbook's.
    """
    path = user_path(path)
    if not path.is_file():
        raise missing(str(path))
    kind = suffix(path)
    if kind in (".jsonl", ".ndjson"):
        return read_json_lines(path)
    if kind == ".json":
        return read_json(path)
    if kind in (".csv", ".tsv"):
        return read_table(path, "," if kind == ".csv" else "\t", expected)
    if kind == ".parquet":
        return read_parquet(path)
    if kind in WORKBOOK_SUFFIXES:
        return read_workbook(path, expected, sheet)
    if kind in TEXT_SUFFIXES:
        lines = enumerate(read_lines(path), 1)
        return ((f"{path}, line {n}", {"text": line.rstrip("\n")}) for n, line in lines if line.strip())
    what = kind or "a name with no suffix"
    raise ConfigError(f"Cannot read {path}: {what} is not a supported type. Use {', '.join(SUFFIXES)}.")


def refuse_records(path: Path) -> None:
    """A table or JSON Lines under a text suffix, as Excel's "Text (Tab delimited)" is, would train as one document."""
    with open_text(path) as file:
        lines = file.read(4096).lstrip().split("\n")
    is_json = lines[0].startswith("{") and KNOWN.intersection(re.findall(r'"(\w+)"\s*:', lines[0].lower()))
    is_table = any(len(KNOWN.intersection(map(column_name, line.split("\t")))) > 1 for line in lines[:HEADER_LINES])
    if is_json or is_table:
        raise ConfigError(
            f"{path} holds records, but its suffix means plain text. Rename it to {'.jsonl' if is_json else '.tsv'}; "
            "or, to train on it as it is, set column_map.text=text."
        )


def missing(source: str) -> ConfigError:
    """The error for a source that is not there, with the likeliest name that is."""
    path = user_path(source)
    beside = [entry.name for entry in path.parent.glob("*")]
    near = difflib.get_close_matches(path.name, beside, n=1)
    remedy = f"Did you mean {path.with_name(near[0])}?" if near and not path.exists() else "Check the path."
    return ConfigError(f"No such data file: {source}. {remedy}")


def is_hub_name(source: str) -> bool:
    """Whether a source that is not on disk reads as `owner/name`, rather than as a mistyped path."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None
    return shaped and suffix(Path(source)) not in SUFFIXES and not Path(source).parent.exists()
