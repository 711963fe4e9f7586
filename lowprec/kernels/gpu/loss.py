"""The cross-entropy of fp32 logits and its gradient, in two passes over them and with no temporary."""

import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.gpu.dtypes import LOWEST, narrow, run, soft_cap
from lowprec.kernels.gpu.layers import tiling

_MOST_COLUMNS = 8192  # of a row at once


@triton.jit
def _logits(pointer, live, cap, CAPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    return soft_cap(tl.load(pointer, live, 0), cap, CAPPED)


@triton.jit
def cross_entropy_kernel(  # type: ignore[no-untyped-def]
    losses, grad, logits, labels, rows, width, cap, grad_scale,
    CAPPED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    peak, mass = tl.full((ROWS, 1), LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)  # mass is over exp(peak)
    for start in range(0, width, COLUMNS):
        column = (start + tl.arange(0, COLUMNS))[None, :]
        x = _logits(logits + row * width + column, (row < rows) & (column < width), cap, CAPPED)
        x = tl.where(column < width, x, LOWEST)
        higher = tl.maximum(peak, tl.max(x, 1)[:, None])
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher), 1)[:, None]
        peak = higher

    label = tl.load(labels + row, row < rows, -1)
    is_class = (label >= 0) & (label < width)
    loss = tl.log(mass) + (peak - _logits(logits + row * width + label, is_class, cap, CAPPED))
    tl.store(losses + row, tl.where(is_class, loss, float("nan")), row < rows)  # raising would need a read

    if grad is not None:
        for start in range(0, width, COLUMNS):
            column = (start + tl.arange(0, COLUMNS))[None, :]
            index, live = row * width + column, (row < rows) & (column < width)
            x = _logits(logits + index, live, cap, CAPPED)
            slope = tl.exp(x - peak) / mass - (column == label).to(tl.float32)
            if CAPPED:
                slope *= 1 - (x / cap) * (x / cap)
            tl.store(grad + index, narrow(slope * grad_scale, grad, 0, 0), live)


def cross_entropy(logits: Tensor, labels: Tensor, cap: float, grad: Tensor | None, grad_scale: float) -> Tensor:
    (rows, width), losses = logits.shape, logits.new_empty(len(logits))
    if rows:
        tile, numbers = tiling(min(width, _MOST_COLUMNS)), (rows, width, float(cap), float(grad_scale))
        grid = (triton.cdiv(rows, tile["ROWS"]),)
        run(cross_entropy_kernel, grid, losses, grad, logits, labels, *numbers, CAPPED=bool(cap), **tile)
    return losses
