"""Run a collective of several stages now, or in the background."""

import concurrent.futures
import datetime
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lowprec.precision.kinds import kind_of


class Work:
    """What `async_op=True` returns. The outputs are whole once `wait` returns."""

    def __init__(self, job: "concurrent.futures.Future[list[Tensor]]", device: torch.device) -> None:
        self._job, self._device = job, device

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._job.result(timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        return self._job.done()

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        done: Any = torch.futures.Future(devices=None if kind_of(self._device).is_cpu else [self._device])
        result = done.then(lambda _: self._job.result())  # only through `then` does a failure reach C++ as one
        self._job.add_done_callback(lambda _: done.set_result(None))
        return result


class _Lane:
    """One thread with its own connections, so that a later stage never races the caller's next collective."""

    def __init__(self, group: Any) -> None:
        store = dist.PrefixStore("lowprec", group.get_group_store())
        timeout = group._get_backend(torch.device("cpu")).options._timeout
        self.group = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
        self.thread = concurrent.futures.ThreadPoolExecutor(1, "lowprec-collectives")


_LANES: weakref.WeakKeyDictionary[Any, _Lane] = weakref.WeakKeyDictionary()


def launch(collective: Callable[[Any], None], outputs: list[Tensor], group: Any, async_op: bool) -> Work | None:
    """Call `collective` with the group to send on."""
    inference, device = torch.is_inference_mode_enabled(), outputs[0].device

    def run(on: Any) -> list[Tensor]:
        with torch.inference_mode(inference), torch.no_grad():
            collective(on)
        return outputs

    if async_op and kind_of(device).is_cpu:
        lane = _LANES.get(group) or _LANES.setdefault(group, _Lane(group))
        return Work(lane.thread.submit(run, lane.group), device)
    job: concurrent.futures.Future[list[Tensor]] = concurrent.futures.Future()
    job.set_result(run(group))  # on a GPU this only queues the stages on the current stream
    return Work(job, device) if async_op else None
