"""IQ4_NL: an fp16 scale, then 32 codes of four bits for levels that lie closer together near zero."""

import functools

import torch
from torch import Tensor

from lowprec.formats.base import Field, Format

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_HALF_UNITS = 256  # on either side of zero


@functools.cache
def _levels(device: torch.device) -> Tensor:
    return torch.tensor(LEVELS, dtype=torch.float32, device=device)


@functools.cache
def _codes(device: torch.device) -> Tensor:
    """The nearest code for each half-unit interval from -128 up. No boundary between levels lies inside one."""
    centres = torch.arange(-_HALF_UNITS, _HALF_UNITS, device=device) / 2 + 0.25
    return (centres[:, None] - _levels(device)).abs().argmin(1).to(torch.int8)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]`, by an op that is faster on a CPU."""
    return table.index_select(0, indices.flatten()).view(indices.shape)


class IQ4_NL(Format):
    name = "iq4_nl"
    ggml_type = 20
    block_bytes = 18
    fields = (Field(start=2, bits=4, run=16),)
    code_range = (0, 15)
    table = LEVELS
    peaks = (-127, 113, -120, -134)  # the levels are lopsided, so even plain rounding tries several
    more_peaks = (-104, -112, -118, -123, -127, -131, -136, -142, -150, 100, 107, 113, 119, 126)

    def levels(self, codes: Tensor) -> Tensor:
        return _look_up(_levels(codes.device), codes.int())

    def code_of(self, level: Tensor) -> Tensor:
        interval = level.mul_(2).floor_().clamp_(-_HALF_UNITS, _HALF_UNITS - 1).int()
        return _look_up(_codes(level.device), interval.add_(_HALF_UNITS).clamp_(min=0))  # a NaN may be any int
