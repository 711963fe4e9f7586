"""Broadcasting, reduced to one inner axis and a table of where each stretch of it starts."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]


class Axes(NamedTuple):
    starts: Tensor  # groups x terms x 2, in a row of each operand. A group's terms are summed into one output stretch.
    inner: int
    a_moves: bool  # along the inner axis; if not, one value is broadcast over it
    b_moves: bool
    summed: bool  # the output has one value for the whole inner axis


def align(*shapes: Shape) -> list[Shape]:
    """The shapes with ones in front, to one length."""
    length = max(map(len, shapes))
    return [(1,) * (length - len(shape)) + shape for shape in shapes]


def spread(shape: Shape, full: Shape, device: torch.device | str) -> Tensor:
    """For each element of the broadcast shape `full`, its place in a row of `shape`."""
    return torch.arange(math.prod(shape), device=device).view(shape).expand(full).reshape(-1)


@functools.lru_cache(256)
def plan_axes(a: Shape, b: Shape, out: Shape, device: torch.device) -> Axes:
    """The features of `a` and `b` broadcast together, and are summed along the axes where `out` has size 1."""
    shapes = align(a, b, out)
    full = tuple(torch.broadcast_shapes(*shapes))
    split, moves = len(full), None
    for axis in reversed(range(len(full))):  # the trailing axes that all three treat alike merge into one
        pattern = [shape[axis] > 1 for shape in shapes]
        if full[axis] > 1 and pattern != (moves := moves or pattern):
            break
        split = axis
    inner, moves = math.prod(full[split:]), moves or [False, False, True]
    a_at, b_at, out_at = (spread(shape[:split], full[:split], "cpu") * math.prod(shape[split:]) for shape in shapes)
    starts = torch.stack([a_at, b_at], 1)[out_at.argsort(stable=True)].view(math.prod(shapes[2][:split]), -1, 2)
    return Axes(starts.to(device), inner, moves[0], moves[1], not moves[2])
