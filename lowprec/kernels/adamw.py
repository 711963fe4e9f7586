"""One AdamW update: torch's formula in fp32, in one pass over memory, with a single rounding of each result.

Eight-bit moments have one fp32 scale, the largest magnitude, for each 128 elements of a row, so that a tensor
sharded by rows keeps its blocks. The first moment is `scale * sign(c) * (c / 127)**2` for an int8 `c`, and the
second `scale * (c / 255)**4` for a uint8 `c`, so that the first and the second's root span similar ranges.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.kernels import gpu
from lowprec.kernels.dispatch import library_for, op, require, require_alike, wide
from lowprec.kernels.random import bits_like, uniform
from lowprec.kernels.rounding import REFERENCE_CHUNK, round_to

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


def update(slots: Sequence[Slot], stochastic: bool, numbers: Numbers) -> None:
    together = []
    for slot in slots:
        if slot.weight.numel() and gpu.serves(slot.weight):
            _check(*slot[:7])
            together.append(slot)
        else:
            adamw(*slot, stochastic, list(numbers))
    if together:
        from lowprec.kernels.gpu.adamw import update as launch

        launch(together, stochastic, numbers)


@op(fake=lambda *_: None, mutates=("weight", "first", "second", "first_scale", "second_scale", "carry"))
def adamw(
    weight: Tensor,
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    first_scale: Tensor | None,
    second_scale: Tensor | None,
    carry: Tensor | None,
    key: int,
    offset: int,
    stochastic: bool,
    numbers: list[float],
) -> None:
    """One `Slot`, on the CPU's kernel or the reference."""
    _check(weight, grad, first, second, first_scale, second_scale, carry)
    if weight.numel() == 0:
        return
    width, n = 1 if first_scale is None else weight.shape[-1], Numbers(*numbers)
    if library := library_for(weight):
        state = (first, second, first_scale, second_scale, first.element_size() * 8, carry)
        layout = (weight.numel() // width, width, offset)
        library.call("adamw", weight, grad, weight.dtype, *state, stochastic, *layout, key, *n)
        torch.autograd.graph.increment_version(weight)
        return

    rounding = "stochastic" if stochastic else "nearest"
    rows, chunk = weight.numel() // width, max(1, REFERENCE_CHUNK // width)
    for start in range(0, rows, chunk):

        def part(tensor: Tensor, start: int = start) -> Tensor:
            return tensor.view(rows, -1)[start : start + chunk]

        w, g = wide(part(weight)), wide(part(grad)) * n.grad_scale
        bits = [bits_like(w, key, offset + start * width) * f & 0xFFFFFFFF if stochastic else None for f in STREAMS]
        moments = []
        for stored, scales, target, gain, noise in (
            (first, first_scale, g, n.gain1, bits[1]),
            (second, second_scale, g * g, n.gain2, bits[2]),
        ):
            old = part(stored).to(w.dtype) if scales is None else expand_moment(part(stored), part(scales))
            moments.append(moment := old + (target - old) * gain)
            if scales is None:
                part(stored).copy_(round_to(moment.float(), stored.dtype, rounding, noise))
            else:
                part(stored)[:], part(scales)[:] = compress_moment(moment.float(), stored.dtype, noise)
        change = -n.step_size * moments[0] / (moments[1].sqrt() * n.inverse_root + n.eps) - n.decay * w
        if carry is not None:
            change += part(carry)
        updated = round_to(w + change, weight.dtype, rounding, bits[0])
        if carry is not None:
            part(carry).copy_(round_to((change - (updated - w)).float(), carry.dtype, rounding, bits[3]))
        part(weight).copy_(updated)


def _check(
    weight: Tensor,
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    first_scale: Tensor | None,
    second_scale: Tensor | None,
    carry: Tensor | None,
) -> None:
    require_alike("AdamW", weight, grad)
    expected: list[tuple[Tensor | None, torch.dtype, tuple[int, ...]]]
    if first_scale is None:
        dtype = torch.float32 if first.dtype == torch.float32 else torch.bfloat16
        expected = [(first, dtype, weight.shape), (second, dtype, weight.shape)]
    else:
        expected = [(first, torch.int8, weight.shape), (second, torch.uint8, weight.shape)]
        expected += [(scales, torch.float32, scale_shape(weight.shape)) for scales in (first_scale, second_scale)]
    if carry is not None:
        expected.append((carry, torch.bfloat16, weight.shape))
    fits = weight.is_contiguous() and grad.is_contiguous() and grad.shape == weight.shape
    for x, dtype, shape in expected:
        fits = fits and x is not None and x.dtype == dtype and x.shape == shape
        fits = fits and x is not None and x.device == weight.device and x.is_contiguous()
    require(fits, "AdamW's gradient and state must be contiguous and match the parameter's shape and device")
