"""Q4_K: two fp16 factors; six-bit multiples of them for 8 groups' scales and offsets; 256 codes of four bits."""

import torch
from torch import Tensor

from lowprec.formats.base import Field, Fit, to_fp16
from lowprec.formats.nested import Nested, in_units
from lowprec.formats.offsets import fit_line

# The first four groups have a byte each for their scale and offset. The last four keep their two top bits in the
# tops of those bytes, and their low bits in four more.
_FIRST_FOUR, _LAST_FOUR = slice(4, 12), Field(start=12, bits=4, run=4)
_LARGEST_MULTIPLE = 63


class Q4_K(Nested):
    name = "q4_k"
    ggml_type = 12
    block_bytes = 144
    fields: tuple[Field, ...] = (Field(start=16, bits=4, run=32),)
    factors = slice(0, 4)
    has_offset = True
    narrower = "q5_0"
    code_range = (0, 15)
    multiple_range = (0, _LARGEST_MULTIPLE)

    def read_factors(self, data: Tensor) -> Tensor:
        return _negate_second(super().read_factors(data))

    def write_factors(self, data: Tensor, factors: Tensor) -> None:
        super().write_factors(data, _negate_second(factors))

    def read_multiples(self, blocks: Tensor) -> Tensor:
        first, low = blocks[..., _FIRST_FOUR].unflatten(-1, (2, 4)), _LAST_FOUR.read(blocks, 8).unflatten(-1, (2, 4))
        return torch.cat([first & 63, low | (first >> 6 << 4)], dim=-1).view(torch.int8)

    def write_multiples(self, blocks: Tensor, multiples: Tensor) -> None:
        first, last = (half.flatten(-2) for half in multiples.view(torch.uint8).chunk(2, dim=-1))
        blocks[..., _FIRST_FOUR] = first | (last >> 4 << 6)
        _LAST_FOUR.write(blocks, last)

    def candidates(self, values: Tensor, importance: Tensor | None) -> list[Fit]:
        """The multiples on either side of the best scale and the best offset."""
        best = self.by_block(fit_line(values, importance, self.code_range[1], from_zero=True))
        factors = to_fp16(self.largest(best).squeeze(-1) / _LARGEST_MULTIPLE)
        below = in_units(best, factors).floor_()
        corners = below.new_tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
        return [self.fit_of(self.whole(below + corner[:, None]), factors) for corner in corners]


def _negate_second(factors: Tensor) -> Tensor:
    """The file's second factor is of what is subtracted, and ours of an offset that is added."""
    return torch.stack([factors[..., 0], -factors[..., 1]], dim=-1)
