"""Write a folder so that a crash or a full disk leaves either all of it or none."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from lowprec.errors import RunError


def remove(path: Path) -> None:
    """Renamed first, so that a half-removed folder never has a name that is looked for."""
    if path.exists():
        doomed = path.with_name(".removed")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed), ignore_errors=True)


@contextlib.contextmanager
def writing(parent: Path, what: str) -> Iterator[None]:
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


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush_to_disk(folder: Path) -> None:
    """Without this, a power cut could keep a rename and lose the data behind it."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
