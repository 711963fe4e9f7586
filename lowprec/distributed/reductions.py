"""Reductions as an exchange, a local fp32 sum in rank order and, for all_reduce, a second exchange."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from lowprec.distributed.wire import Exchange, Wire
from lowprec.kernels.convert import convert

_COMBINERS: list[tuple[Any, Callable[..., Tensor]]] = [
    (ReduceOp.SUM, torch.add),
    (ReduceOp.AVG, torch.add),
    (ReduceOp.PRODUCT, torch.mul),
    (ReduceOp.MIN, torch.minimum),
    (ReduceOp.MAX, torch.maximum),
]
# Values for each rank in one slice of an all_reduce. A CPU converts one slice while the others travel.
_CPU_SLICE, _GPU_SLICE = 1 << 20, 1 << 24


def combiner(op: Any) -> Callable[..., Tensor]:
    for known, function in _COMBINERS:
        if op == known:
            return function
    raise ValueError(f"op must be ReduceOp.SUM, AVG, PRODUCT, MIN or MAX, not {op}")


def summing_wire(dtype: torch.dtype, values: Tensor, ranks: int, stochastic: bool = False) -> Wire:
    """On an fp16 wire, wider values are divided first, so that a sum of values that fit also fits."""
    narrows = dtype == torch.float16 and values.dtype != dtype
    return Wire(dtype, 1 << (ranks - 1).bit_length() if narrows else 1, stochastic)


def _combined(exchange: Exchange, op: Any, ranks: int) -> Tensor:
    total, combine = convert(exchange.received(0), torch.float32), combiner(op)
    for rank in range(1, ranks):
        combine(total, exchange.received(rank), out=total)
    return total.div_(ranks) if op == ReduceOp.AVG else total


def reduce_pieces(group: Any, output: Tensor, pieces: Sequence[Tensor], op: Any, wire: Wire) -> None:
    exchange = Exchange(group, pieces, [output.numel()] * len(pieces), wire)
    convert(_combined(exchange, op, len(pieces)).view(output.shape), output.dtype, out=output)


def reduce_everywhere(group: Any, tensor: Tensor, op: Any, wire: Wire, residual: Tensor | None = None) -> None:
    """With `residual`, what the last call's roundings lost is added first, and this call's is left there."""
    dense = tensor.contiguous()
    size = group.size() * (_CPU_SLICE if tensor.is_cpu else _GPU_SLICE)
    parts = dense.view(-1).split(size)
    losses = [None] * len(parts) if residual is None else residual.split(size)
    waiting = [_reduce_slice(group, part, op, wire, lost) for part, lost in zip(parts, losses, strict=True)]
    for newest in range(len(waiting) + 2):  # three slices are under way, each at another stage
        for stages in reversed(waiting[max(0, newest - 2) : newest + 1]):
            next(stages, None)
    if dense is not tensor:
        tensor.copy_(dense)


def _reduce_slice(group: Any, part: Tensor, op: Any, wire: Wire, residual: Tensor | None) -> Iterator[None]:
    rank, ranks = group.rank(), group.size()
    pieces = (part if residual is None else part.float() + residual).tensor_split(ranks)
    losses = () if residual is None else residual.tensor_split(ranks)
    exchange = Exchange(group, pieces, [len(pieces[rank])] * ranks, wire)
    for other, lost in enumerate(losses):
        lost.copy_(pieces[other] - exchange.sent(other))
    yield
    total = _combined(exchange, op, ranks)
    exchange = Exchange(group, [total] * ranks, [len(piece) for piece in pieces], wire)
    if residual is not None:
        losses[rank].add_(total - exchange.sent(rank), alpha=ranks if op == ReduceOp.AVG else 1)
        residual.nan_to_num_(0, 0, 0)  # or one overflow would spoil every later step
    yield
    exchange.receive_into(part.tensor_split(ranks))  # this rank's own piece too, so that all hold the same bits
