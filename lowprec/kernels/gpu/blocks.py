"""Decode GGUF's blocks, and multiply a few tokens straight from them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.blocks import BLOCK, BLOCK_BYTES, IQ4_NL_LEVELS
from lowprec.kernels.gpu.dtypes import narrow, run, widen

# Four levels to an int32, so that looking one up is a choice and a shift, with no memory to wait for.
_A, _B, _C, _D = (
    tl.constexpr(int(word)) for word in torch.tensor(IQ4_NL_LEVELS, dtype=torch.int8, device="cpu").view(torch.int32)
)


@triton.jit
def _level(code: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == "q4_0":
        level = code - 8
    else:
        word = tl.where(code < 8, tl.where(code < 4, _A, _B), tl.where(code < 12, _C, _D))
        level = (word << (24 - 8 * (code & 3))) >> 24
    return level.to(tl.float32)


@triton.jit
def _halves(data, block, live, FORMAT: tl.constexpr):  # type: ignore[no-untyped-def]
    """The first and the last 16 values of each `block`, whose last axis has length 1."""
    start = data + block * (34 if FORMAT == "q8_0" else 18)
    scale = tl.load(start.to(tl.pointer_type(tl.float16)), live, 0).to(tl.float32)
    codes = start + 2 + tl.arange(0, 16)
    if FORMAT == "q8_0":
        low, high = tl.load(codes, live, 0).to(tl.float32), tl.load(codes + 16, live, 0).to(tl.float32)
    else:
        both = tl.load(codes, live, 0).to(tl.int32)
        low, high = _level(both & 15, FORMAT), _level((both >> 4) & 15, FORMAT)
    return low * scale, high * scale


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
    out = data.new_empty(*data.shape[:-1], data.shape[-1] // BLOCK_BYTES[format] * BLOCK, dtype=dtype)
    if blocks := out.numel() // BLOCK:
        run(decode_kernel, (triton.cdiv(blocks, 64),), out, _signed(data), blocks, FORMAT=format, BLOCKS=64)
    return out


def matvec(out: Tensor, x: Tensor, data: Tensor, bias: Tensor | None, format: str, alpha: float) -> None:
    """Each of a few rows of `x` reads the whole matrix, so more than a few are better decoded first."""
    (tokens, rows), stride = out.shape, 0 if bias is None else out.shape[1] * (bias.ndim - 1)
    if out.numel():
        arguments = (out, x.contiguous(), _signed(data), bias, rows, x.shape[1] // BLOCK, stride, alpha)
        run(matvec_kernel, (triton.cdiv(rows, 8), tokens), *arguments, FORMAT=format, ROWS=8, BLOCKS=16)
