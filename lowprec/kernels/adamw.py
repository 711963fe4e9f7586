"""One AdamW update: torch's formula in fp32, in one pass over memory, with a single rounding of each result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowprec.kernels import gpu
from lowprec.kernels.adamw_state import STREAMS, Numbers, Slot, compress_moment, expand_moment, scale_shape
from lowprec.kernels.dispatch import library_for, op, require, require_alike, wide
from lowprec.kernels.random import bits_like
from lowprec.kernels.rounding import reference_chunk, round_to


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
    rows, chunk = weight.numel() // width, max(1, reference_chunk(weight.device) // width)
    for start in range(0, rows, chunk):

        def part(tensor: Tensor, start: int = start) -> Tensor:
            return tensor.view(rows, -1)[start : start + chunk]

        w, g = wide(part(weight)), wide(part(grad)) * n.grad_scale
        draw = bits_like(w, key, offset + start * width) if stochastic else None
        factors = STREAMS[1:] if carry is not None else STREAMS[1:-1]
        bits = [draw, *(None if draw is None else draw * factor for factor in factors)]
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
