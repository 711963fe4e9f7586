"""A weight matrix laid out for decoding: in panels of rows, so that a vector holds the same place of several rows.

Floats lie as [panel, input, row]. Blocks keep their bytes: their fp16 factors as [panel, block, factor, row],
and the rest as [panel, block, cell, row], a cell being four bytes. cpu/src/panels.h reads them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lowprec.formats import block_format
from lowprec.kernels.cpu.library import DTYPE_CODES, Library
from lowprec.kernels.dispatch import require
from lowprec.kernels.memory import empty

_CHUNK_BYTES = 1 << 20  # reordered at a time, which stays in cache


def panel_rows(library: Library) -> int:
    library.call("panel_rows", rows := torch.empty((), dtype=torch.int64, device="cpu"))
    return int(rows)


@dataclass(frozen=True, eq=False)
class Panels:
    codes: Tensor
    factors: Tensor | None
    type: int
    rows: int
    depth: int
    count: int  # of matrices, in a stack of experts

    @classmethod
    def pack(cls, library: Library, data: Tensor, format: str | None = None, count: int = 1) -> "Panels":
        """From a row for each output of each of `count` matrices: floats, or the bytes of `format`."""
        dtypes = (torch.uint8,) if format else DTYPE_CODES
        require(data.is_cpu and data.ndim == 2 and data.dtype in dtypes, f"Cannot decode with {data.dtype} weights")
        height, stack = panel_rows(library), data.unflatten(0, (count, -1))
        rows, length = stack.shape[1:]
        if format is None:
            return cls(_interleave(stack, height, data.dtype), None, DTYPE_CODES[data.dtype], rows, length, count)
        traits = block_format(format)
        halves = traits.split(stack).view(torch.int16)
        first, end = traits.factors.start // 2, traits.factors.stop // 2
        end += (halves.shape[-1] - (end - first)) % 2  # two bytes that would not fill a cell go with the factors
        body = halves[..., end:] if first == 0 else halves[..., :first]
        cells, factors = (
            _interleave(body, height, torch.int32),
            _interleave(halves[..., first:end], height, torch.int16),
        )
        return cls(cells, factors, traits.ggml_type, rows, traits.width(length), count)

    def project(self, library: Library, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ matrix.T + bias` in fp32, on the library that packed it. It is batch-invariant."""
        require(self.count == 1 and x.shape[1:] == (self.depth,), "The input must have the matrix's depth")
        require(bias is None or (bias.shape == (self.rows,) and bias.is_contiguous()), "The bias must match the matrix")
        require(all(each.is_cpu and each.dtype == torch.float32 for each in (x, bias) if each is not None), "Use fp32")
        out, matrix = empty(x, (len(x), self.rows)), (self.codes, self.factors, self.type, self.rows, self.depth)
        library.call("project", *matrix, x.contiguous(), len(x), bias, out)
        return out


def _interleave(stack: Tensor, height: int, cell: torch.dtype) -> Tensor:
    """[matrix, panel, cell, row] from [matrix, row, ...]. Each matrix's last panel is filled up with zeros."""
    count, rows = stack.shape[:2]
    row_bytes = stack[0, 0].numel() * stack.element_size()
    out = stack.new_empty(count, -(-rows // height), row_bytes // cell.itemsize, height, dtype=cell)
    step = max(1, _CHUNK_BYTES // (height * row_bytes))
    for matrix, its_panels in zip(stack, out, strict=True):
        for panels, part in zip(its_panels.split(step), matrix.split(step * height), strict=True):
            whole = stack.new_zeros(len(panels) * height, *stack.shape[2:])
            whole[: len(part)] = part
            panels.copy_(whole.flatten(1).view(cell).unflatten(0, (-1, height)).mT)
    return out
