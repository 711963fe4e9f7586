"""Ctrl-C and SIGTERM, for a server."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class StopSignals:
    """A signal always sets `stopping`, since the KeyboardInterrupt that it raises could be swallowed on its way."""

    def __init__(self, stopping: threading.Event) -> None:
        self._stopping = stopping
        self._has_come = self._is_deferred = False

    def _handle(self, number: int, _: object) -> None:
        is_first, self._has_come = not self._has_come, True
        self._stopping.set()
        if not (is_first and self._is_deferred):
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """The first signal raises only at the end of this, so that requests under way get their replies."""
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False
        if self._has_come:
            raise KeyboardInterrupt
