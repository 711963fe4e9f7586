"""What every AdamW kernel is given: a weight with its state, and the step's numbers.

Eight-bit moments have one fp32 scale, the largest magnitude, for each 128 elements of a row, so that a tensor
sharded by rows keeps its blocks. The first moment is `scale * sign(c) * (c / 127)**2` for an int8 `c`, and the
second `scale * (c / 255)**4` for a uint8 `c`, so that the first and the second's root span similar ranges.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.kernels.random import uniform

STATE_BLOCK = 128
# An element's one draw, times these modulo 2^32, rounds its weight, each moment and its carry.
STREAMS = (1, 0x915F77F5 - 2**32, 0x2C9277B5, 0x32A1D4ED)


def scale_shape(shape: torch.Size) -> tuple[int, ...]:
    return (*shape[:-1], -(-shape[-1] // STATE_BLOCK))


def _top_and_power(dtype: torch.dtype) -> tuple[int, int]:
    return (127, 2) if dtype == torch.int8 else (255, 4)


def _spread(scales: Tensor, width: int) -> Tensor:
    return scales.repeat_interleave(STATE_BLOCK, -1)[..., :width]


def expand_moment(codes: Tensor, scales: Tensor) -> Tensor:
    top, power = _top_and_power(codes.dtype)
    return (codes.float() / top).pow(power).copysign(codes) * _spread(scales, codes.shape[-1])


def compress_moment(x: Tensor, dtype: torch.dtype, bits: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Codes and scales for fp32 `x`. With `bits`, the decoded value (not the code) is unbiased."""
    top, power = _top_and_power(dtype)
    width = x.shape[-1]
    blocks = torch.nn.functional.pad(x.abs(), (0, -width % STATE_BLOCK)).unflatten(-1, (-1, STATE_BLOCK))
    scales = blocks.amax(-1).clamp(min=1e-37)
    target = x.abs() / _spread(scales, width) * float(top**power)
    below = target.pow(1 / power).floor().clamp(max=top - 1)
    low, high = below.pow(power), (below + 1).pow(power)
    codes = below + ((0.5 if bits is None else uniform(bits)) * (high - low) < target - low)
    # A second moment rounded to zero would divide the first by eps alone.
    return (codes.copysign(x) if dtype == torch.int8 else codes.maximum(x.sign())).to(dtype), scales


class Slot(NamedTuple):
    """A contiguous weight with its gradient and state. `carry`, in bf16, selects Kahan summation."""

    weight: Tensor
    grad: Tensor
    first: Tensor
    second: Tensor
    first_scale: Tensor | None
    second_scale: Tensor | None
    carry: Tensor | None
    key: int
    offset: int  # the index of the weight's first element in its whole tensor


class Numbers(NamedTuple):
    grad_scale: float
    gain1: float
    gain2: float
    step_size: float
    inverse_root: float
    eps: float
    decay: float

    @classmethod
    def at(cls, step: int, lr: float, betas: Sequence[float], eps: float, decay: float, grad_scale: float) -> "Numbers":
        beta1, beta2 = map(float, betas)
        corrected = lr / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step)
        return cls(*map(float, (grad_scale, 1 - beta1, 1 - beta2, *corrected, eps, lr * decay)))
