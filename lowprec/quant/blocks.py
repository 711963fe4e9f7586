"""A quantized matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowprec.errors import RunError
from lowprec.formats import FORMATS
from lowprec.kernels.blocks import decode
from lowprec.precision.kinds import kind_of


@dataclass(frozen=True, eq=False)
class Blocks:
    """A matrix in GGUF's byte layout: `data` is uint8 [rows, row_bytes], with a row for each output."""

    format: str
    data: Tensor

    def __post_init__(self) -> None:
        rows_of_bytes = self.data.dtype == torch.uint8 and self.data.ndim == 2
        if not (
            self.format in FORMATS and rows_of_bytes and self.data.shape[1] % FORMATS[self.format].block_bytes == 0
        ):
            raise ValueError(f"{self.data.dtype} {tuple(self.data.shape)} is not rows of {self.format} blocks")

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[0], FORMATS[self.format].width(self.data.shape[1])

    @property
    def scales(self) -> Tensor:
        """The fp16 numbers [rows, blocks, count] that multiply all else in each block."""
        return FORMATS[self.format].read_factors(self.data)

    def checked(self) -> "Blocks":
        """Itself, unless it was rounded from values that the format cannot hold."""
        if not self.scales.isfinite().all():
            raise RunError(
                f"A weight is NaN, infinite or too large for {self.format}. Check the model that it came from."
            )
        return self

    def __getitem__(self, rows: slice | Tensor) -> "Blocks":
        return Blocks(self.format, self.data[rows])


def row_chunks(shape: Sequence[int], device: torch.device, elements: int = 1 << 19) -> Iterator[slice]:
    """Runs of rows of about `elements` values on a CPU, which keep temporaries small."""
    rows, columns = shape
    step = max(1, elements * kind_of(device).chunk_factor // max(1, columns))
    return (slice(start, start + step) for start in range(0, rows, step))


def dequantize(blocks: Blocks, dtype: torch.dtype = torch.float32) -> Tensor:
    """The matrix [outputs, inputs] that `blocks` holds."""
    out = torch.empty(blocks.shape, dtype=dtype, device=blocks.data.device)
    for rows in row_chunks(blocks.shape, out.device):
        out[rows] = decode(blocks.data[rows], blocks.format, dtype)
    return out
