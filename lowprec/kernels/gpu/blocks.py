"""Decode blocks, and multiply a few tokens straight from them. A format's row gives the kernels its layout."""

import functools
import struct
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.formats import Format, block_format
from lowprec.kernels.gpu.dtypes import narrow, run, widen

_BLOCK = 32


class _Description(NamedTuple):
    """What `_values` is told of a format."""

    block_bytes: int
    has_offset: bool
    zero: int
    has_table: bool
    # Four levels to an int32, so that looking one up is a choice and a shift, with no memory to wait for.
    levels_0: int
    levels_4: int
    levels_8: int
    levels_12: int
    # The field with a code's low bits, and the one with any others.
    start: int
    bits: int
    run: int
    high_start: int = 0
    high_bits: int = 0
    high_run: int = 0


@functools.cache
def _description(format: str) -> _Description:
    row = block_format(format)
    plain_fit = type(row).read_fit is Format.read_fit and row.factors.start == 0
    if not (row.block == row.group == _BLOCK and plain_fit and len(row.fields) <= 2):
        raise ValueError(f"No Triton kernel knows the block format {format!r}")
    words = struct.unpack("<4i", struct.pack("16b", *row.table)) if row.table else (0,) * 4
    fields = [number for field in row.fields for number in (field.start, field.bits, field.run)]
    has_offset = row.factors.stop == 4
    return _Description(row.block_bytes, has_offset, row.zero, bool(row.table), *words, *fields)


@triton.jit
def _field(block, index, live, START: tl.constexpr, BITS: tl.constexpr, RUN: tl.constexpr):  # type: ignore[no-untyped-def]
    """As `Field.read`. A whole byte keeps its sign."""
    stored = tl.load(block + START + index // (8 // BITS * RUN) * RUN + index % RUN, live, 0).to(tl.int32)
    if BITS < 8:
        stored = (stored >> (index // RUN % (8 // BITS) * BITS)) & ((1 << BITS) - 1)
    return stored


@triton.jit
def _values(data, number, index, live, FORMAT: tl.constexpr):  # type: ignore[no-untyped-def]
    """The values at `index` of each block `number`, whose last axis has length 1."""
    block = data + number * FORMAT.block_bytes
    code = _field(block, index, live, FORMAT.start, FORMAT.bits, FORMAT.run)
    if FORMAT.high_bits > 0:
        code |= _field(block, index, live, FORMAT.high_start, FORMAT.high_bits, FORMAT.high_run) << FORMAT.bits
    if FORMAT.has_table:
        lower = tl.where(code < 4, FORMAT.levels_0, FORMAT.levels_4)
        word = tl.where(code < 8, lower, tl.where(code < 12, FORMAT.levels_8, FORMAT.levels_12))
        code = (word << (24 - 8 * (code & 3))) >> 24
    factors = block.to(tl.pointer_type(tl.float16))
    values = (code - FORMAT.zero).to(tl.float32) * tl.load(factors, live, 0).to(tl.float32)
    if FORMAT.has_offset:
        values += tl.load(factors + 1, live, 0).to(tl.float32)
    return values


@triton.jit
def _halves(data, number, live, FORMAT: tl.constexpr):  # type: ignore[no-untyped-def]
    """The first and the last 16 values of each block."""
    index = tl.arange(0, 16)
    return _values(data, number, index, live, FORMAT), _values(data, number, index + 16, live, FORMAT)


@triton.jit
def decode_kernel(out, data, blocks, FORMAT: tl.constexpr, BLOCKS: tl.constexpr):  # type: ignore[no-untyped-def]
    block = (tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    low, high = _halves(data, block, block < blocks, FORMAT)
    place = out + block * 32 + tl.arange(0, 16)
    tl.store(place, narrow(low, out, 0, 0), block < blocks)
    tl.store(place + 16, narrow(high, out, 0, 0), block < blocks)


@triton.jit
def matvec_kernel(  # type: ignore[no-untyped-def]
    out, x, data, bias, rows, blocks, bias_stride, alpha,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row, token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1).to(tl.int64)
    sums = tl.zeros((ROWS, BLOCKS, 16), tl.float32)
    for start in range(0, blocks, BLOCKS):
        block = (start + tl.arange(0, BLOCKS))[None, :, None]
        live = (row < rows)[:, None, None] & (block < blocks)
        low, high = _halves(data, row[:, None, None] * blocks + block, live, FORMAT)
        place = x + (token * blocks + block) * 32 + tl.arange(0, 16)
        sums = tl.fma(low, widen(tl.load(place, block < blocks, 0)), sums)
        sums = tl.fma(high, widen(tl.load(place + 16, block < blocks, 0)), sums)
    total = tl.sum(tl.sum(sums, 2), 1) * alpha
    if bias is not None:
        total += widen(tl.load(bias + token * bias_stride + row, row < rows, 0))
    tl.store(out + token * rows + row, narrow(total, out, 0, 0), row < rows)


def _signed(data: Tensor) -> Tensor:
    """Contiguous, and at an even address, since the scales are read as fp16."""
    data = data.contiguous()
    return (data.clone() if data.data_ptr() % 2 else data).view(torch.int8)


def decode(data: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    out = data.new_empty(*data.shape[:-1], block_format(format).width(data.shape[-1]), dtype=dtype)
    if blocks := out.numel() // _BLOCK:
        run(
            decode_kernel,
            (triton.cdiv(blocks, 64),),
            out,
            _signed(data),
            blocks,
            FORMAT=_description(format),
            BLOCKS=64,
        )
    return out


def matvec(out: Tensor, x: Tensor, data: Tensor, bias: Tensor | None, format: str, alpha: float) -> None:
    """Each of a few rows of `x` reads the whole matrix, so more than a few are better decoded first."""
    (tokens, rows), stride = out.shape, 0 if bias is None else out.shape[1] * (bias.ndim - 1)
    if out.numel():
        arguments = (out, x.contiguous(), _signed(data), bias, rows, x.shape[1] // _BLOCK, stride, alpha)
        run(matvec_kernel, (triton.cdiv(rows, 8), tokens), *arguments, FORMAT=_description(format), ROWS=8, BLOCKS=16)
