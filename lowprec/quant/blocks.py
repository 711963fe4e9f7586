"""A quantized matrix, and the names of the formats."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowprec.errors import ConfigError
from lowprec.kernels.blocks import BLOCK, BLOCK_BYTES, block_scales, decode

BLOCK_FORMATS = ("q4_0", "iq4_nl", "q8_0")
FORMATS = (*BLOCK_FORMATS, "bf16", "f16")


def parse_format(text: str, allowed: Sequence[str] = FORMATS) -> str:
    """The canonical name of a format typed in any letter case; `fp16` is `f16`."""
    name = str(text).strip().lower()
    name = "f16" if name == "fp16" else name
    if name not in allowed:
        raise ConfigError(f"Unsupported format {text!r}. Use one of: {', '.join(allowed)}.")
    return name


@dataclass(frozen=True, eq=False)
class Blocks:
    """A matrix in GGUF's byte layout: `data` is uint8 [rows, row_bytes], with a row for each output."""

    format: str
    data: Tensor

    def __post_init__(self) -> None:
        size = BLOCK_BYTES.get(self.format)
        if size is None or self.data.dtype != torch.uint8 or self.data.ndim != 2 or self.data.shape[1] % size:
            raise ValueError(f"{self.data.dtype} {tuple(self.data.shape)} is not rows of {self.format} blocks")

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[0], self.data.shape[1] // BLOCK_BYTES[self.format] * BLOCK

    @property
    def scales(self) -> Tensor:
        return block_scales(self.data, self.format)

    def __getitem__(self, rows: slice | Tensor) -> "Blocks":
        return Blocks(self.format, self.data[rows])


def chunk_factor(device: torch.device) -> int:
    """How many times a CPU's chunk, which is sized for its cache, to take. A GPU pays for each launch instead."""
    return 1 if device.type == "cpu" else 32


def row_chunks(shape: Sequence[int], device: torch.device, elements: int = 1 << 19) -> Iterator[slice]:
    """Runs of rows of about `elements` values on a CPU, which keep temporaries small."""
    rows, columns = shape
    step = max(1, elements * chunk_factor(device) // max(1, columns))
    return (slice(start, start + step) for start in range(0, rows, step))


def dequantize(blocks: Blocks, dtype: torch.dtype = torch.float32) -> Tensor:
    """The matrix [outputs, inputs] that `blocks` holds."""
    out = torch.empty(blocks.shape, dtype=dtype, device=blocks.data.device)
    for rows in row_chunks(blocks.shape, out.device):
        out[rows] = decode(blocks.data[rows], blocks.format, dtype)
    return out
