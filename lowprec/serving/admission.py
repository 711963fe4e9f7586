"""How much a server takes on at once: requests, answers, and the memory that they hold."""

from http import HTTPStatus

from lowprec.serving.refusal import Refusal
from lowprec.serving.settings import ServerConfig


def _busy(cause: str) -> Refusal:
    return Refusal(f"{cause} Try again shortly.", HTTPStatus.TOO_MANY_REQUESTS, code="rate_limit_exceeded")


class Admission:
    """For the event loop's thread alone."""

    def __init__(self, cfg: ServerConfig) -> None:
        self.cfg = cfg
        self.requests = self.answers = self.bytes = 0


class Ticket:
    """What one request holds. No request may take so much that a small one is refused for it."""

    def __init__(self, admission: Admission) -> None:
        self._all, self._cfg = admission, admission.cfg
        self._answers = self._bytes = 0

    def hold_bytes(self, count: int) -> None:
        """So many in all."""
        budget = self._cfg.max_held_bytes
        if count > budget // 2:
            raise Refusal(
                f"This request could need {count / 1e6:,.0f} MB, and the limit is half of max_held_bytes={budget:,}. "
                "Lower n, max_tokens or logprobs, or split it."
            )
        is_large = count > budget // 200  # a tenth is kept for the others
        room = budget - budget // 10 if is_large else budget
        if count > self._bytes and self._all.bytes - self._bytes + count > room:
            raise _busy(f"Other requests hold the server's memory (max_held_bytes={budget:,}).")
        self._all.bytes += count - self._bytes
        self._bytes = count

    def hold_answers(self, count: int) -> None:
        """So many in all, in the batch or in the queue before it."""
        places = self._cfg.batch_size + self._cfg.max_queue
        is_new = count > 0 and self._answers == 0
        lacks_room = count > max(self._answers, 1) and self._all.answers - self._answers + count > places
        if lacks_room or (is_new and self._all.requests >= places):
            raise _busy(f"The queue is full (max_queue={self._cfg.max_queue}).")
        if is_new:
            self._all.requests += 1
        elif self._answers and not count:
            self._all.requests -= 1
        self._all.answers += count - self._answers
        self._answers = count

    def end_answer(self) -> None:
        """Its place is free at once, however long the client takes to read it."""
        self.hold_answers(max(self._answers - 1, 0))

    def close(self) -> None:
        self.hold_answers(0)
        self.hold_bytes(0)
