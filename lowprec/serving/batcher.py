"""The model's thread, for work that is one pass a text: texts of many requests go through it together."""

import collections
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from lowprec.kernels.dispatch import active_library
from lowprec.kernels.threads import following_load
from lowprec.serving.refusal import STOPPING, Refusal
from lowprec.serving.worker import IDLE_SECONDS

_LINGER_SECONDS = 0.003  # after a request, for the next of those that are expected

Operation = Callable[[list[Any]], Sequence[Any]]  # from texts to a result for each


@dataclass(eq=False)
class Order:
    """One request's texts. Those of orders with the same `operation` share a batch."""

    operation: Operation
    texts: list[Any]
    sizes: list[int]  # about the tokens of each
    settle: Callable[[Any, BaseException | None], None]  # is given the results or an error, on the model's thread
    results: list[Any] = field(default_factory=list)
    is_cancelled: bool = False


class Batcher:
    """`add` is for any thread. A batch holds about `tokens`, and takes a text from each order in turn."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._new: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._orders: list[Order] = []
        self._expected = 0  # orders: as many as there were around the last batch

    def add(self, order: Order) -> None:
        self._new.put(order)

    def run(self, stopping: threading.Event) -> None:
        try:
            while not stopping.is_set():
                self._take_orders(may_wait=not self._orders)
                self._step()
        finally:
            self._take_orders(may_wait=False)
            for order in self._orders:
                order.settle(None, Refusal(STOPPING, HTTPStatus.SERVICE_UNAVAILABLE))

    def _take_orders(self, may_wait: bool) -> None:
        """New ones go first, so that a single text does not wait for a long list's turn."""
        new = []
        try:
            new.append(self._new.get(block=may_wait, timeout=IDLE_SECONDS))
            # Clients that have just been answered are likely to ask again, and a fuller batch is quicker for all.
            while True:
                is_short = may_wait and len(new) < self._expected
                new.append(self._new.get(block=is_short, timeout=_LINGER_SECONDS))
        except queue.Empty:
            # The one at the head keeps its turn, or a stream of new ones could pass it for good.
            orders = (*self._orders[:1], *new, *self._orders[1:])
            self._orders = [order for order in orders if not order.is_cancelled]

    def _next_batch(self) -> list[tuple[Order, Any]]:
        operation, batch, tokens = self._orders[0].operation, [], 0
        turns = collections.deque((each, len(each.results)) for each in self._orders if each.operation == operation)
        while turns and tokens < self._tokens:
            order, place = turns.popleft()
            batch.append((order, order.texts[place]))
            tokens += order.sizes[place]
            if place + 1 < len(order.texts):
                turns.append((order, place + 1))
        return batch

    def _step(self) -> None:
        if not self._orders:
            return
        batch = self._next_batch()
        served = dict.fromkeys(order for order, _ in batch)
        self._orders = [order for order in self._orders if order not in served]
        try:
            with following_load(active_library() is not None):
                results = batch[0][0].operation([text for _, text in batch])
        except Exception as error:  # such as a lack of memory, which the next batch may not meet
            for order in served:
                order.settle(None, error)
            return
        self._expected = len(served) + self._new.qsize()
        for (order, _), result in zip(batch, results, strict=True):
            order.results.append(result)
        for order in served:
            if len(order.results) == len(order.texts):
                order.settle(order.results, None)
            else:
                self._orders.append(order)
