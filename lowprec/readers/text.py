"""Open a user's text file, and cut long text into pieces that tokenize as the whole would."""

import contextlib
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from lowprec.errors import ConfigError

MAX_RECORD = 4_000_000  # characters
PIECE = 65_536

Record = dict[str, Any]
Records = Iterator[tuple[str, Record]]  # each with where it came from, for messages

# Greedy, so it ends at the last place where a word gives way to a space and a word, or failing that to a new line.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, perhaps gzipped. A byte-order mark is dropped, and every kind of line ending reads as a newline."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not UTF-8: it holds the byte {error.object[error.start]:#x}. "
            'Save it as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def too_large(where: str) -> ConfigError:
    """The error for a record past the limit."""
    return ConfigError(f"{where}: the record is over {MAX_RECORD:,} characters, the limit. Split it into several.")


def refuse_binary(text: str, where: object) -> str:
    """`text`, unless it is plainly not text."""
    if "\0" in text:
        raise ConfigError(f"{where} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8 text.")
    return text


def read_lines(path: Path) -> Iterator[str]:
    """Only a newline ends a line; U+2028 and its kin do not."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise too_large(f"{path}, line {number}")
            yield refuse_binary(line, path)


def read_chunks(path: Path) -> Iterator[str]:
    """A file's text, a part at a time."""
    with open_text(path) as file:
        while chunk := file.read(PIECE):
            yield refuse_binary(chunk, path)


def pieces(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut between words."""
    rest = ""
    for chunk in chunks:
        rest += chunk
        while len(rest) > PIECE:
            found = _CUTS[0].match(rest, 0, PIECE) or _CUTS[1].match(rest, 0, PIECE)
            cut = found.end() if found else PIECE
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest
