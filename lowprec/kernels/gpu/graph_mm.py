"""`segment_products` of kernels/graph_mm.py, in one launch however many segments there are."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.gpu.dtypes import narrow, run, widen

_TILE = 32


@triton.jit
def products_kernel(  # type: ignore[no-untyped-def]
    a, b, out, offsets, segments, tiles_before, width, columns, b_down, b_across,
    OUTER: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    r, lane = tl.load(segments + tl.program_id(0)), tl.arange(0, TILE).to(tl.int64)
    begin, end = tl.load(offsets + r), tl.load(offsets + r + 1)
    row = ((tl.program_id(0) - tl.load(tiles_before + r)) * TILE + lane)[:, None]
    column = (tl.program_id(1) * TILE + lane)[None, :]
    a += begin * width
    if OUTER:
        rows, depth, a_down, a_across = width, end - begin, 1, width
        b, out = b + begin * columns, out + r * width * columns
    else:
        rows, depth, a_down, a_across = end - begin, width, width, 1
        b, out = b + r * width * columns, out + begin * columns
    total, done = tl.zeros((TILE, TILE), tl.float32), tl.zeros((), tl.int64)
    while done < depth:
        k = done + lane
        x = widen(tl.load(a + row * a_down + k[None, :] * a_across, (row < rows) & (k < depth)[None, :], 0))
        y = widen(tl.load(b + k[:, None] * b_down + column * b_across, (k < depth)[:, None] & (column < columns), 0))
        if out.dtype.element_ty == tl.float32:
            total += tl.dot(x, y, input_precision="ieee")
        else:  # TF32, where it is the default, holds 16-bit values exactly
            total += tl.dot(x, y)
        done += TILE
    tl.store(out + row * columns + column, narrow(total, out, 0, False), (row < rows) & (column < columns))


def launch(a: Tensor, b: Tensor, out: Tensor, offsets: Tensor) -> None:
    lengths, outer, columns = offsets.diff(), b.ndim == 2, out.shape[-1]
    tiles = (((lengths > 0) * a.shape[1] if outer else lengths) + _TILE - 1) // _TILE
    segments = torch.repeat_interleave(tiles)
    arguments = (a, b, out, offsets, segments, tiles.cumsum(0) - tiles, a.shape[1], columns, *b.stride()[-2:])
    run(products_kernel, (len(segments), triton.cdiv(columns, _TILE)), *arguments, OUTER=outer, TILE=_TILE)
