"""How many threads to compute with: no more than a container's quota, or than other processes leave cores for.

Every parallel loop waits for its last thread. One that shares its core with another process is away for milliseconds at
a time, so that two threads are then slower than one.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

_WINDOW = 0.2  # seconds; the system counts a core's time in hundredths
_WORTH_A_THREAD = 0.65  # of a core. A busy process that has to share one still takes over half.
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _threads_for(cores: float) -> int:
    return max(1, math.floor(cores + 1 - _WORTH_A_THREAD))


def _quota_in(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, version 1
        if (folder / names[0]).is_file():
            allowed, period = " ".join((folder / name).read_text() for name in names).split()
            return math.inf if allowed in ("max", "-1") else int(allowed) / int(period)
    return math.inf


def quota() -> float:
    """The cores' worth of time that this process's control groups allow, which is infinite outside a container."""
    folders = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            folders += [_CGROUPS / controllers / each for each in (group, *group.parents)]
    return min(map(_quota_in, folders), default=math.inf)


def usable_threads() -> int:
    """torch's number of threads, within this process's part of the quota."""
    cores = quota() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return _threads_for(min(torch.get_num_threads(), cores))


class _Reading(NamedTuple):
    at: float
    others: float  # seconds that other processes have run on our cores
    cores: int

    @classmethod
    def now(cls) -> "_Reading":
        times = psutil.cpu_times(percpu=True)
        if hasattr(os, "sched_getaffinity"):
            ours = os.sched_getaffinity(0)
            times = [each for core, each in enumerate(times) if core in ours] or times
        # Time that `nice` processes took is left out, since they give way.
        return cls(time.monotonic(), sum(each.user + each.system for each in times) - time.process_time(), len(times))


class _Load:
    """Chooses the number of threads from what other processes took in the last window."""

    def __init__(self) -> None:
        self.is_fixed = False  # by the user
        self.most: int | None = None  # while the load is being followed
        self._last, self._room = _Reading.now(), math.inf
        self._paused_at = -math.inf

    def resume(self, most: int) -> None:
        """What others took during a long pause says little of what they will take now, so it is not counted."""
        if time.monotonic() - self._paused_at > _WINDOW:
            self._last = _Reading.now()
        self.most = most
        self.adjust()

    def pause(self) -> None:
        self.most, self._paused_at = None, time.monotonic()

    def adjust(self) -> None:
        if self.most is None:
            return
        if time.monotonic() - self._last.at >= _WINDOW:
            before, now = self._last, _Reading.now()
            self._last, self._room = now, now.cores - (now.others - before.others) / (now.at - before.at)
        _set_threads(_threads_for(min(self.most, self._room)))


load = _Load()


def _set_threads(count: int) -> None:
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


@contextlib.contextmanager
def thread_count(asked: int | None) -> Iterator[None]:
    """Compute with exactly that many threads, or else with the usable ones."""
    before, was_fixed = torch.get_num_threads(), load.is_fixed
    _set_threads(asked or usable_threads())
    load.is_fixed = was_fixed or asked is not None
    try:
        yield
    finally:
        load.is_fixed = was_fixed
        _set_threads(before)


@contextlib.contextmanager
def following_load(on_our_kernels: bool = True) -> Iterator[None]:
    """Use fewer threads while other processes need the cores.

    Only work `on_our_kernels` does: the last bits of torch's own products may depend on the number of threads.
    """
    most = torch.get_num_threads()
    if not on_our_kernels or most == 1 or load.is_fixed or load.most:
        yield
        return
    try:
        load.resume(most)
        yield
    finally:
        load.pause()
        _set_threads(most)
