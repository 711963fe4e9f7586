"""Operations that send a message along each edge."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowprec.graph.autograd import EdgeSoftmax, Messages, Route
from lowprec.graph.operands import alike, choose
from lowprec.graph.structure import Graph, Walk, integers
from lowprec.kernels.dispatch import require
from lowprec.kernels.graph import ARITHMETIC, REDUCERS
from lowprec.kernels.sparse import offsets_of

_OPS = (*ARITHMETIC, "copy_lhs", "copy_rhs")


def gspmm(g: Graph, op: str, reduce: str, lhs: Tensor | None, rhs: Tensor | None) -> Tensor:
    """For each node, `reduce` over its incoming edges of `op(lhs[source], rhs[edge])`; 0 if it has none."""
    choose("op", op, _OPS)
    choose("reduce", reduce, REDUCERS)
    return _messages("gspmm", g, op, reduce, (lhs, rhs), ("u", "e"), "v")


def gsddmm(
    g: Graph, op: str, lhs: Tensor | None, rhs: Tensor | None, lhs_target: str = "u", rhs_target: str = "v"
) -> Tensor:
    """For each edge, `op` of two operands, each its source's (`u`), its destination's (`v`) or its own (`e`).

    `dot` sums over the last axis, which stays with size 1.
    """
    choose("op", op, (*_OPS, "dot"))
    choose("lhs_target", lhs_target, ("u", "v", "e"))
    choose("rhs_target", rhs_target, ("u", "v", "e"))
    return _messages("gsddmm", g, op, "sum", (lhs, rhs), (lhs_target, rhs_target), "e")


def edge_softmax(g: Graph, logits: Tensor) -> Tensor:
    """Softmax over each node's incoming edges, for each feature apart."""
    (logits,) = alike("edge_softmax", logits)
    _check_rows(g, logits, "e")
    return EdgeSoftmax.apply(logits, g._walk, g.num_nodes)


def segment_reduce(lengths: Tensor | Sequence[int], x: Tensor, reduce: str) -> Tensor:
    """`reduce` over consecutive rows of `x`, `lengths[s]` at a time. An empty segment gives 0."""
    choose("reduce", reduce, REDUCERS)
    (x,) = alike("segment_reduce", x)
    lengths = integers("lengths", lengths, x.device)
    offsets = offsets_of(lengths, len(x))
    walk = Walk(offsets, {"v": torch.repeat_interleave(lengths) if x.requires_grad else None, "e": None})
    return Messages.apply(x, None, Route(lambda _: walk, "copy", reduce, ("e", "e"), "v"), (len(lengths), *x.shape[1:]))


def _check_rows(g: Graph, x: Tensor, target: str) -> None:
    count, kind = (g.num_edges, "edge") if target == "e" else (g.num_nodes, "node")
    require(len(x) == count, f"The graph has {count} {kind}s, but its {kind} features have {len(x)} rows")
    require(x.device == g.device, f"The graph is on {g.device} and its features on {x.device}. Use graph.to(device)")


def _messages(
    what: str, g: Graph, op: str, reducer: str, given: tuple[Any, Any], targets: tuple[str, str], into: str
) -> Tensor:
    sides = {"copy_lhs": [0], "copy_rhs": [1]}.get(op, [0, 1])
    operands = alike(f"{what} with {op}", *(given[side] for side in sides))
    for x, side in zip(operands, sides, strict=True):
        _check_rows(g, x, targets[side])
    shapes = [tuple(x.shape[1:]) for x in operands]
    try:
        features = tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ValueError(f"Features of shapes {shapes[0]} and {shapes[1]} do not broadcast") from None
    if op == "dot" and features:
        features = (*features[:-1], 1)
    op = "copy" if len(sides) == 1 else "mul" if op == "dot" else op
    route = Route(g._walk, op, reducer, (targets[sides[0]], targets[1]), into)
    shape = (g.num_edges if into == "e" else g.num_nodes, *features)
    return Messages.apply(operands[0], operands[1] if len(sides) == 2 else None, route, shape)
