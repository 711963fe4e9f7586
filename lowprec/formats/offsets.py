"""Fit a scale and an offset to each group, for formats whose codes count up from the group's least value."""

import torch
from torch import Tensor

from lowprec.formats.base import Fit, Format

# By how many steps a group's least and greatest values are first put beyond the outermost levels.
_OVERHANGS = ((0, 0), (0.3, 0.3), (0.4, -0.2), (-0.2, 0.4))
_MORE_OVERHANGS = (*_OVERHANGS, (-0.3, -0.3), (0.7, 0.2), (0.2, 0.7), (0.8, 0.8), (0.1, -0.5), (-0.5, 0.1))
_TINY = 1e-30


def fit_line(values: Tensor, importance: Tensor | None, top: int, from_zero: bool = False) -> Fit:
    """Unrounded scales and offsets for the codes 0 to `top`. With `from_zero`, no offset is above 0.

    From each of several starts, the values take their nearest codes, and a line is fitted through those by weighted
    least squares. The line that leaves the least error wins.
    """
    least, greatest = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    least = least.clamp(max=0) if from_zero else least
    span = (greatest - least).clamp(min=_TINY)
    unit = (values - least).div_(span)  # from 0 to 1, so that no square leaves fp32's range
    weights = torch.ones_like(unit[:1]) if importance is None else importance.clamp(min=_TINY)
    weights = weights / weights.sum(-1, keepdim=True)
    mean = (unit * weights).sum(-1, keepdim=True)
    centred = (unit - mean).mul_(weights)

    best_explained, best_slope, best_mean = torch.zeros_like(mean), torch.full_like(mean, 1 / top), mean * top
    for below, above in _OVERHANGS if importance is None else _MORE_OVERHANGS:
        codes = (unit * (top + below + above)).sub_(below).round_().clamp_(0, top)
        mean_code = (codes * weights).sum(-1, keepdim=True)
        covariance = (codes.sub_(mean_code) * centred).sum(-1, keepdim=True)
        slope = covariance / codes.square_().mul_(weights).sum(-1, keepdim=True).clamp_(min=_TINY)
        explained = slope * covariance  # of the values' variance; the rest is the error
        better = explained > best_explained
        best_explained = torch.where(better, explained, best_explained)
        best_slope, best_mean = torch.where(better, slope, best_slope), torch.where(better, mean_code, best_mean)
    offsets = least + span * (mean - best_slope * best_mean)
    return Fit(span * best_slope, offsets.clamp(max=0) if from_zero else offsets)


class WithOffset(Format):
    """A block is one group, with an fp16 scale and an fp16 offset."""

    factors = slice(0, 4)
    has_offset = True

    def candidates(self, values: Tensor, importance: Tensor | None) -> list[Fit]:
        return [Fit(*(part.half().float() for part in fit_line(values, importance, self.code_range[1]).parts))]
