"""Layer norm, exact GELU and dropout, as in kernels/encoder_layers.py. Every tensor is contiguous."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.gpu.dtypes import random_bits, run, uniform
from lowprec.kernels.gpu.layers import _MOST_PARTIAL_SUMS, _TILE, _read, _write, tiling


@triton.jit
def drop(x, index, rate, key, DROPS: tl.constexpr):  # type: ignore[no-untyped-def]
    if DROPS:
        x = tl.where(uniform(random_bits(key, index)) < rate, 0.0, x * (1 / (1 - rate)))
    return x


@triton.jit(do_not_specialize=["key"])
def dropout_kernel(out, x, size, rate, key, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    _write(out, index, drop(_read(x + index, index < size), index, rate, key, True), index < size)


def dropout(x: Tensor, rate: float, key: int) -> Tensor:
    out = x.new_empty(x.shape)
    if size := x.numel():
        run(dropout_kernel, (triton.cdiv(size, _TILE),), out, x, size, rate, key, TILE=_TILE, num_warps=8)
    return out


@triton.jit
def gelu_kernel(out, x, grad, size, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    values = _read(x + index, index < size)
    cdf = 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    if grad is None:
        result = values * cdf
    else:
        density = 0.3989422804014327 * tl.exp(-0.5 * values * values)
        result = _read(grad + index, index < size) * (cdf + values * density)
    _write(out, index, result, index < size)


def gelu(x: Tensor, grad: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    if size := x.numel():
        run(gelu_kernel, (triton.cdiv(size, _TILE),), out, x, grad, size, TILE=_TILE, num_warps=8)
    return out


@triton.jit
def _normalized(x, residual, index, live, width, eps, rate, key, DROPS: tl.constexpr):  # type: ignore[no-untyped-def]
    """The rows before the gain, and the inverses of their standard deviations. Both are 0 outside the tensor."""
    total = drop(_read(x + index, live), index, rate, key, DROPS)
    if residual is not None:
        total += _read(residual + index, live)
    centred = tl.where(live, total - (tl.sum(total, 1) / width)[:, None], 0.0)
    scale = tl.where(live, 1 / tl.sqrt_rn(tl.sum(centred * centred, 1) / width + eps)[:, None], 0.0)
    return centred * scale, scale


@triton.jit(do_not_specialize=["key"])
def layer_norm_kernel(  # type: ignore[no-untyped-def]
    out, x, residual, gain, bias, rows, width, eps, rate, key,
    DROPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLUMNS)[None, :]
    index, live = row * width + column, (row < rows) & (column < width)
    normal, _ = _normalized(x, residual, index, live, width, eps, rate, key, DROPS)
    result = normal * _read(gain + column, column < width)
    if bias is not None:
        result += _read(bias + column, column < width)
    _write(out, index, result, live)


@triton.jit(do_not_specialize=["key"])
def layer_norm_backward_kernel(  # type: ignore[no-untyped-def]
    for_x, for_residual, sums, grad, x, residual, gain, rows, width, tiles, eps, rate, key,
    DROPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each program takes `tiles` tiles of rows, so the sums over rows have a fixed order, with no atomics."""
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    gains = _read(gain + column, column < width)
    for_gain, for_bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(0, tiles):
        row = ((program * tiles + tile) * ROWS + tl.arange(0, ROWS))[:, None]
        index, live = row * width + column, (row < rows) & (column < width)
        normal, scale = _normalized(x, residual, index, live, width, eps, rate, key, DROPS)
        upstream = _read(grad + index, live)
        direct = upstream * gains
        mean, along = (tl.sum(direct, 1) / width)[:, None], (tl.sum(direct * normal, 1) / width)[:, None]
        total = (direct - mean - normal * along) * scale
        _write(for_residual, index, total, live)
        _write(for_x, index, drop(total, index, rate, key, DROPS), live)
        for_gain += upstream * normal
        for_bias += upstream
    tl.store(sums + 2 * program * width + column, tl.sum(for_gain, 0)[None, :], column < width)
    tl.store(sums + (2 * program + 1) * width + column, tl.sum(for_bias, 0)[None, :], column < width)


def layer_norm(
    x: Tensor, residual: Tensor | None, gain: Tensor, bias: Tensor | None, eps: float, rate: float, key: int
) -> Tensor:
    out, (rows, width) = x.new_empty(x.shape), x.shape
    if rows:
        tile, tensors = tiling(width), (out, x, residual, gain, bias)
        grid = (triton.cdiv(rows, tile["ROWS"]),)
        run(layer_norm_kernel, grid, *tensors, rows, width, eps, rate, key, DROPS=rate > 0, **tile)
    return out


def layer_norm_backward(
    grad: Tensor, x: Tensor, residual: Tensor | None, gain: Tensor, eps: float, rate: float, key: int
) -> tuple[Tensor, Tensor, Tensor]:
    for_x, for_residual, (rows, width) = x.new_empty(x.shape), x.new_empty(x.shape), x.shape
    tile = tiling(width)
    tiles_each = max(1, triton.cdiv(rows, tile["ROWS"] * _MOST_PARTIAL_SUMS))
    sums = x.new_empty(triton.cdiv(rows, tile["ROWS"] * tiles_each), 2, width, dtype=torch.float32)
    if rows:
        arguments = for_x, for_residual, sums, grad, x, residual, gain, rows, width, tiles_each, eps, rate, key
        run(layer_norm_backward_kernel, (len(sums),), *arguments, DROPS=rate > 0, **tile)
    return for_x, for_residual, sums.sum(0)
