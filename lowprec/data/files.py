"""Which files a source names, and which reader each one needs."""

import difflib
import glob
import re
from collections.abc import Collection
from importlib import resources
from pathlib import Path

from lowprec.data.columns import KNOWN, column_name
from lowprec.data.json_files import read_json, read_json_lines
from lowprec.data.tables import HEADER_LINES, read_parquet, read_table
from lowprec.data.text import Records, open_text, read_lines
from lowprec.errors import ConfigError
from lowprec.notices import notice
from lowprec.paths import user_path

BUNDLED = ("sample", "sample_val")
TEXT_SUFFIXES = (".txt", ".text", ".md")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *TEXT_SUFFIXES)
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(path: str | Path, expected: Collection[str] = KNOWN) -> Records:
    """Each record of a file, with where it is. Column names are in lower case; a text file gives a `text` a line.

    `expected` names help to find a table's header.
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
    if kind in TEXT_SUFFIXES:
        lines = enumerate(read_lines(path), 1)
        return ((f"{path}, line {n}", {"text": line.rstrip("\n")}) for n, line in lines if line.strip())
    remedy = 'Save the sheet as "CSV UTF-8"' if kind in (".xlsx", ".xls", ".ods") else f"Use {', '.join(SUFFIXES)}"
    raise ConfigError(f"Cannot read {path}: {kind or 'a name with no suffix'} is not a supported type. {remedy}.")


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
    path = user_path(source)
    beside = [entry.name for entry in path.parent.glob("*")]
    near = difflib.get_close_matches(path.name, beside, n=1)
    remedy = f"Did you mean {path.with_name(near[0])}?" if near and not path.exists() else "Check the path."
    return ConfigError(f"No such data file: {source}. {remedy}")


def is_hub_name(source: str) -> bool:
    """Whether a source that is not on disk reads as `owner/name`, rather than as a mistyped path."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None
    return shaped and suffix(Path(source)) not in SUFFIXES and not Path(source).parent.exists()


def _is_data(relative: Path) -> bool:
    hidden = any(part.startswith((".", "~$", "__MACOSX")) and part != ".." for part in relative.parts)
    return not hidden and suffix(relative) in SUFFIXES and relative.name.lower().partition(".")[0] not in _NOT_DATA


def _of_split(files: list[Path], folder: Path, split: str) -> list[Path]:
    word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
    return [file for file in files if word.search(str(file.relative_to(folder)).lower())]


def _in_folder(folder: Path, split: str | None) -> list[Path]:
    files = sorted(file for file in folder.rglob("*") if file.is_file() and _is_data(file.relative_to(folder)))
    if not files:
        raise ConfigError(f"{folder} holds no data files ({', '.join(SUFFIXES)}).")
    chosen = _of_split(files, folder, split or "train")
    if split and not chosen:
        names = ", ".join(file.name for file in files[:8])
        raise ConfigError(f"No file in {folder} has split={split} in its name. It holds {names}.")
    held_out = any(_of_split(files, folder, name) for name in ("test", "val", "valid", "validation", "dev", "eval"))
    if not split and chosen and held_out:
        notice(f"{folder} holds several splits; reading train. Choose another with split=NAME.")
        return chosen
    return chosen if split else files


def find_files(source: str, split: str | None = None) -> list[Path]:
    """The files of a bundled name, a file, a folder or a glob, in a fixed order; none if nothing matches."""
    if source in BUNDLED:
        return [Path(str(resources.files("lowprec.configs") / f"{source}.jsonl"))]
    path = user_path(source)
    try:
        if path.is_dir():
            return _in_folder(path, split)
        if path.exists():
            files = [path]
        else:
            matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (absolute patterns)
            files = [file for file in matches if file.is_file() and _is_data(Path(file.name))]
    except OSError as error:
        raise ConfigError(f"Cannot read {source:.200}: {error.strerror}.") from None
    if files and split not in (None, "train"):
        raise ConfigError(f"split={split} applies to a folder or a hub dataset, and {source} is neither. Remove it.")
    return files
