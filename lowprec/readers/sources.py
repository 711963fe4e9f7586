"""Which files a source names, and which of them are passed over."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

from lowprec.errors import ConfigError
from lowprec.paths import listed_sources, user_path
from lowprec.readers.files import SUFFIXES, TEXT_SUFFIXES, missing, suffix

BUNDLED = ("sample", "sample_val", "sample_task", "sample_pairs", "sample_prompts", "sample_search")
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")
# The spellings of each split in a file's path.
_TRAIN = "train|training"
_HELD_OUT = (
    "val|valid|validate|validation|dev",
    "test|tests|testing",
    "eval|evaluation",
    "hold[-_ ]?out|held[-_ ]?out",
)
_RUN_LOGS = ("metrics.jsonl", "report.json")
_OTHER_SPLIT = "another split; choose one with split=NAME"


@dataclass
class Listing:
    """The files of a source. Both lists are empty if nothing on disk has its name."""

    files: list[Path] = field(default_factory=list)  # to read, in a fixed order
    passed_over: dict[Path, str] = field(default_factory=dict)  # with the reason
    folder: Path | None = None  # which the paths are in, if the source is one


def _is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "~$", "__MACOSX"))


def _objection(path: Path) -> str | None:
    """Why a file is not data; None if it is."""
    if _is_hidden(path):
        return "hidden"
    if not path.is_file():
        return "a broken link" if not path.exists() else "not a file"
    if suffix(path) not in SUFFIXES:
        return "not a supported type"
    return "not data" if path.name.lower().partition(".")[0] in _NOT_DATA else None


def _walk(folder: Path) -> Iterator[tuple[Path, str | None]]:
    """Everything under a folder, through links too, with any objection to it."""
    seen = {folder.resolve()}
    unreadable: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=unreadable.append, followlinks=True):
        for name in sorted(folders):
            path = Path(parent, name)
            target = path.resolve()
            leads_back = target in seen or (path.is_symlink() and target.is_relative_to(folder.resolve()))
            if _is_hidden(path) or leads_back or folder.resolve().is_relative_to(target):
                folders.remove(name)
                yield path, "hidden" if _is_hidden(path) else "a link to a folder that is already listed"
            elif (path / "recipe.yaml").is_file() and any((path / log).is_file() for log in _RUN_LOGS):
                folders.remove(name)
                yield path, "a run's results"
            else:
                seen.add(target)
        folders.sort()
        yield from ((Path(parent, name), _objection(Path(parent, name))) for name in names)
    yield from ((Path(error.filename), "not readable") for error in unreadable)


def _named(files: list[Path], folder: Path, spellings: str) -> list[Path]:
    """The files with one of `spellings` as a word of their path: train-1.csv, myTrainData.csv, trainset/a.csv."""
    word = re.compile(rf"(?<![a-z])(?:{spellings})(?:set|data)?(?![a-z])")

    def has_word(path: str) -> bool:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path)
        return bool(word.search(path.lower()) or word.search(spaced.lower()))

    return [file for file in files if has_word(str(file.relative_to(folder)))]


def _of_split(files: list[Path], folder: Path, split: str | None) -> list[Path]:
    if split:
        synonyms = [spellings for spellings in (_TRAIN, *_HELD_OUT) if re.fullmatch(spellings, split.lower())]
        for spellings in (re.escape(split.lower()), *synonyms):
            if chosen := _named(files, folder, spellings):
                return chosen
        names = ", ".join(file.name for file in files[:8])
        raise ConfigError(f"No file in {folder} has split={split} in its name. It holds {names}.")
    any_held_out = "|".join(_HELD_OUT)
    train, held_out = _named(files, folder, _TRAIN), set(_named(files, folder, any_held_out))
    # Among documents, "testing-guide.md" and "training-a-dog.md" are no splits, but "test.txt" is one.
    named_outright = re.compile(rf"(?:{any_held_out})[\W\d_]*")
    if not _named(files, folder, "train"):
        held_out = {
            file
            for file in held_out
            if suffix(file) not in TEXT_SUFFIXES
            or named_outright.fullmatch(file.relative_to(folder).parts[0].lower().partition(".")[0])
        }
    if not held_out:
        return files
    rest = [file for file in train or files if file not in held_out]
    return rest or train or files


def _listing(entries: dict[Path, str | None], folder: Path | None = None) -> Listing:
    files = sorted(path for path, objection in entries.items() if objection is None)
    return Listing(files, {path: objection for path, objection in sorted(entries.items()) if objection}, folder)


def _in_folder(folder: Path, split: str | None) -> Listing:
    entries = dict(_walk(folder))
    files = _listing(entries).files
    if not files:
        others = ", ".join(path.name for path in sorted(entries)[:8]) or "nothing"
        raise ConfigError(f"{folder} holds no data files ({', '.join(SUFFIXES)}). It holds {others}.")
    other_splits = set(files) - set(_of_split(files, folder, split))
    return _listing(entries | dict.fromkeys(other_splits, _OTHER_SPLIT), folder)


def _of_several(names: list[str], split: str | None) -> Listing:
    files: dict[Path, Path] = {}  # each once, by where it leads
    passed_over: dict[Path, str] = {}
    for name in names:
        if not (listing := list_files(name, split)).files:
            raise missing(name)
        passed_over |= listing.passed_over
        for path in listing.files:
            files.setdefault(path.resolve(), path)
    return Listing(
        list(files.values()), {path: why for path, why in passed_over.items() if path.resolve() not in files}
    )


def list_files(source: str, split: str | None = None) -> Listing:
    """The files of a bundled name, a file, a folder or a glob, or of a list of those in its order."""
    if (names := listed_sources(source)) != [source]:
        return _of_several(names, split)
    if source in BUNDLED:
        return Listing([Path(str(resources.files("lowprec.configs") / f"{source}.jsonl"))])
    path = user_path(source)
    try:
        if path.is_dir():
            return _in_folder(path, split)
        if path.exists():
            listing = Listing([path])
        else:
            matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (absolute patterns)
            is_walked = "**" in source  # then a folder's files are matches of their own
            listing = _listing({match: _objection(match) for match in matches if not (is_walked and match.is_dir())})
    except OSError as error:
        raise ConfigError(f"Cannot read {source:.200}: {error.strerror}.") from None
    if listing.passed_over and not listing.files:
        others = ", ".join(path.name for path in list(listing.passed_over)[:8])
        raise ConfigError(f"{source} matches no data files ({', '.join(SUFFIXES)}), only {others}.")
    if listing.files and split not in (None, "train"):
        raise ConfigError(f"split={split} applies to a folder or a hub dataset, and {source} is neither. Remove it.")
    return listing
