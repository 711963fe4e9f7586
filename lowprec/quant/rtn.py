"""Round each weight to the nearest level of its block."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from lowprec.errors import RunError
from lowprec.kernels.blocks import BLOCK, BLOCK_BYTES, IQ4_NL_LEVELS, encode, levels
from lowprec.quant.blocks import BLOCK_FORMATS, Blocks, parse_format, row_chunks

# The levels on which a block's largest value is tried. IQ4_NL's are lopsided, so the choice matters there.
_PEAKS = {"q8_0": (127,), "q4_0": (-8,), "iq4_nl": (-127, 113, -120, -134)}


@functools.cache
def _iq4_nl_codes(device: torch.device) -> Tensor:
    """The nearest code for each half-unit interval from -128 up; no boundary between levels lies inside one."""
    centres = torch.arange(-256, 256, device=device) / 2 + 0.25
    return (centres[:, None] - torch.tensor(IQ4_NL_LEVELS, device=device)).abs().argmin(1).to(torch.int8)


def nearest_codes(values: Tensor, scales: Tensor, format: str) -> Tensor:
    """The int8 code of the level nearest to each of `values / scales`."""
    ratio = values / torch.where(scales == 0, torch.inf, scales)
    if format == "iq4_nl":
        return _iq4_nl_codes(values.device)[ratio.mul_(2).floor_().clamp_(-256, 255).int() + 256]
    if format == "q4_0":
        return ratio.round_().clamp_(-8, 7).to(torch.int8) + 8
    return ratio.round_().clamp_(-127, 127).to(torch.int8)


def choose_scales(blocks: Tensor, format: str, peaks: Sequence[float], importance: Tensor | None = None) -> Tensor:
    """For fp32 `blocks` [..., 32], the scale with the least squared error among `largest value / peak`."""
    low, high = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    largest = torch.maximum(high, -low) if format == "q8_0" else torch.where(high > -low, high, low)
    scales = torch.cat([_to_fp16(largest / peak) for peak in peaks], dim=-1)
    if not scales.isfinite().all():
        raise RunError(f"A weight is NaN, infinite or too large for {format}. Check the model that it came from.")
    if len(peaks) == 1:
        return scales
    errors = []
    for scale in scales.split(1, dim=-1):
        error = levels(nearest_codes(blocks, scale, format), format).mul_(scale).sub_(blocks).square_()
        errors.append((error if importance is None else error.mul_(importance)).sum(-1))
    return scales.gather(-1, torch.stack(errors, dim=-1).argmin(-1, keepdim=True))


def _to_fp16(scales: Tensor) -> Tensor:
    """Round as stored. The coarsest subnormals go toward zero, so that the largest value still takes the outermost
    level, and quantizing a second time finds the same scale."""
    return torch.where(scales.abs() < 2**-16, (scales * 2**24).trunc() / 2**24, scales.half().float())


@torch.no_grad()
def quantize(weight: Tensor, format: str) -> Blocks:
    """Round `weight` [outputs, inputs] to `format`. Quantizing the dequantized result changes no value."""
    return _round(weight, parse_format(format, BLOCK_FORMATS), None)


@torch.no_grad()
def unbiased_q8_0(weight: Tensor, generator: torch.Generator) -> Blocks:
    """Round stochastically, so that values a little off the grid keep that difference on average."""
    return _round(weight, "q8_0", generator)


def _round(weight: Tensor, format: str, dither: torch.Generator | None) -> Blocks:
    if weight.ndim != 2 or weight.shape[1] % BLOCK:
        raise ValueError(f"{format} needs a matrix whose width is a multiple of {BLOCK}, not {tuple(weight.shape)}")
    height, count = weight.shape[0], weight.shape[1] // BLOCK
    data = torch.empty(height, count * BLOCK_BYTES[format], dtype=torch.uint8, device=weight.device)
    for rows in row_chunks(weight.shape, weight.device):
        blocks = weight[rows].float().contiguous().unflatten(1, (count, BLOCK))
        scales = choose_scales(blocks, format, _PEAKS[format])
        if dither:
            blocks = blocks.addcmul(torch.rand(blocks.shape, generator=dither).sub_(0.5).to(blocks.device), scales)
        data[rows] = encode(scales, nearest_codes(blocks, scales, format), format)
    return Blocks(format, data)
