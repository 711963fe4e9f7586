"""The processes of a run, and the few things that they agree on. With one process each is trivial."""

import contextlib
import datetime
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from lowprec.errors import RunError
from lowprec.precision.kinds import kind_of, runtime_of

_CONNECTIONS = itertools.count()
_PATIENCE = datetime.timedelta(minutes=30)  # the others wait this long while rank 0 writes a model
_TRANSPORT = re.compile(r"gloo[/\\]transport|(closed|reset) by peer")  # gloo's failures are plain RuntimeErrors


class SharedError(RunError):
    """A failure that every rank meets, so that `tune` prints only rank 0's."""

    on_every_rank = True


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_size: int = 1  # the ranks on this machine

    @classmethod
    def from_environment(cls) -> "World":
        """As torchrun describes it. Nothing is connected until `connected`."""
        defaults = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1}
        return cls(*(int(os.environ.get(name, default)) for name, default in defaults.items()))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @contextlib.contextmanager
    def connected(self, device: torch.device) -> Iterator[None]:
        """Join the other ranks unless that is done, and turn the loss of one into a RunError."""
        joins = self.size > 1 and not dist.is_initialized()
        try:
            if joins:
                if kind_of(device).own_memory:
                    runtime_of(device).set_device(device)
                store, rank, size = next(dist.rendezvous("env://", timeout=_PATIENCE))
                # torchrun's store outlives a group, and the next one must not read its addresses.
                store = dist.PrefixStore(f"lowprec/{next(_CONNECTIONS)}", store)
                backend = kind_of(device).collectives or "gloo"
                dist.init_process_group(backend, timeout=_PATIENCE, store=store, rank=rank, world_size=size)
            yield
        except RuntimeError as error:
            if self.size == 1 or not (isinstance(error, dist.DistError) or _TRANSPORT.search(str(error))):
                raise
            raise RunError(
                "Lost contact with another rank: it was killed, failed or cannot be reached, and its own output says "
                "which. Continue from the last checkpoint with resume_from_checkpoint=true, on any number of ranks."
            ) from error
        if joins:
            dist.destroy_process_group()

    def sum(self, *values: float) -> list[float]:
        """Each value's sum over the ranks, in float64."""
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(totals)
        return totals.tolist()

    def any(self, *flags: bool) -> list[bool]:
        return [total > 0 for total in self.sum(*flags)]

    def barrier(self) -> None:
        self.sum(0)

    def broadcast(self, value: Any) -> Any:
        """Rank 0's `value`."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, device=torch.device("cpu"))
        return values[0]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
