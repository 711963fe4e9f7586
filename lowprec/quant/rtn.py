"""Round each weight to the nearest level of its group."""

import torch
from torch import Tensor

from lowprec.formats import FORMATS, Fit, Format, parse_format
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
def unbiased(weight: Tensor, format: str, generator: torch.Generator) -> Blocks:
    """Round stochastically, so that values a little off a level keep that difference on average."""
    return _round(weight, FORMATS[format], generator).checked()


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
            noise = noise.to(groups.device)
            groups = _on_either_level(groups, fit, format, noise) if format.table else groups.addcmul(noise, fit.scales)
        data[rows] = format.pack(fit, format.nearest(groups, fit))
    return Blocks(format.name, data)


def _on_either_level(values: Tensor, fit: Fit, format: Format, noise: Tensor) -> Tensor:
    """For unevenly spaced levels: each value moved to the one above or below it, the nearer being the likelier."""
    table = values.new_tensor(format.table)
    levels = values / torch.where(fit.scales == 0, torch.inf, fit.scales)
    upper = torch.bucketize(levels, table).clamp_(1, len(table) - 1)
    below, above = table[upper - 1], table[upper]
    return fit.values(torch.where((levels - below) / (above - below) + noise > 0.5, above, below))
