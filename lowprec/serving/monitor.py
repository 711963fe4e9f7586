"""A server's access log and its Prometheus metrics. Neither holds anything that a client wrote."""

import contextlib
import datetime
import queue
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lowprec.notices import notice
from lowprec.serving.admission import Admission
from lowprec.serving.deltas import Usage

HUNG_UP = 499  # nginx's status for a client that left before its reply ended
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_LINES_HELD = 10_000


@dataclass
class Visit:
    """One request, as far as it has come."""

    client: str
    method: str
    path: str = "-"  # one of the server's own
    status: int = HUNG_UP
    usage: Usage = field(default_factory=Usage)
    began: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None


class Monitor:
    """Lines are written by a thread of their own, so that a log which nobody reads holds up no request."""

    def __init__(self, admission: Admission) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "lowprec", "registry": self.registry}
        ProcessCollector(registry=self.registry)
        self._requests = Counter("requests", "Requests that have ended", ["path", "status"], **own)
        self._tokens = Counter("tokens", "Tokens of prompts, the cached among those, and answers", ["kind"], **own)
        self._seconds = Histogram("request_seconds", "Time to the end of a reply", ["path"], buckets=_SECONDS, **own)
        self._first = Histogram("first_token_seconds", "Time to a request's first token", buckets=_SECONDS, **own)
        self._unlogged = Counter("unlogged_requests", "Lines left out because the log was not being read", **own)
        Gauge("answers", "Answers being written or waiting", **own).set_function(lambda: admission.answers)
        Gauge("held_bytes", "Memory that is counted against max_held_bytes", **own).set_function(
            lambda: admission.bytes
        )
        self._lines: queue.Queue[str | None] = queue.Queue(_LINES_HELD)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def record(self, visit: Visit) -> None:
        seconds, usage = time.monotonic() - visit.began, visit.usage
        self._requests.labels(visit.path, visit.status).inc()
        self._seconds.labels(visit.path).observe(seconds)
        for kind, count in {"prompt": usage.prompt, "cached": usage.cached, "completion": usage.written}.items():
            self._tokens.labels(kind).inc(count)
        if visit.first_token_at is not None:
            self._first.observe(visit.first_token_at - visit.began)
        now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        tokens = f"prompt_tokens={usage.prompt} completion_tokens={usage.written}"
        try:
            self._lines.put_nowait(
                f"{now} {visit.client} {visit.method:.10} {visit.path} {visit.status} {seconds:.3f}s {tokens}"
            )
        except queue.Full:
            self._unlogged.inc()

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with contextlib.suppress(OSError, ValueError):  # a log that has been closed
                notice(line)

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(timeout=1)
