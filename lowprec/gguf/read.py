"""The model in a GGUF file: its family, its config and its tensors, with no help from transformers."""

import math
from pathlib import Path

import gguf
import torch
from torch import Tensor

from lowprec.errors import ConfigError
from lowprec.formats import FLOATS, FORMATS
from lowprec.gguf.container import Container
from lowprec.gguf.metadata import read_model
from lowprec.gguf.rope import ROPE_TENSORS
from lowprec.quant import Blocks, dequantize
from lowprec.quant.blocks import row_chunks


class GgufModel:
    """Tensors go by their names in the file. A damaged file raises ValueError."""

    def __init__(self, name: str, path: Path) -> None:
        self.path, self._file = path, Container(path)
        self.metadata = self._file.metadata
        if self.metadata.get("split.count", 1) > 1:
            raise ConfigError(f"{path} is one part of a split GGUF. Join them with `llama-gguf-split --merge`.")
        tensors = {key: info for key, info in self._file.tensors.items() if key not in ROPE_TENSORS}
        self.shapes = {key: info.shape for key, info in tensors.items()}
        self.formats = {key: info.type.name.lower() for key, info in tensors.items()}
        rope = {key: self._values(key) for key in ROPE_TENSORS if key in self._file.tensors}
        self.family, self.values = read_model(name, self.metadata, self.shapes, rope)

    def holds_blocks(self, key: str) -> bool:
        """Whether a tensor is a matrix that our kernels multiply by as it is."""
        return self.formats[key] in FORMATS and len(self.shapes[key]) == 2

    def read(self, key: str, blocks: bool) -> Tensor | Blocks:
        """A tensor with its rows in transformers' order. With `blocks`, one that `holds_blocks` stays undecoded."""
        undecoded = blocks and self.holds_blocks(key)
        stored = torch.from_numpy(self._file.read(key)) if undecoded else self._values(key)
        rows = self.family.in_file_order(key, stored, self.values, back=True)
        weight = Blocks(self.formats[key], rows) if undecoded else rows
        extremes = (weight.scales if isinstance(weight, Blocks) else weight).aminmax()
        if not all(map(math.isfinite, extremes)):
            raise ValueError(f"{key} holds NaN or infinity")
        return weight

    def _values(self, key: str) -> Tensor:
        """A tensor in its stored float dtype, or decoded to fp32."""
        info, data = self._file.tensors[key], self._file.read(key)
        format = info.type.name.lower()
        if format in FLOATS:
            return torch.from_numpy(data).view(FLOATS[format]).view(info.shape)
        if format in FORMATS:
            return dequantize(Blocks(format, torch.from_numpy(data))).view(info.shape)
        values = torch.empty(len(data), info.shape[-1])
        for rows in row_chunks(values.shape, values.device):
            values[rows] = torch.from_numpy(gguf.dequantize(data[rows], info.type))
        return values.view(info.shape)
