"""Embed texts on the CPU, straight from the stored weights, with fp32 between the layers."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowprec.architectures.encoders import encoder_family
from lowprec.encoders.batch import PackedTexts, Rows
from lowprec.encoders.forward import ForwardPass
from lowprec.encoders.gguf_file import read_encoder
from lowprec.encoders.weights import EncoderWeights
from lowprec.kernels.dispatch import active_library
from lowprec.kernels.joint import JointWeights
from lowprec.kernels.matmul import matmul
from lowprec.kernels.memory import reusing
from lowprec.kernels.panels import Panels
from lowprec.nn.matrix import Matrix
from lowprec.quant import Blocks

_PASS_TOKENS = 2048  # enough to hide Python's share of a pass, and few enough to stay in cache


class _Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def _rows(table: Matrix, ids: Tensor) -> Tensor:
    return table.lookup(ids, torch.float32).float()


def _part(weights: EncoderWeights, name: str) -> Any:
    """What `ForwardPass` takes under that name."""
    weight = weights.tensors[f"{name}.weight"]
    bias = weights.values(f"{name}.bias") if f"{name}.bias" in weights.tensors else None
    if len(weight.shape) == 1:
        return _Norm(weights.values(f"{name}.weight"), bias)
    matrix = Matrix(weight.data, weight.format) if isinstance(weight, Blocks) else Matrix(weight)
    if not name.startswith("blk."):
        return functools.partial(_rows, matrix)
    library = active_library()
    if library and library.has_dot_products and matrix.format:
        panels = JointWeights([matrix.data], [matrix.format]).panels(backward=False)
        return functools.partial(matmul, b=matrix.data, bias=bias, format=matrix.format, int8=True, panels=panels)
    if library:
        return functools.partial(Panels.pack(library, matrix.data, matrix.format).project, library, bias=bias)
    return functools.partial(Matrix(weights.values(f"{name}.weight")).project, bias=bias)


def _passes(lengths: list[int]) -> Iterator[slice]:
    start = tokens = 0
    for index, length in enumerate(lengths):
        if tokens and tokens + length > _PASS_TOKENS:
            yield slice(start, index)
            start, tokens = index, 0
        tokens += length
    yield slice(start, len(lengths))


class Embedder:
    """On the compiled kernels it is batch-invariant: no bit of an embedding depends on other texts, or on threads."""

    def __init__(self, weights: EncoderWeights) -> None:
        self.spec, self.pooling, self.tokenizer = weights.spec, weights.pooling, weights.tokenizer
        self.metadata = weights.metadata
        self._ends: dict[str, Any] = {}
        self._layers: list[dict[str, Any]] = [{} for _ in range(self.spec.layers)]
        for name in encoder_family(self.spec.family).paths(self.spec.layers):
            if name.startswith("blk."):
                _, index, role = name.split(".")
                self._layers[int(index)][role] = _part(weights, name)
            else:
                self._ends[name] = _part(weights, name)

    @classmethod
    def open(cls, path: Path, dtype: torch.dtype | None = None) -> "Embedder":
        """A GGUF file, or a folder, whose weights are then held in `dtype`."""
        return cls(EncoderWeights.from_folder(path, dtype) if path.is_dir() else read_encoder(path))

    def embed(self, texts: Rows, types: Rows | None = None, prompt_lengths: Sequence[int] | None = None) -> np.ndarray:
        """float32 [texts, width], given each text's token ids as `PackedTexts.of` takes them."""
        if not texts:
            return np.empty((0, self.spec.width), np.float32)
        everything = PackedTexts.of(texts, types, prompt_lengths)
        everything.check(self.spec)  # before any of the work
        out = np.empty((len(texts), self.spec.width), np.float32)
        with torch.inference_mode(), reusing():
            for span in _passes(everything.lengths.tolist()):
                out[span] = self._embed(everything[span]).numpy()
        return out

    def _embed(self, texts: PackedTexts) -> Tensor:
        packed = ForwardPass(self.spec, texts, torch.device("cpu"))
        x = packed.embed(self._ends)
        for index, parts in enumerate(self._layers):
            x = packed.layer(index, parts, x)
        return self.pooling(packed.finish(self._ends, x), texts)
