"""Round each weight to the nearest level of its group."""

import torch
from torch import Tensor

from lowprec.formats import FORMATS, Format, parse_format
from lowprec.quant.blocks import Blocks, row_chunks


@torch.no_grad()
def quantize(weight: Tensor, format: str) -> Blocks:
    """Round `weight` [outputs, inputs] to `format`.

    In a format with one scale a block and no offset, quantizing the dequantized result changes no value.
    """
    return quantize_unchecked(weight, format).checked()


@torch.no_grad()
def quantize_unchecked(weight: Tensor, format: str) -> Blocks:
    """The same without waiting for a GPU. Values that the format cannot hold leave scales that are not finite."""
    return _round(weight, FORMATS[parse_format(format, FORMATS)], None)


@torch.no_grad()
def unbiased_q8_0(weight: Tensor, generator: torch.Generator) -> Blocks:
    """Round stochastically, so that values a little off a level keep that difference on average."""
    return _round(weight, FORMATS["q8_0"], generator).checked()


def _round(weight: Tensor, format: Format, dither: torch.Generator | None) -> Blocks:
    if weight.ndim != 2 or weight.shape[1] % format.block:
        raise ValueError(
            f"{format.name} needs a matrix whose width is a multiple of {format.block}, not {tuple(weight.shape)}"
        )
    height, width = weight.shape
    data = torch.empty(height, format.row_bytes(width), dtype=torch.uint8, device=weight.device)
    for rows in row_chunks(weight.shape, weight.device):
        groups = weight[rows].float().contiguous().unflatten(1, (width // format.group, format.group))
        fit = format.fit(groups)
        if dither:
            noise = torch.rand(groups.shape, generator=dither).sub_(0.5)
            groups = groups.addcmul(noise.to(groups.device), fit.scales)
        data[rows] = format.pack(fit, format.nearest(groups, fit))
    return Blocks(format.name, data)
