"""stderr when it is a file or a pipe."""

import contextlib
import io
import math
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

_SECONDS_BETWEEN_UPDATES = 10
_CURSOR_UP = "\x1b[A"  # with which stacked progress bars return to their line


class _Log:
    """Turns a progress bar, which redraws itself after a carriage return, into an occasional plain line.

    If the reader goes away, as `head` does, the rest is dropped: that is no reason to lose a run.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._bar: str | None = None  # the latest drawing, while one is on the line
        self._shown, self._shown_at = "", -math.inf

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if "\r" in text and not text.endswith("\r\n"):
            self._bar = text.rpartition("\r")[2].strip() or None
            if time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_UPDATES:
                self._show_bar()
        elif self._bar is not None and text:
            self._show_bar()
            self._bar = None
            self._send(text.replace(_CURSOR_UP, "").lstrip("\n"))
        else:
            self._send(text.replace(_CURSOR_UP, ""))
        return len(text)

    def _show_bar(self) -> None:
        if self._bar and self._bar != self._shown:
            self._shown, self._shown_at = self._bar, time.monotonic()
            self._send(f"{self._bar}\n")

    def _send(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError:
            discard(self._stream)


def discard(stream: TextIO) -> None:
    """Send a stream whose reader has gone to nowhere, or Python would fail to flush it again on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def plain_log() -> Iterator[None]:
    """A terminal and a notebook keep their bars."""
    is_log = isinstance(sys.stderr, io.TextIOWrapper) and not sys.stderr.isatty()
    with contextlib.redirect_stderr(_Log(sys.stderr)) if is_log else contextlib.nullcontext():
        yield
