"""Read and decode blocks. A format's row gives the kernels its layout."""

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
from lowprec.kernels.gpu.dtypes import narrow, run

_RUN = 32  # values that the kernels take together, in two halves that each lie within a group
_DECODED_RUNS = 64  # by one program
_PLAIN, _IN_FIELDS, _AS_IN_Q4_K = (tl.constexpr(kind) for kind in range(3))  # how a group's scale is stored


class _Description(NamedTuple):
    """What the kernels are told of a format."""

    block_bytes: int
    runs: int  # in a block
    group: int
    factors_at: int
    has_offset: bool
    zero: int
    has_table: bool
    # Eight levels to an int64, so that looking one up is a choice and a shift, with no memory to wait for.
    levels_0: int
    levels_8: int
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
def description(format: str) -> _Description:
    row = block_format(format)
    if isinstance(row, Q4_K):
        scales = [_AS_IN_Q4_K.value, 0, *_two(())]
    elif isinstance(row, Nested):
        scales = [_IN_FIELDS.value, row.multiple_zero, *_two(row.multiple_fields)]
    elif type(row).read_fit is Format.read_fit:
        scales = [_PLAIN.value, 0, *_two(())]
    else:
        raise ValueError(f"No Triton kernel knows the block format {format!r}")
    words = struct.unpack("<2q", struct.pack("16b", *row.table)) if row.table else (0, 0)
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
def looked_up(code, FORMAT: tl.constexpr):  # type: ignore[no-untyped-def]
    """The code's entry in the format's table, in the lowest byte."""
    word = tl.where(code < 8, tl.full((), FORMAT.levels_0, tl.int64), tl.full((), FORMAT.levels_8, tl.int64))
    return (word >> 8 * (code & 7)).to(tl.int32)


@triton.jit
def scale_of(block, index, live, FORMAT: tl.constexpr):  # type: ignore[no-untyped-def]
    """Of the group that has the block's value `index`."""
    scale = tl.load((block + FORMAT.factors_at).to(tl.pointer_type(tl.float16)), live, 0).to(tl.float32)
    if FORMAT.scales == _IN_FIELDS:
        scale *= _multiple(block, index // FORMAT.group, live, FORMAT)
    if FORMAT.scales == _AS_IN_Q4_K:
        scale *= _q4_k_multiple(block, index // FORMAT.group, live, 0)
    return scale


@triton.jit
def offset_of(block, index, live, FORMAT: tl.constexpr):  # type: ignore[no-untyped-def]
    offset = tl.load((block + FORMAT.factors_at + 2).to(tl.pointer_type(tl.float16)), live, 0).to(tl.float32)
    if FORMAT.scales == _AS_IN_Q4_K:
        offset = offset * _q4_k_multiple(block, index // FORMAT.group, live, 1) * -1.0
    return offset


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
        code = looked_up(code, FORMAT).to(tl.int8).to(tl.int32)
    values = (code - FORMAT.zero).to(tl.float32) * scale_of(block, first, live, FORMAT)
    if FORMAT.has_offset:
        values += offset_of(block, first, live, FORMAT)
    return values


@triton.jit
def decode_kernel(out, data, runs, FORMAT: tl.constexpr, RUNS: tl.constexpr):  # type: ignore[no-untyped-def]
    number = (tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS))[:, None]
    low, high = _values(data, number, number < runs, 0, FORMAT), _values(data, number, number < runs, 16, FORMAT)
    place = out + number * 32 + tl.arange(0, 16)
    tl.store(place, narrow(low, out, 0, 0), number < runs)
    tl.store(place + 16, narrow(high, out, 0, 0), number < runs)


def signed(data: Tensor) -> Tensor:
    """Contiguous, and at an even address, since the scales are read as fp16."""
    data = data.contiguous()
    return (data.clone() if data.data_ptr() % 2 else data).view(torch.int8)


def decode(data: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    out = data.new_empty(*data.shape[:-1], block_format(format).width(data.shape[-1]), dtype=dtype)
    if runs := out.numel() // _RUN:
        constants = {"FORMAT": description(format), "RUNS": _DECODED_RUNS}
        run(decode_kernel, (triton.cdiv(runs, _DECODED_RUNS),), out, signed(data), runs, **constants)
    return out
