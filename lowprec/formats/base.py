"""What every block format has: a byte layout, a set of levels, and a way to fit them to some values.

A block is a run of a matrix row. It is made of groups, and a value is `level(code) * scale + offset`, with the scale
and offset of its group. Values and codes are shaped [..., groups, group], and scales and offsets [..., groups, 1].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Field:
    """Where a block keeps `bits` bits of every code, from byte `start` on.

    `run` codes lie in the lowest bits of `run` bytes, the next `run` codes in the bits above those, and so on until
    the bytes are full. Then the next `run` bytes begin.
    """

    start: int
    bits: int
    run: int

    def span(self, codes: int) -> slice:
        return slice(self.start, self.start + codes * self.bits // 8)

    def read(self, blocks: Tensor, codes: int) -> Tensor:
        stored = blocks[..., self.span(codes)]
        if self.bits == 8:
            return stored
        runs = stored.unflatten(-1, (stored.shape[-1] // self.run, self.run))
        parts = [(runs >> shift) & (2**self.bits - 1) for shift in range(0, 8, self.bits)]
        return torch.cat(parts, dim=-1).flatten(-2)

    def write(self, blocks: Tensor, codes: Tensor) -> None:
        """Store the lowest bits of uint8 `codes`."""
        count, per_byte = codes.shape[-1], 8 // self.bits
        runs = (codes & (2**self.bits - 1)).unflatten(-1, (count // (per_byte * self.run), per_byte, self.run))
        packed, *higher = runs.unbind(-2)
        for place, part in enumerate(higher, 1):
            packed = packed | (part << (place * self.bits))
        blocks[..., self.span(count)] = packed.flatten(-2)


def read_fields(fields: Sequence[Field], blocks: Tensor, count: int) -> Tensor:
    """The `count` int8 numbers of each block, whose bits lie in `fields` from the lowest up."""
    lowest, *higher = fields
    numbers, shift = lowest.read(blocks, count), lowest.bits
    for field in higher:
        numbers = numbers | (field.read(blocks, count) << shift)
        shift += field.bits
    return numbers.view(torch.int8)


def write_fields(fields: Sequence[Field], blocks: Tensor, numbers: Tensor) -> None:
    """The reverse of `read_fields`."""
    remaining = numbers.view(torch.uint8)
    for field in fields:
        field.write(blocks, remaining)
        remaining = remaining >> field.bits if field is not fields[-1] else remaining


class Fit(NamedTuple):
    """Each group's scale and, in a format that has them, its offset: fp32 values that the format can store."""

    scales: Tensor
    offsets: Tensor | None = None
    factors: Tensor | None = None  # in a nested format, what those are whole multiples of: [..., blocks, 1 or 2]

    @property
    def parts(self) -> list[Tensor]:
        """The scales, and any offsets."""
        return [self.scales] if self.offsets is None else [self.scales, self.offsets]

    def values(self, levels: Tensor) -> Tensor:
        """What fp32 `levels` stand for. They are overwritten."""
        levels.mul_(self.scales)
        return levels if self.offsets is None else levels.add_(self.offsets)


class Format:
    """A subclass sets the attributes. The methods suit evenly spaced levels, with one fp16 scale a block."""

    name: str
    ggml_type: int  # its number in a GGUF file, and in the CPU kernels
    block_bytes: int
    fields: tuple[Field, ...]  # of a code, from its lowest bits up
    block = 32  # values
    group = 32  # values that share a scale
    factors = slice(0, 2)  # the bytes, at either end of a block, of the fp16 numbers that multiply all else in it
    has_offset = False
    narrower: str | None = None  # the format that llama.cpp takes instead for rows that are not whole blocks
    zero = 0  # the code whose level is 0
    code_range: tuple[int, int]
    table: tuple[int, ...] | None = None  # each code's level, where they are not evenly spaced
    # The levels on which a group's largest value is tried: in rounding to nearest, and in a thorough search.
    peaks: tuple[float, ...]
    more_peaks: tuple[float, ...]

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block

    def row_bytes(self, width: int) -> int:
        return width // self.block * self.block_bytes

    def width(self, row_bytes: int) -> int:
        return row_bytes // self.block_bytes * self.block

    def levels(self, codes: Tensor) -> Tensor:
        """The fp32 levels of int8 `codes`."""
        return (codes - self.zero if self.zero else codes).float()

    def code_of(self, level: Tensor) -> Tensor:
        """The int8 code nearest to each `level`, which may be overwritten."""
        lowest, highest = (code - self.zero for code in self.code_range)
        codes = level.round_().clamp_(lowest, highest).to(torch.int8)
        return codes.add_(self.zero) if self.zero else codes

    def nearest(self, values: Tensor, fit: Fit) -> Tensor:
        """The code that comes nearest to each of `values`."""
        centred = values if fit.offsets is None else values - fit.offsets
        return self.code_of(centred / torch.where(fit.scales == 0, torch.inf, fit.scales))

    def fit(self, values: Tensor, importance: Tensor | None = None) -> Fit:
        """The candidate with the least squared error in each group. `importance` weights it, and widens the search."""
        candidates = self.candidates(values, importance)
        if len(candidates) == 1:
            return candidates[0]
        errors = []
        for fit in candidates:
            error = fit.values(self.levels(self.nearest(values, fit))).sub_(values).square_()
            errors.append((error if importance is None else error.mul_(importance)).sum(-1))
        best = torch.stack(errors, dim=-1).argmin(-1, keepdim=True)
        scales = torch.cat([fit.scales for fit in candidates], dim=-1).gather(-1, best)
        offsets = [fit.offsets for fit in candidates if fit.offsets is not None]
        return Fit(scales, torch.cat(offsets, dim=-1).gather(-1, best) if offsets else None, candidates[0].factors)

    def candidates(self, values: Tensor, importance: Tensor | None) -> list[Fit]:
        """Fits that the format can store. Those of a nested format share their factors."""
        largest = self.largest(values)
        return [Fit(to_fp16(largest / peak)) for peak in (self.peaks if importance is None else self.more_peaks)]

    def storable(self, wanted: Tensor, factor: Tensor | None) -> Tensor:
        """The scale or offset nearest to `wanted`, in a block that has this `factor` for them."""
        return wanted.half().float()

    def largest(self, values: Tensor) -> Tensor:
        """Each group's value farthest from zero. Its sign goes into the scale, so it can take the longer side."""
        low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
        return torch.where(high > -low, high, low)

    def split(self, data: Tensor) -> Tensor:
        """uint8 [..., row_bytes] as [..., blocks, block_bytes]."""
        return data.unflatten(-1, (data.shape[-1] // self.block_bytes, self.block_bytes))

    def read_factors(self, data: Tensor) -> Tensor:
        """The fp16 factors [..., blocks, factors] of uint8 [..., row_bytes]."""
        return self.split(data)[..., self.factors].contiguous().view(torch.float16)

    def write_factors(self, data: Tensor, factors: Tensor) -> None:
        halves = slice(self.factors.start // 2, self.factors.stop // 2)
        self.split(data).view(torch.float16)[..., halves] = factors

    def read_fit(self, data: Tensor) -> Fit:
        """From a scale and, if a second factor follows it, an offset."""
        return Fit(*self.read_factors(data).float().split(1, dim=-1))

    def write_fit(self, data: Tensor, fit: Fit) -> None:
        self.write_factors(data, torch.cat(fit.parts, dim=-1))

    def pack(self, fit: Fit, codes: Tensor) -> Tensor:
        """The bytes [rows, row_bytes] of a matrix."""
        rows, width = len(codes), codes.shape[1] * self.group
        data = codes.new_empty(rows, self.row_bytes(width), dtype=torch.uint8)
        write_fields(self.fields, self.split(data), codes.reshape(rows, width // self.block, self.block))
        self.write_fit(data, fit)
        return data

    def unpack(self, data: Tensor) -> tuple[Fit, Tensor]:
        """The fit and the int8 codes of uint8 [..., row_bytes]."""
        codes = read_fields(self.fields, self.split(data), self.block)
        groups = self.width(data.shape[-1]) // self.group
        return self.read_fit(data), codes.reshape(*data.shape[:-1], groups, self.group)

    def decode(self, data: Tensor) -> Tensor:
        """The fp32 values [..., width] of uint8 [..., row_bytes]."""
        fit, codes = self.unpack(data)
        return fit.values(self.levels(codes)).flatten(-2)


def to_fp16(scales: Tensor) -> Tensor:
    """`scales` as fp16 stores them.

    The coarsest subnormals go toward zero, so that the largest value still takes the outermost level, and quantizing
    a second time finds the same scale.
    """
    coarse, subnormal_steps = scales.abs() < 2**-16, 2**24
    return torch.where(coarse, (scales * subnormal_steps).trunc() / subnormal_steps, scales.half().float())
