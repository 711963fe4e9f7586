"""JSON Lines and JSON, both read a record at a time.

An array is streamed through Python's own decoder, so that a record means the same in both. ijson refuses the NaN that
pandas writes for an empty cell, turns half a character into "?", and cannot say on which line a file is broken.
"""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from lowprec.errors import ConfigError
from lowprec.notices import notice_once
from lowprec.readers.columns import column_name, column_names
from lowprec.readers.text import MAX_RECORD, Record, Records, open_text, read_lines, refuse_binary, too_large

_SPACE = re.compile(r"[\s\ufeff]*")
_TEXT_OR_GAP = re.compile(r"""('[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")|\}\s+\{""")  # NumPy prints no commas
_WRAPPERS = ("data", "examples", "records", "rows", "items")


def _unique(pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("an object has the same key twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def _broken(where: str, error: Exception) -> ConfigError:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
    column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
    return ConfigError(f"{where}: invalid JSON ({str(cause).removesuffix(' at')}{column}). Fix or remove the record.")


def parse_json(text: str, where: str) -> Any:
    """A JSON text's value, or an error that says where it is broken."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise _broken(where, error) from None


def parse_literal(text: str, where: str) -> Any:
    """The value of a cell in JSON, or as Python prints it: that is how pandas and datasets save a list in a table."""
    if re.match(r"[\[{\s]*'", text):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with_commas = _TEXT_OR_GAP.sub(lambda found: found[1] or "}, {", text.strip())
            return json.loads(json.dumps(ast.literal_eval(with_commas)))
    return parse_json(text, where)


def as_record(value: Any, where: str) -> Record:
    """An object, with its keys as column names."""
    if not isinstance(value, dict):
        raise ConfigError(f'{where}: expected an object such as {{"input": ..., "output": ...}}, not {value!r:.40}.')
    return dict(zip(column_names(value, where), value.values(), strict=True))


def read_json_lines(path: Path) -> Records:
    """A record from each line that is not blank."""
    with open_text(path) as file:
        opening = file.read(1024).lstrip()
    if opening.startswith(("[", "{\n")):  # an array or indented objects, under the other suffix
        yield from read_json(path)
        return
    for number, line in enumerate(read_lines(path), 1):
        if line := line.lstrip("\ufeff").strip():  # files joined with `cat` keep their byte-order marks
            where = f"{path}, line {number}"
            yield where, as_record(parse_json(line, where), where)


class _Cursor:
    """A place in a JSON file of any size, with at least one record's worth of text loaded after it."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.text, self.position, self.line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def move(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            if len(self.text) - self.position <= MAX_RECORD and (more := self.file.read(MAX_RECORD + 1)):
                self.text, self.position = self.text[self.position :] + refuse_binary(more, self.path), 0
            space = _SPACE.match(self.text, self.position)
            if space is None or space.end() == self.position:
                return self.text[self.position : self.position + 1]
            self.move(space.end())

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.position += found
        return found

    def value(self) -> tuple[str, Any]:
        self.peek()
        where = self.where
        try:
            value, end = _DECODER.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            stopped = len(self.text) if error.msg.startswith("Unterminated") else error.pos
            if stopped - self.position > MAX_RECORD - 8:  # the loaded text may end inside a literal or an escape
                raise too_large(where) from None
            self.move(error.pos)
            raise _broken(self.where, error) from None
        except (ValueError, RecursionError) as error:
            raise _broken(where, error) from None
        if end - self.position > MAX_RECORD:
            raise too_large(where)
        self.move(end)
        return where, value

    def items(self) -> Iterator[tuple[str, Any]]:
        """The values of an array whose opening bracket has been taken."""
        while not self.take("]"):
            yield self.value()
            if not self.take(",") and self.peek() != "]":
                cause = "a comma is missing between records" if self.peek() else "the file is cut short"
                raise ConfigError(f"{self.where}: invalid JSON ({cause}). Fix the file.")


def _unwrapped(where: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The records of `{"data": [...]}`, or else the value itself."""
    for name, inner in value.items() if isinstance(value, dict) else ():
        if column_name(name) in _WRAPPERS and isinstance(inner, list) and inner and isinstance(inner[0], dict):
            if others := [key for key in value if key != name]:
                notice_once(f"{where}: reading the records under {name!r}; not using {', '.join(others):.200}.")
            yield from ((f"{where}, record {number}", item) for number, item in enumerate(inner, 1))
            return
    yield where, value


def read_json(path: Path) -> Records:
    """An array of records, one object that wraps such an array, or records one after another."""
    with open_text(path) as file:
        cursor = _Cursor(file, path)
        first = True
        while cursor.peek():
            if cursor.take("["):
                values = cursor.items()
            else:
                found = cursor.value()
                values = _unwrapped(*found) if first and not cursor.peek() else iter([found])
            first = False
            for where, value in values:
                yield where, as_record(value, where)
