"""DistributedDataParallel with our all_reduce for its gradients."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lowprec.distributed.reductions import reduce_everywhere, summing_wire
from lowprec.distributed.wire import Wire
from lowprec.distributed.work import launch


class _Reducer:
    def __init__(self, group: Any, wire_dtype: torch.dtype, op: Any) -> None:
        self._group, self._dtype, self._op = group, Wire(wire_dtype).dtype, op
        self._by_bucket: dict[int, tuple[list[int], Tensor]] = {}
        self._by_parameter: dict[int, Tensor] = {}

    def _residual(self, bucket: dist.GradBucket) -> Tensor:
        """It follows each parameter, since DDP regroups its buckets after the first step."""
        parameters, values = bucket.parameters(), bucket.buffer()
        members = [id(parameter) for parameter in parameters]
        if self._by_bucket.get(bucket.index(), ([],))[0] != members:
            residual = torch.zeros_like(values, dtype=torch.bfloat16 if values.itemsize == 2 else torch.float32)
            for member, part in zip(members, residual.split([p.numel() for p in parameters]), strict=True):
                self._by_parameter[member] = part.copy_(self._by_parameter.get(member, part))
            self._by_bucket[bucket.index()] = members, residual
        return self._by_bucket[bucket.index()][1]

    def hook(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        values = bucket.buffer()
        if values.is_sparse:
            raise ValueError("Sparse gradients cannot be compressed. Make the embedding with sparse=False.")
        wire = summing_wire(self._dtype, values, self._group.size())
        residual = self._residual(bucket) if self._dtype == torch.int8 else None
        work = launch(lambda on: reduce_everywhere(on, values, self._op, wire, residual), [values], self._group, True)
        assert work
        return work.get_future().then(lambda done: done.value()[0])


def compress_gradients(model: DistributedDataParallel, wire_dtype: torch.dtype = torch.bfloat16) -> None:
    """Make a DDP model average its gradients in fp32 and send them in `wire_dtype`.

    With `torch.int8`, what rounding loses in one step is added to the next.
    """
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"compress_gradients needs a DistributedDataParallel model, not {type(model).__name__}")
    model.register_comm_hook(_Reducer(model.process_group, wire_dtype, dist.ReduceOp.AVG), _Reducer.hook)


def left_out(parameters: Iterable[Tensor], loss: Tensor) -> list[int]:
    """The places among `parameters` of the trained ones that `loss` does not depend on."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    reached = {id(getattr(node, "variable", None)) for node in seen}
    return [place for place, each in enumerate(parameters) if each.requires_grad and id(each) not in reached]


def replicate(model: nn.Module, wire_dtype: torch.dtype, sample_loss: Tensor) -> DistributedDataParallel:
    """`model`, which every rank has loaded alike, with its gradients summed. `sample_loss` shows which it has."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # by torch 2.13
    own_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    replica = DistributedDataParallel(
        model,
        init_sync=False,
        gradient_as_bucket_view=True,
        find_unused_parameters=bool(left_out(model.parameters(), sample_loss)),
        **own_buffers,
    )
    replica.register_comm_hook(_Reducer(replica.process_group, wire_dtype, dist.ReduceOp.SUM), _Reducer.hook)
    return replica
