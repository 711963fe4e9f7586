"""Decode blocks, and multiply a few tokens straight from them. A format's row gives the kernels its layout."""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.formats import Format, block_format
from lowprec.formats.base import Field
from lowprec.formats.nested import Nested
from lowprec.formats.q4_k import Q4_K
from lowprec.kernels.gpu.dtypes import narrow, run, widen

_RUN = 32  # values that the kernels take together, in two halves that each lie within a group
_DECODED_RUNS = 64  # by one program
_MULTIPLIED_ROWS, _MULTIPLIED_RUNS = 8, 16  # by one program at a time
_PLAIN, _IN_FIELDS, _AS_IN_Q4_K = (tl.constexpr(kind) for kind in range(3))  # how a group's scale is stored


class _Description(NamedTuple):
    """What `_values` is told of a format."""

    block_bytes: int
    runs: int  # in a block
    group: int
    factors_at: int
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
    high_start: int
    high_bits: int
    high_run: int
    # The same for a group's multiple, in a nested format.
    scales: int
    multiple_zero: int
    multiple_start: int
    multiple_bits: int
    multiple_run: int
    multiple_high_start: int
    multiple_high_bits: int
    multiple_high_run: int


@functools.cache
def _description(format: str) -> _Description:
    row = block_format(format)
    if isinstance(row, Q4_K):
        scales = [_AS_IN_Q4_K.value, 0, *_two(())]
    elif isinstance(row, Nested):
        scales = [_IN_FIELDS.value, row.multiple_zero, *_two(row.multiple_fields)]
    elif type(row).read_fit is Format.read_fit:
        scales = [_PLAIN.value, 0, *_two(())]
    else:
        raise ValueError(f"No Triton kernel knows the block format {format!r}")
    words = struct.unpack("<4i", struct.pack("16b", *row.table)) if row.table else (0,) * 4
    sizes = row.block_bytes, row.block // _RUN, row.group, row.factors.start
    return _Description(*sizes, row.has_offset, row.zero, bool(row.table), *words, *_two(row.fields), *scales)


def _two(fields: Sequence[Field]) -> list[int]:
    """The numbers of two fields. One that is missing has no bits."""
    both = [*fields, *[Field(0, 0, 0)] * (2 - len(fields))]
    return [number for field in both for number in (field.start, field.bits, field.run)]


@triton.jit
def _field(block, index, live, START: tl.constexpr, BITS: tl.constexpr, RUN: tl.constexpr):  # type: ignore[no-untyped-def]
    """As `Field.read`. A whole byte keeps its sign."""
    stored = tl.load(block + START + index // (8 // BITS * RUN) * RUN + index % RUN, live, 0).to(tl.int32)
    if BITS < 8:
        stored = (stored >> (index // RUN % (8 // BITS) * BITS)) & ((1 << BITS) - 1)
    return stored


@triton.jit
def _multiple(block, group, live, FORMAT: tl.constexpr):  # type: ignore[no-untyped-def]
    """As `Nested.read_multiples`."""
    stored = _field(block, group, live, FORMAT.multiple_start, FORMAT.multiple_bits, FORMAT.multiple_run)
    if FORMAT.multiple_high_bits > 0:
        top = _field(
            block, group, live, FORMAT.multiple_high_start, FORMAT.multiple_high_bits, FORMAT.multiple_high_run
        )
        stored |= top << FORMAT.multiple_bits
    return (stored - FORMAT.multiple_zero).to(tl.float32)


@triton.jit
def _q4_k_multiple(block, group, live, PART: tl.constexpr):  # type: ignore[no-untyped-def]
    """As `Q4_K.read_multiples`, for the scale (part 0) or the offset (part 1)."""
    own = tl.load(block + 4 + 4 * PART + group % 4, live, 0).to(tl.int32)
    low = (tl.load(block + 12 + group % 4, live, 0).to(tl.int32) >> 4 * PART) & 15
    return tl.where(group < 4, own & 63, low | ((own >> 2) & 48)).to(tl.float32)


@triton.jit
def _values(data, number, live, FIRST: tl.constexpr, FORMAT: tl.constexpr):  # type: ignore[no-untyped-def]
    """16 values, from `FIRST` on, of each run of 32. The last axis of the runs' `number` has length 1."""
    block = data + number // FORMAT.runs * FORMAT.block_bytes
    first = (number % FORMAT.runs).to(tl.int32) * 32 + FIRST if FORMAT.runs > 1 else FIRST
    index = first + tl.arange(0, 16)
    code = _field(block, index, live, FORMAT.start, FORMAT.bits, FORMAT.run)
    if FORMAT.high_bits > 0:
        code |= _field(block, index, live, FORMAT.high_start, FORMAT.high_bits, FORMAT.high_run) << FORMAT.bits
    if FORMAT.has_table:
        lower = tl.where(code < 4, FORMAT.levels_0, FORMAT.levels_4)
        word = tl.where(code < 8, lower, tl.where(code < 12, FORMAT.levels_8, FORMAT.levels_12))
        code = (word << (24 - 8 * (code & 3))) >> 24
    factors = (block + FORMAT.factors_at).to(tl.pointer_type(tl.float16))
    scale = tl.load(factors, live, 0).to(tl.float32)
    if FORMAT.scales == _IN_FIELDS:
        scale *= _multiple(block, first // FORMAT.group, live, FORMAT)
    if FORMAT.scales == _AS_IN_Q4_K:
        scale *= _q4_k_multiple(block, first // FORMAT.group, live, 0)
    values = (code - FORMAT.zero).to(tl.float32) * scale
    if FORMAT.has_offset:
        offset = tl.load(factors + 1, live, 0).to(tl.float32)
        if FORMAT.scales == _AS_IN_Q4_K:
            values -= offset * _q4_k_multiple(block, first // FORMAT.group, live, 1)
        else:
            values += offset
    return values


@triton.jit
def _halves(data, number, live, FORMAT: tl.constexpr):  # type: ignore[no-untyped-def]
    """The first and the last 16 values of each run. The kernels below call a run a block."""
    return _values(data, number, live, 0, FORMAT), _values(data, number, live, 16, FORMAT)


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
    if blocks := out.numel() // _RUN:
        constants = {"FORMAT": _description(format), "BLOCKS": _DECODED_RUNS}
        run(decode_kernel, (triton.cdiv(blocks, _DECODED_RUNS),), out, _signed(data), blocks, **constants)
    return out


def matvec(out: Tensor, x: Tensor, data: Tensor, bias: Tensor | None, format: str, alpha: float) -> None:
    """Each of a few rows of `x` reads the whole matrix, so more than a few are better decoded first."""
    (tokens, rows), stride = out.shape, 0 if bias is None else out.shape[1] * (bias.ndim - 1)
    if out.numel():
        arguments = (out, x.contiguous(), _signed(data), bias, rows, x.shape[1] // _RUN, stride, alpha)
        constants = {"FORMAT": _description(format), "ROWS": _MULTIPLIED_ROWS, "BLOCKS": _MULTIPLIED_RUNS}
        run(matvec_kernel, (triton.cdiv(rows, _MULTIPLIED_ROWS), tokens), *arguments, **constants)
