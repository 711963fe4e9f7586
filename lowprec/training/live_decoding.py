"""Decode with the weights that a model in training has now."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from lowprec.decoding.backends import as_backend, load_for_decoding
from lowprec.decoding.backends.base import Backend, WeightReader
from lowprec.decoding.backends.cpu import CpuBackend
from lowprec.models.stored import StoredWeights
from lowprec.optim.shards import whole
from lowprec.quant import Blocks, quantize
from lowprec.trainable.base import Trainable
from lowprec.trainable.blueprint import Blueprint, stored_tensors
from lowprec.trainable.saving import Merge, trained_adapter


@dataclasses.dataclass
class _HeldWeights(StoredWeights):
    """A source's weights, where they are in memory and in no file."""

    read: WeightReader

    def files(self) -> list[Path]:
        return []

    def reader(self, blocks: bool) -> Callable[[str], Tensor | Blocks]:
        return self.read


@dataclasses.dataclass
class LiveDecoding:
    blueprint: Blueprint
    device: torch.device
    dtype: torch.dtype
    is_sharded: bool

    @property
    def _decodes_a_copy(self) -> bool:
        """A sharded model would gather every weight for each token, and the CPU's own decoder is several times faster.

        QLoRA is chosen to save memory, so it answers as it is.
        """
        blueprint = self.blueprint
        has_own_decoder = CpuBackend.suits(self.device, self.dtype) and CpuBackend.covers(blueprint.source)
        return self.is_sharded or (has_own_decoder and not (blueprint.lora and blueprint.formats))

    def memory_bytes(self, cached_tokens: int) -> int:
        """Beside the trained model: the decoder's weights and its cache."""
        source = self.blueprint.source
        values = (source.parameter_count if self._decodes_a_copy else 0) + cached_tokens * source.size.kept_for_decoding
        return self.dtype.itemsize * values

    def _reader(self, model: Trainable) -> WeightReader:
        """One tensor at a time, so that no merged or gathered copy of them all exists."""
        blueprint, tensors = self.blueprint, stored_tensors(model.model)
        merge = Merge(model, blueprint, trained_adapter(model, blueprint), self.dtype) if blueprint.lora else None

        def read(name: str) -> Tensor | Blocks:
            weight = whole(tensors[name])
            if merge:
                return merge.of(name, weight)
            if name in blueprint.formats:  # QAT answers with the blocks that it will be saved as
                return quantize(blueprint.source.layout.by_output(name, weight), blueprint.formats[name])
            return weight

        return read

    @torch.no_grad()
    def backend(self, model: Trainable, earlier: Backend | None = None) -> Backend:
        """Every rank must call it. An `earlier` result takes the new weights in place of its own."""
        if not self._decodes_a_copy:
            return as_backend(model.eval().model)
        if earlier:
            earlier.take_weights(self._reader(model))
            return earlier
        held = _HeldWeights(self._reader(model))
        source = dataclasses.replace(self.blueprint.source, stored=held, adapter=None)
        return load_for_decoding(source, self.device, self.dtype)
