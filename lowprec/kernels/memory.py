"""Memory for the CPU kernels' results, reused from one pass to the next.

malloc hands large blocks back to the system, which must clear their pages again on the next pass, and lets small
long-lived ones split the rest. Left to it, a training step is slower and holds more.
"""

import bisect
import collections
import contextlib
import ctypes
import math
import platform
import threading
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 1 << 16  # bytes; malloc does well below this
_SEGMENT = 1 << 30  # of address space: a page costs nothing until it is first used
_LINE = 64


class Pool:
    """First fit, so that the same low pages serve again and again."""

    def __init__(self) -> None:
        self._segments: list[np.ndarray] = []
        self._holes: list[tuple[int, int, int]] = []  # segment, start and end, in order
        self._returned: collections.deque[tuple[int, int, int]] = collections.deque()  # by any thread, at any time
        self._lock = threading.Lock()

    def _merge(self, segment: int, start: int, end: int) -> None:
        holes, place = self._holes, bisect.bisect(self._holes, (segment, start, end))
        if place < len(holes) and holes[place][:2] == (segment, end):
            end = holes.pop(place)[2]
        if place and holes[place - 1][::2] == (segment, start):
            start = holes.pop(place := place - 1)[1]
        holes.insert(place, (segment, start, end))

    def take(self, size: int) -> np.ndarray:
        """Bytes that return to the pool when the array is no longer used."""
        span = size + -size % _LINE
        with self._lock:
            while self._returned:
                self._merge(*self._returned.pop())
            place = next((i for i, (_, start, end) in enumerate(self._holes) if end - start >= span), len(self._holes))
            if place == len(self._holes):
                self._segments.append(fresh := np.empty(max(span, _SEGMENT) + _LINE, np.uint8))
                self._holes.append((len(self._segments) - 1, -fresh.ctypes.data % _LINE, len(fresh)))
            segment, start, end = self._holes[place]
            self._holes[place : place + 1] = [(segment, start + span, end)] if start + span < end else []
        part = self._segments[segment][start : start + size]
        weakref.finalize(part, self._returned.append, (segment, start, start + span)).atexit = False
        return part


_pool: Pool | None = None


@contextlib.contextmanager
def reusing() -> Iterator[None]:
    """Within this, `empty` draws on one pool. Its memory goes back once this has ended and its tensors are gone."""
    global _pool
    outer, _pool = _pool, _pool or Pool()
    try:
        yield
    finally:
        _pool = outer


def give_back() -> None:
    """Return freed memory that lies between blocks in use, which glibc's malloc would keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def empty(like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor on `like`'s device, by default of its shape and dtype."""
    shape, dtype = like.shape if shape is None else shape, dtype or like.dtype
    pool, size = _pool, math.prod(shape) * dtype.itemsize
    if pool is None or not like.is_cpu or size < _SMALLEST:
        return like.new_empty(shape, dtype=dtype)
    return torch.frombuffer(pool.take(size), dtype=dtype).resize_(shape)  # a view would forbid changing it in place
