"""Gradients of messages. Those of a sum are the same kernel again, walking the edges towards each operand."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowprec.graph.structure import Walk
from lowprec.kernels.dispatch import wide
from lowprec.kernels.graph import aggregate
from lowprec.kernels.graph_axes import spread

Walks = Callable[[str], Walk]
Operand = tuple[Tensor, str]  # features, and whether they belong to "u", "v" or "e"


def send(
    walks: Walks,
    op: str,
    reducer: str,
    a: Operand,
    b: Operand | None,
    into: str,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """`op(a, b)` on each edge, reduced onto its "u" or "v", or kept for its "e"."""
    offsets, rows = walks("u" if into == "u" else "v")  # even for edges, since a destination's row then stays cached
    other, other_index = (None, None) if b is None else (b[0], rows[b[1]])
    segments, out_index = (None, rows["e"]) if into == "e" else (offsets, None)
    return aggregate(a[0], rows[a[1]], other, other_index, op, reducer, segments, out_index, shape, dtype)


class Route(NamedTuple):
    walks: Walks
    op: str
    reducer: str
    targets: tuple[str, str]
    into: str


class Messages(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor | None, route: Route, shape: tuple[int, ...]) -> Tensor:
        walks, op, reducer, targets, into = ctx.route = route
        second = None if b is None else (b, targets[1])
        out, chosen = send(walks, op, reducer, (a, targets[0]), second, into, shape, a.dtype)
        ctx.shapes = (a.shape, None if b is None else b.shape)
        ctx.save_for_backward(chosen, *((a, b) if op in ("mul", "div") else (None, None)))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        route, (chosen, *values), dtype = ctx.route, ctx.saved_tensors, grad.dtype
        if route.reducer == "mean":
            grad = wide(grad) / route.walks("v").offsets.diff().clamp(min=1).view(-1, *[1] * (grad.ndim - 1))
        results: list[Tensor | None] = [None] * 4
        for side in (side for side in (0, 1) if ctx.needs_input_grad[side]):
            # First sum `op(grad, the other operand)`. What then remains depends only on this operand.
            op = "copy" if values[0] is None else "div" if route.op == "div" and side == 0 else "mul"
            other = None if op == "copy" else (values[1 - side], route.targets[1 - side])
            divisor, into, shape = route.op == "div" and side == 1, route.targets[side], ctx.shapes[side]
            if route.reducer in ("max", "min"):
                total = _to_winners(route.walks("v"), op, wide(grad), other, into, shape, chosen)
            else:
                held = torch.promote_types(dtype, torch.float32) if divisor else dtype
                total = send(route.walks, op, "sum", (grad, route.into), other, into, shape, held)[0]
            if divisor:
                total = torch.where(total == 0, 0, total / values[1] / values[1])
            results[side] = (-total if side == 1 and route.op in ("sub", "div") else total).to(dtype)
        return tuple(results)


def _to_winners(
    walk: Walk, op: str, grad: Tensor, other: Operand | None, into: str, shape: torch.Size, chosen: Tensor
) -> Tensor:
    """Each value of a max or min passes its gradient along the one edge that gave it."""
    full = tuple(grad.shape[1:])
    chosen = chosen.view(len(grad), grad.shape[1:].numel())
    node, feature = (chosen >= 0).nonzero(as_tuple=True)
    position = chosen[node, feature]

    def places(target: str, features: torch.Size) -> Tensor:
        rows = walk.rows[target]
        row = position if rows is None else rows[position]
        return row * features.numel() + spread(tuple(features), full, grad.device)[feature]

    parts = grad.reshape(chosen.shape)[node, feature]
    if other is not None:
        factors = other[0].reshape(-1)[places(other[1], other[0].shape[1:])]
        parts = parts * factors if op == "mul" else parts / factors
    return grad.new_zeros(shape.numel()).index_add_(0, places(into, shape[1:]), parts).view(shape)


class EdgeSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, walks: Walks, nodes: int) -> Tensor:
        ctx.walks, ctx.node_shape = walks, (nodes, *logits.shape[1:])
        held = torch.promote_types(logits.dtype, torch.float32)
        peak = send(walks, "copy", "max", (logits, "e"), None, "v", ctx.node_shape, held)[0]
        weights = send(walks, "sub", "sum", (logits, "e"), (peak, "v"), "e", logits.shape, held)[0].exp_()
        total = send(walks, "copy", "sum", (weights, "e"), None, "v", ctx.node_shape, held)[0]
        weights = send(walks, "div", "sum", (weights, "e"), (total, "v"), "e", logits.shape, held)[0]
        ctx.save_for_backward(weights)  # unrounded, since the gradient is a difference of near equals
        return weights.to(logits.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (weights,) = ctx.saved_tensors
        mean = send(ctx.walks, "mul", "sum", (weights, "e"), (grad, "e"), "v", ctx.node_shape, weights.dtype)[0]
        centred = send(ctx.walks, "sub", "sum", (grad, "e"), (mean, "v"), "e", grad.shape, weights.dtype)[0]
        return centred.mul_(weights).to(grad.dtype), None, None
