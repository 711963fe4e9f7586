"""Multiply a few tokens straight from blocks.

A lane takes a few neighbouring bytes of codes in each of a few rows. It reads its inputs once for all those rows, and
applies a group's scale once for all those codes. Blocks lie at even addresses only, so they are read in 16-bit words.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.gpu.blocks import description, looked_up, offset_of, scale_of, signed
from lowprec.kernels.gpu.dtypes import narrow, run, widen

_ROWS, _LANES = 4, 128  # of a program
_BYTES = 8  # of a lane in one row: at most 16, so that its low codes lie in one group, and so do its high ones
# The bits of 2²³, whose last place is worth 1. As an argument they lie in a register, and one instruction both masks
# a code and joins it to them; two constants would take two.
_CARRIER = 0x4B000000


@triton.jit
def _bit_of(index, BITS: tl.constexpr, RUN: tl.constexpr):  # type: ignore[no-untyped-def]
    """Where in a field the code `index` begins."""
    return 8 * (index // (8 // BITS * RUN) * RUN + index % RUN) + index // RUN % (8 // BITS) * BITS


@triton.jit
def _word(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def _as_float(code, carrier, PLACE: tl.constexpr, SIGN: tl.constexpr, ZERO: tl.constexpr):  # type: ignore[no-untyped-def]
    """`(code >> PLACE) - ZERO`, where `SIGN` is the sign's bit or 0. It needs neither a shift nor a conversion.

    The code becomes the mantissa of the power of two in which its lowest bit is worth 1. Flipping a sign adds `SIGN`.
    """
    bits = code ^ (carrier - (PLACE << 23) + (SIGN << PLACE))
    return bits.to(tl.float32, bitcast=True) - ((1 << (23 - PLACE)) + SIGN + ZERO)


@triton.jit
def _level(block, own, first, carrier, PART: tl.constexpr, BYTE: tl.constexpr, FORMAT: tl.constexpr):  # type: ignore[no-untyped-def]
    """Of the value `first + BYTE`, whose low bits are that `PART` of that byte after `own`."""
    PLACE: tl.constexpr = BYTE % 2 * 8 + PART * FORMAT.bits
    code = _word(own + BYTE // 2 * 2) & (((1 << FORMAT.bits) - 1) << PLACE)
    if FORMAT.high_bits > 0:
        start = _bit_of(first, FORMAT.high_bits, FORMAT.high_run)
        further = _bit_of(BYTE, FORMAT.high_bits, FORMAT.high_run)
        word = _word(block + start // 16 * 2 + (FORMAT.high_start + further // 16 * 2)) >> start % 16
        code |= ((word >> further % 16) & ((1 << FORMAT.high_bits) - 1)) << (PLACE + FORMAT.bits)
    if FORMAT.has_table:
        level = _as_float(looked_up(code >> PLACE, FORMAT) & 255, carrier, 0, 128, 0)
    else:
        level = _as_float(code, carrier, PLACE, 128 if FORMAT.bits == 8 else 0, FORMAT.zero)
    return level


@triton.jit
def _input(x, live, PLACE: tl.constexpr):  # type: ignore[no-untyped-def]
    """`x[PLACE]`. Eight bytes are loaded, so that neighbouring places compile to one load."""
    TYPE: tl.constexpr = x.dtype.element_ty
    COUNT: tl.constexpr = 64 // TYPE.primitive_bitwidth
    bits = tl.load(x.to(tl.pointer_type(tl.int64)) + PLACE // COUNT, live, 0) >> PLACE % COUNT * (64 // COUNT)
    return widen(bits.to(tl.int16 if COUNT == 4 else tl.int32).to(TYPE, bitcast=True))


@triton.jit
def matvec_kernel(  # type: ignore[no-untyped-def]
    out, x, data, bias, rows, blocks, bias_stride, alpha, carrier,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, BYTES: tl.constexpr,
):  # fmt: skip
    BLOCK: tl.constexpr = FORMAT.runs * 32
    PARTS: tl.constexpr = 8 // FORMAT.bits  # codes in a byte
    SHARING: tl.constexpr = BLOCK // PARTS // BYTES  # lanes, of one block
    row, token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1).to(tl.int64)
    # Spare rows and lanes read the last real ones, which needs no masks. A spare lane's inputs are zeros.
    data += tl.minimum(row, rows - 1)[:, None] * blocks * FORMAT.block_bytes
    x += token * blocks * BLOCK
    lane = tl.arange(0, LANES)[None, :]
    byte = lane % SHARING * BYTES
    sums = tl.zeros((ROWS, LANES), tl.float32)
    for start in range(0, blocks, LANES // SHARING):
        live, number = start + lane // SHARING < blocks, tl.minimum(start + lane // SHARING, blocks - 1)
        block = data + number * FORMAT.block_bytes
        for part in tl.static_range(PARTS):
            first = (byte // FORMAT.run * PARTS + part) * FORMAT.run + byte % FORMAT.run
            products, inputs = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((1, LANES), tl.float32)
            for place in tl.static_range(BYTES):
                value = _input(x + (number * BLOCK + first), live, place)
                level = _level(block, block + byte + FORMAT.start, first, carrier, part, place, FORMAT)
                products, inputs = tl.fma(level, value, products), inputs + value
            sums = tl.fma(products, scale_of(block, first, True, FORMAT), sums)
            if FORMAT.has_offset:
                sums = tl.fma(offset_of(block, first, True, FORMAT), inputs, sums)
    total = tl.sum(sums, 1) * alpha
    if bias is not None:
        total += widen(tl.load(bias + token * bias_stride + row, row < rows, 0))
    tl.store(out + token * rows + row, narrow(total, out, 0, 0), row < rows)


def matvec(out: Tensor, x: Tensor, data: Tensor, bias: Tensor | None, format: str, alpha: float) -> None:
    """Each of a few rows of `x` reads the whole matrix, so more than a few are better decoded first."""
    (tokens, rows), stride = out.shape, 0 if bias is None else out.shape[1] * (bias.ndim - 1)
    if out.numel():
        layout = description(format)
        x = x.clone(memory_format=torch.contiguous_format) if x.data_ptr() % 8 else x.contiguous()
        arguments = (out, x, signed(data), bias, rows, data.shape[1] // layout.block_bytes, stride, alpha)
        constants = {"FORMAT": layout, "ROWS": _ROWS, "LANES": _LANES, "BYTES": _BYTES, "num_warps": _LANES // 32}
        run(matvec_kernel, (triton.cdiv(rows, _ROWS), tokens), *arguments, _CARRIER, **constants)
