"""Write a file or a folder so that a crash or a full disk leaves either all of it or none."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from safetensors import SafetensorError

from lowprec.errors import RunError


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only once it is complete."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path.parent, path.name):
            with partial.open("wb") as file:
                yield file
            _flush(partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """Renamed first, so that a half-removed folder never has a name that is looked for."""
    if path.exists():
        doomed = path.with_name(".removed")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed), ignore_errors=True)


@contextlib.contextmanager
def writing(parent: Path, what: str) -> Iterator[None]:
    """Turn a failure to write into a RunError that names `what`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RunError(f"Could not write {what} in {parent}: {cause}. Free some space.") from error


@contextlib.contextmanager
def staging(parent: Path, what: str) -> Iterator[Path]:
    """An empty folder in `parent`, for files that are moved into place once they are all written."""
    folder = parent / ".partial"
    shutil.rmtree(folder, ignore_errors=True)
    try:
        with writing(parent, what):
            folder.mkdir(parents=True)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(stage: Path, target: Path) -> None:
    """Make a staged folder `target`, in place of any that has that name."""
    _flush_all(stage)
    remove(target)
    stage.rename(target)


def publish_into(stage: Path, folder: Path, marker: str) -> None:
    """Move a staged folder's entries into `folder`.

    The file `marker` goes first and comes last, so that a folder that has one is whole.
    """
    _flush_all(stage)
    (folder / marker).unlink(missing_ok=True)
    for path in sorted(stage.iterdir(), key=lambda path: path.name == marker):
        if path.is_dir():
            remove(folder / path.name)
        path.replace(folder / path.name)


def link_or_copy(source: Path, target: Path) -> None:
    """Give `target` the content of a file that will not be changed, in no more space if the file system can."""
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def ignore_in_uploads(folder: Path, names: Iterable[str]) -> None:
    """List entries of `folder` in its .gitignore, which both git and `hf upload` follow. Its other lines stay."""
    path = folder / ".gitignore"
    with writing(folder, path.name):
        lines = path.read_bytes().splitlines() if path.exists() else []
        if missing := [line for name in names if (line := f"/{name}".encode()) not in lines]:
            path.write_bytes(b"\n".join([*lines, *missing, b""]))


def file_digest(path: Path) -> str:
    """The file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush(path: Path) -> None:
    """Without this, a power cut could keep a rename and lose the data behind it."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _flush_all(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            _flush(path)
