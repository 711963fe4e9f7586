"""The one kernel behind every graph operation, their gradients and embedding lookups."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lowprec.kernels import gpu
from lowprec.kernels.dispatch import library_for, op, require, wide
from lowprec.kernels.graph_axes import align, plan_axes
from lowprec.kernels.rounding import REFERENCE_CHUNK

# In the order of the enums in cpu/src/graph.cpp.
OPS = ("add", "sub", "mul", "div", "copy")
REDUCERS = ("sum", "mean", "max", "min")
ARITHMETIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
}


def _outputs(a: Tensor, shape: Sequence[int], dtype: torch.dtype, reducer: str) -> tuple[Tensor, Tensor]:
    return a.new_empty(shape, dtype=dtype), a.new_empty(shape if reducer in ("max", "min") else 0, dtype=torch.int64)


@op(fake=lambda a, _i, _b, _j, _op, reducer, _offsets, _k, shape, dtype: _outputs(a, shape, dtype, reducer))
def aggregate(
    a: Tensor,
    a_index: Tensor | None,
    b: Tensor | None,
    b_index: Tensor | None,
    operation: str,
    reducer: str,
    offsets: Tensor | None,
    out_index: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Row s reduces `operation(a[a_index[p]], b[b_index[p]])` over p from `offsets[s]` to `offsets[s + 1]`.

    With no `offsets`, position p alone gives row `out_index[p]`. A missing index is p itself. Features broadcast,
    and are summed where `shape` has size 1. Under max and min the second result is each value's position, or -1.

    Indices and offsets are contiguous int64, and the caller has checked their values: a graph does so only once.
    """
    require((b is None) == (operation == "copy"), "copy takes one operand, and the others two")
    require(offsets is None or (out_index is None and len(offsets) == shape[0] + 1), "Each row needs one segment")
    out, chosen = _outputs(a, shape, dtype, reducer)
    if out.numel() == 0 or a.numel() == 0 or (b is not None and b.numel() == 0):
        return out.zero_(), chosen.fill_(-1)
    if operation == "mul" and b is not None and a.shape[1:].numel() < b.shape[1:].numel():
        a, a_index, b, b_index = b, b_index, a, a_index  # the fast loop scales its first operand by its second
    triton, library = gpu.serves(a), library_for(a)
    if not (triton or library):
        _reference(a, a_index, b, b_index, operation, reducer, offsets, out_index, out, chosen)
        return out, chosen
    a = a.contiguous()
    b, b_features = (a, ()) if b is None else (b.contiguous(), tuple(b.shape[1:]))
    axes = plan_axes(tuple(a.shape[1:]), b_features, tuple(shape[1:]), a.device)
    codes, places = (OPS.index(operation), REDUCERS.index(reducer)), chosen if chosen.numel() else None
    if triton:
        from lowprec.kernels.gpu.graph import launch

        launch(a, a_index, b, b_index, out, out_index, places, offsets, axes, *codes)
    elif library:
        library.call(
            "aggregate",
            *(a, a.dtype, a.shape[1:].numel(), a_index, axes.a_moves),
            *(b, b.dtype, math.prod(b_features), b_index, axes.b_moves),
            *(out, dtype, out_index, places, offsets, len(out)),
            *(axes.starts, *axes.starts.shape[:2], axes.inner, axes.summed, *codes),
        )
    return out, chosen


def _reference(
    a: Tensor,
    a_index: Tensor | None,
    b: Tensor | None,
    b_index: Tensor | None,
    operation: str,
    reducer: str,
    offsets: Tensor | None,
    out_index: Tensor | None,
    out: Tensor,
    chosen: Tensor,
) -> None:
    """Works through the positions a chunk at a time, so that it too never holds a message for each edge."""
    a_shape, b_shape, shape = align(*(() if x is None else tuple(x.shape[1:]) for x in (a, b, out)))
    full = torch.broadcast_shapes(a_shape, b_shape, shape)
    count, width = len(out) if offsets is None else int(offsets[-1]), math.prod(shape)
    total = wide(out.new_zeros(len(out), width))
    places = chosen.fill_(-1).view(-1, width)
    step = max(1, min(REFERENCE_CHUNK // full.numel(), 4096))
    for start in range(0, count, step):
        p = torch.arange(start, min(count, start + step), device=a.device)
        message = wide(a[p if a_index is None else a_index[p]]).reshape(len(p), *a_shape)
        if b is not None:
            other = wide(b[p if b_index is None else b_index[p]]).reshape(len(p), *b_shape)
            message = ARITHMETIC[operation](message, other)
        message = message.expand(len(p), *full).sum_to_size(len(p), *shape).reshape(len(p), width)
        if offsets is None:
            total[p if out_index is None else out_index[p]] = message
            continue
        rows, slot = (torch.searchsorted(offsets, p, right=True) - 1).unique_consecutive(return_inverse=True)
        part = total.new_zeros(len(rows), width)
        if reducer in ("sum", "mean"):
            total[rows] += part.index_add_(0, slot, message)
            continue
        slots, held = slot[:, None].expand_as(message), total[rows]
        part.scatter_reduce_(0, slots, message, f"a{reducer}", include_self=False)
        candidates = torch.where((message == part[slot]) | message.isnan(), p[:, None], count)
        first = torch.full_like(places[rows], count).scatter_reduce_(0, slots, candidates, "amin")
        wins = (places[rows] < 0) | (~(part <= held if reducer == "max" else part >= held) & ~held.isnan())
        total[rows], places[rows] = part.where(wins, held), first.where(wins, places[rows])
    if reducer == "mean" and offsets is not None:
        total /= offsets.diff().clamp(min=1)[:, None]
    out.copy_(total.view(out.shape))
