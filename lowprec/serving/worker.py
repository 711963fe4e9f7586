"""The engine's thread. Others hand it requests, and hear from it as their answers grow."""

import functools
import queue
import threading
import traceback
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

from lowprec.decoding.engine import Engine
from lowprec.decoding.request import Request
from lowprec.errors import RunError
from lowprec.notices import notice
from lowprec.serving.refusal import STOPPING, Refusal

IDLE_SECONDS = 0.1  # between looks at whether to stop. Windows lets Ctrl-C in only then.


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
        """`tell` is called on the engine's thread: at a request's first token, its end, and with `each_step` all."""
        self._orders.put(functools.partial(self._add, requests, _Listener(tell, each_step)))

    def cancel(self, requests: list[Request]) -> None:
        self._orders.put(functools.partial(self._cancel, requests))

    def run(self, stopping: threading.Event) -> None:
        try:
            while not stopping.is_set():
                try:
                    self._follow_orders(may_wait=not self.engine.busy)
                    for request in self.engine.step():
                        self._report(request)
                except Exception as error:  # such as a lack of memory, which the next requests may not meet
                    notice(f"The engine failed, and starts afresh:\n{traceback.format_exc()}")
                    cause = str(error) if isinstance(error, RunError) else "The server's log has the cause."
                    self._fail_all(RunError(f"The answer could not be finished. {cause}"))
        finally:
            self._follow_orders(may_wait=False)
            self._fail_all(Refusal(STOPPING, HTTPStatus.SERVICE_UNAVAILABLE))

    def _follow_orders(self, may_wait: bool) -> None:
        """All that have come."""
        try:
            self._orders.get(block=may_wait, timeout=IDLE_SECONDS)()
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
        elif len(request.tokens) == 1:
            listener.tell(Progress(request, "", "", 0, False))

    def _fail_all(self, failure: RunError) -> None:
        self.engine.close()
        for request in list(self._listeners):
            request.finish, request.failure = "failed", failure
            self._report(request)
