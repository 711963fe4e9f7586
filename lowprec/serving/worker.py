"""The engine's thread. Others hand it requests, and hear from it as their answers grow."""

import functools
import queue
import threading
import traceback
from collections.abc import Callable
from typing import NamedTuple

from lowprec.decoding.engine import Engine
from lowprec.decoding.request import Request
from lowprec.errors import RunError
from lowprec.notices import notice

_IDLE_SECONDS = 0.5  # between looks at whether to stop. Windows lets Ctrl-C in only then.


class Progress(NamedTuple):
    """A request as it was after one step, since the engine goes on changing it."""

    request: Request
    text: str  # that is new
    reasoning: str  # that is new
    scored: int  # how many log_probs it had
    is_finished: bool


class _Listener(NamedTuple):
    tell: Callable[[Progress], object]
    hears_each_step: bool


class Worker:
    """`add` and `cancel` are for any thread. Only the one in `run` touches the engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._listeners: dict[Request, _Listener] = {}

    def add(self, requests: list[Request], tell: Callable[[Progress], object], each_step: bool) -> None:
        """`tell` is called on the engine's thread: when a request ends and, with `each_step`, before that too."""
        self._orders.put(functools.partial(self._add, requests, _Listener(tell, each_step)))

    def cancel(self, requests: list[Request]) -> None:
        self._orders.put(functools.partial(self._cancel, requests))

    def run(self, stopping: threading.Event) -> None:
        try:
            while not stopping.is_set():
                try:
                    self._follow_orders()
                    for request in self.engine.step():
                        self._report(request)
                except Exception as error:  # such as a lack of memory, which the next requests may not meet
                    notice(f"The engine failed, and starts afresh:\n{traceback.format_exc()}")
                    self._fail_all(str(error) if isinstance(error, RunError) else "The server's log has the cause.")
        finally:
            self._fail_all("The server is stopping.")

    def _follow_orders(self) -> None:
        """All that have come. With nothing to compute, wait for one."""
        try:
            self._orders.get(block=not self.engine.busy, timeout=_IDLE_SECONDS)()
            while True:
                self._orders.get_nowait()()
        except queue.Empty:
            return

    def _add(self, requests: list[Request], listener: _Listener) -> None:
        self._listeners |= dict.fromkeys(requests, listener)
        for request in requests:
            self.engine.add(request)

    def _cancel(self, requests: list[Request]) -> None:
        for request in requests:
            if self._listeners.pop(request, None):
                self.engine.cancel(request)

    def _report(self, request: Request) -> None:
        assert request.text
        is_finished = request.finish is not None
        listener = self._listeners.pop(request) if is_finished else self._listeners[request]
        if is_finished or listener.hears_each_step:
            news = request.text.take(), request.text.take_reasoning()
            listener.tell(Progress(request, *news, len(request.log_probs), is_finished))

    def _fail_all(self, cause: str) -> None:
        self.engine.close()
        for request in list(self._listeners):
            request.finish, request.failure = "failed", RunError(f"The answer could not be finished. {cause}")
            self._report(request)
