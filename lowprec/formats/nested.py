"""Blocks of 256 values, in which each group's scale is a small whole multiple of the block's one fp16 factor."""

import torch
from torch import Tensor

from lowprec.formats.base import Field, Fit, Format, read_fields, to_fp16, write_fields


class Nested(Format):
    block = 256
    multiple_fields: tuple[Field, ...]  # of a group's multiple, from its lowest bits up
    multiple_zero = 0  # what is stored for a multiple of 0
    multiple_range: tuple[int, int]

    @property
    def groups(self) -> int:
        return self.block // self.group

    def read_multiples(self, blocks: Tensor) -> Tensor:
        """int8 [..., blocks, factors, groups]."""
        return (read_fields(self.multiple_fields, blocks, self.groups) - self.multiple_zero).unsqueeze(-2)

    def write_multiples(self, blocks: Tensor, multiples: Tensor) -> None:
        write_fields(self.multiple_fields, blocks, multiples.squeeze(-2) + self.multiple_zero)

    def read_fit(self, data: Tensor) -> Fit:
        factors = self.read_factors(data).float()
        return self.fit_of(self.read_multiples(self.split(data)), factors)

    def write_fit(self, data: Tensor, fit: Fit) -> None:
        assert fit.factors is not None
        self.write_factors(data, fit.factors)
        self.write_multiples(self.split(data), self.whole(in_units(self.by_block(fit), fit.factors)).to(torch.int8))

    def by_block(self, fit: Fit) -> Tensor:
        """The scales and any offsets as [..., blocks, factors, groups]."""
        return torch.stack([part.squeeze(-1).unflatten(-1, (-1, self.groups)) for part in fit.parts], dim=-2)

    def fit_of(self, multiples: Tensor, factors: Tensor) -> Fit:
        scales, *offsets = (part.flatten(-2)[..., None] for part in (multiples * factors[..., None]).unbind(-2))
        return Fit(scales, offsets[0] if offsets else None, factors)

    def whole(self, multiples: Tensor) -> Tensor:
        return multiples.round().clamp_(*self.multiple_range)

    def candidates(self, values: Tensor, importance: Tensor | None) -> list[Fit]:
        largest = self.by_block(Fit(self.largest(values)))
        # The group with the largest scale takes the longer side of the multiples.
        factors = to_fp16(self.largest(largest).squeeze(-1) / (self.peaks[0] * self.multiple_range[0]))
        peaks = self.peaks if importance is None else self.more_peaks
        return [self.fit_of(self.whole(in_units(largest / peak, factors)), factors) for peak in peaks]

    def storable(self, wanted: Tensor, factor: Tensor | None) -> Tensor:
        assert factor is not None
        return self.whole(wanted / torch.where(factor == 0, torch.inf, factor)) * factor


def in_units(parts: Tensor, factors: Tensor) -> Tensor:
    """`parts` [..., factors, groups] over their `factors`; 0 where a factor is."""
    return parts / torch.where(factors == 0, torch.inf, factors)[..., None]
