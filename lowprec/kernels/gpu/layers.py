"""RMS norm, gated activation and rotary embedding, as in kernels/layers.py. Every tensor is contiguous."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.gpu.dtypes import narrow, run, widen

_TILE = 4096  # values that a program takes at once, unless one row has more
_VALUES_A_WARP = 512
_MOST_WARPS = 16  # AMD's have 64 lanes, and a program at most 1,024
_MOST_PARTIAL_SUMS = 512  # programs that each sum their rows' share of the gain's gradient: enough to fill a GPU
# GELU's tanh form is x * sigmoid(LINEAR * x + CUBIC * x³).
_GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)


def tiling(width: int) -> dict[str, int]:
    """The constants for a kernel that takes whole rows."""
    columns = triton.next_power_of_2(width)
    rows = max(1, _TILE // columns)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": min(_MOST_WARPS, rows * columns // _VALUES_A_WARP)}


@triton.jit
def _read(pointer: tl.tensor, live: tl.tensor) -> tl.tensor:
    return widen(tl.load(pointer, live, 0))


@triton.jit
def _write(pointer, index, value, live):  # type: ignore[no-untyped-def]
    tl.store(pointer + index, narrow(value, pointer, 0, 0), live)


@triton.jit
def _inverse_rms(values, width, eps):  # type: ignore[no-untyped-def]
    return 1 / tl.sqrt_rn(tl.sum(values * values, 1) / width + eps)[:, None]


@triton.jit
def rms_norm_kernel(out, x, gain, rows, width, eps, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    row, column = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLUMNS)[None, :]
    index, live = row * width + column, (row < rows) & (column < width)
    values = _read(x + index, live)
    _write(out, index, values * _inverse_rms(values, width, eps) * _read(gain + column, column < width), live)


@triton.jit
def rms_norm_backward_kernel(  # type: ignore[no-untyped-def]
    out, sums, grad, x, gain, rows, width, tiles, eps, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Each program takes `tiles` tiles of rows, so the gain's gradient is summed in a fixed order, with no atomics."""
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    gains, total = _read(gain + column, column < width), tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(0, tiles):
        row = ((program * tiles + tile) * ROWS + tl.arange(0, ROWS))[:, None]
        index, live = row * width + column, (row < rows) & (column < width)
        values, upstream = _read(x + index, live), _read(grad + index, live)
        scale = tl.where(row < rows, _inverse_rms(values, width, eps), 0)  # with no eps, a spare row's is infinite
        normal, direct = values * scale, upstream * gains
        _write(out, index, (direct - normal * (tl.sum(direct * normal, 1) / width)[:, None]) * scale, live)
        total += upstream * normal
    tl.store(sums + program * width + column, tl.sum(total, 0)[None, :], column < width)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[-1]
    if rows := x.numel() // width:
        tile = tiling(width)
        run(rms_norm_kernel, (triton.cdiv(rows, tile["ROWS"]),), out, x, gain, rows, width, eps, **tile)
    return out


def rms_norm_backward(grad: Tensor, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, width = x.new_empty(x.shape), x.shape[-1]
    rows, tile = x.numel() // width, tiling(width)
    tiles_each = max(1, triton.cdiv(rows, tile["ROWS"] * _MOST_PARTIAL_SUMS))
    sums = x.new_empty(triton.cdiv(rows, tile["ROWS"] * tiles_each), width, dtype=torch.float32)
    if rows:
        run(rms_norm_backward_kernel, (len(sums),), out, sums, grad, x, gain, rows, width, tiles_each, eps, **tile)
    return out, sums.sum(0).to(gain.dtype)


@triton.jit
def _opening(x, GELU: tl.constexpr):  # type: ignore[no-untyped-def]
    """The share of `x` that its activation lets through."""
    if GELU:
        x = x * (_GELU_LINEAR + _GELU_CUBIC * x * x)
    return 1 / (1 + tl.exp(-x))


@triton.jit
def gated_kernel(out, gate, up, size, GELU: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    x = _read(gate + index, index < size)
    _write(out, index, x * _opening(x, GELU) * _read(up + index, index < size), index < size)


@triton.jit
def gated_backward_kernel(for_gate, for_up, grad, gate, up, size, GELU: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    live = index < size
    x, upstream = _read(gate + index, live), _read(grad + index, live)
    opening = _opening(x, GELU)
    widening = opening * (1 - opening)
    if GELU:
        widening *= _GELU_LINEAR + 3 * _GELU_CUBIC * x * x
    _write(for_gate, index, upstream * _read(up + index, live) * (opening + x * widening), live)
    _write(for_up, index, upstream * x * opening, live)


def _each_value(kernel: triton.JITFunction, gelu: bool, *tensors: Tensor) -> None:
    if size := tensors[0].numel():
        run(kernel, (triton.cdiv(size, _TILE),), *tensors, size, GELU=gelu, TILE=_TILE, num_warps=8)


def gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    _each_value(gated_kernel, gelu, out := gate.new_empty(gate.shape), gate, up)
    return out


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    grads = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    _each_value(gated_backward_kernel, gelu, *grads, grad, gate, up)
    return grads


@triton.jit
def rotary_kernel(  # type: ignore[no-untyped-def]
    out, x, cos, sin, rows, heads, half, BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """A row is one head of one token, and each value of its first half pairs with one of its second."""
    row, column = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLUMNS)[None, :]
    index, angle, live = row * 2 * half + column, row // heads * 2 * half + column, (row < rows) & (column < half)
    first, second = _read(x + index, live), _read(x + index + half, live)
    into_first, into_second = -_read(sin + angle, live), _read(sin + angle + half, live)
    if BACKWARD:  # the transposed turn
        into_first, into_second = into_second, into_first
    _write(out, index, first * _read(cos + angle, live) + second * into_first, live)
    _write(out, index + half, second * _read(cos + angle + half, live) + first * into_second, live)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    out, (*_, heads, width) = x.new_empty(x.shape), x.shape
    if x.numel():
        rows, tile = x.numel() // width, tiling(width // 2)
        grid = (triton.cdiv(rows, tile["ROWS"]),)
        run(rotary_kernel, grid, out, x, cos, sin, rows, heads, width // 2, BACKWARD=backward, **tile)
    return out
