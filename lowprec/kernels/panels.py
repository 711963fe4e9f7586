"""A weight matrix laid out for decoding: in panels of rows, so that a vector holds the same place of several rows.

16-bit values lie as [panel, input, row]. Blocks keep their bytes: their fp16 factors as [panel, block, factor, row],
and the rest as [panel, block, cell, row], a cell being four bytes. cpu/src/panels.h reads them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lowprec.formats import block_format
from lowprec.kernels.cpu.library import DTYPE_CODES, Library
from lowprec.kernels.dispatch import require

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

    @classmethod
    def pack(cls, library: Library, data: Tensor, format: str | None = None) -> "Panels":
        """From a row for each output: 16-bit values, or the bytes of `format`."""
        dtypes = (torch.uint8,) if format else (torch.bfloat16, torch.float16)
        require(data.is_cpu and data.ndim == 2 and data.dtype in dtypes, f"Cannot decode with {data.dtype} weights")
        height, (rows, length) = panel_rows(library), data.shape
        if format is None:
            return cls(_interleave(data, height), None, DTYPE_CODES[data.dtype], rows, length)
        traits = block_format(format)
        halves = traits.split(data).view(torch.int16)
        first, end = traits.factors.start // 2, traits.factors.stop // 2
        body = halves[..., end:] if first == 0 else halves[..., :first]
        cells, factors = _interleave(body, height, torch.int32), _interleave(halves[..., first:end], height)
        return cls(cells, factors, traits.ggml_type, rows, traits.width(length))


def _interleave(rows: Tensor, height: int, cell: torch.dtype = torch.int16) -> Tensor:
    """[panel, cell, row] from [row, ...]. The last panel is filled up with zeros."""
    row_bytes = rows[0].numel() * rows.element_size()
    out = rows.new_empty(-(-len(rows) // height), row_bytes // cell.itemsize, height, dtype=cell)
    step = max(1, _CHUNK_BYTES // (height * row_bytes))
    for panels, part in zip(out.split(step), rows.split(step * height), strict=True):
        whole = rows.new_zeros(len(panels) * height, *rows.shape[1:])
        whole[: len(part)] = part
        panels.copy_(whole.flatten(1).view(cell).unflatten(0, (-1, height)).mT)
    return out
