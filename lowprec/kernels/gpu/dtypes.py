"""Loading and rounding, bit for bit as in kernels/rounding.py.

bf16 crosses as int16 and is rounded with integers, so that GPUs without bf16, and the interpreter, give the same bits.
"""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.precision.kinds import kind_of, runtime_of

LOWEST = tl.constexpr(-3e38)  # stands for no score; minus infinity less itself would be NaN


def run(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launch on the first argument's GPU, which need not be the current one."""
    device = arguments[0].device
    passed = [x.detach().view(torch.int16) if _is_bf16(x) else x for x in arguments]
    with runtime_of(device).device(device) if kind_of(device).triton else contextlib.nullcontext():
        kernel[grid](*passed, **constants, enable_fp_fusion=False)  # as on the CPU


def _is_bf16(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.bfloat16


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.int16:  # noqa: SIM108
        wide = (x.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def soft_cap(x, cap, CAPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    if CAPPED:
        x = cap * (1 - 2 / (tl.exp(2 * x / cap) + 1))  # tanh, which not every target's library has
    return x


@triton.jit
def random_bits(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    """As kernels/random.py, for int64 `index`."""
    key = tl.cast(key, tl.int64)
    x = index.to(tl.uint32) + key.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x21F0AAAD + (index >> 32).to(tl.uint32) * 0x9E3779B9 + (key >> 32).to(tl.uint32)
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def uniform(bits: tl.tensor) -> tl.tensor:
    return (bits >> 8).to(tl.float32) * (1 / 16777216)


@triton.jit
def narrow(x: tl.tensor, into: tl.tensor, bits: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    """fp32 `x` in the type that `into` points to. `ROUNDING` indexes `ROUNDINGS`; stochastic takes uint32 `bits`."""
    raw = x.to(tl.int32, bitcast=True)
    magnitude = raw & 0x7FFFFFFF
    if into.dtype.element_ty == tl.int16:
        if ROUNDING == 1:
            increment = tl.where(magnitude > 0x7F7F0000, 0x8000, (bits >> 16).to(tl.int32))
        elif ROUNDING == 2:
            increment = 0x8000
        else:
            increment = 0x7FFF + ((raw >> 16) & 1)
        result = tl.where(magnitude > 0x7F800000, 0x7FC0, (raw + increment) >> 16).to(tl.int16)
    elif into.dtype.element_ty == tl.float16:
        if ROUNDING != 0:
            unit = tl.maximum(magnitude & 0x7F800000, 113 << 23) - (10 << 23)
            units = tl.minimum(tl.abs(x), 65504.0) * ((254 << 23) - unit).to(tl.float32, bitcast=True)
            below = tl.floor(units)
            up = uniform(bits) < units - below if ROUNDING == 1 else units - below >= 0.5
            rounded = ((below + up.to(tl.float32)) * unit.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
            x = tl.where(tl.abs(x) < 65504.0, (rounded | (raw ^ magnitude)).to(tl.float32, bitcast=True), x)
        result = x.to(tl.float16)
    else:
        result = x
    return result
