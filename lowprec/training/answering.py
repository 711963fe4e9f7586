"""Score a model's answers while it trains."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.backends.cpu import CpuBackend
from lowprec.distributed.world import World
from lowprec.models.assemble import Blueprint
from lowprec.models.causal_lm import CausalLM
from lowprec.models.save import Merge, own_weights, trained_adapter
from lowprec.quant import Blocks, quantize
from lowprec.scoring import Scorer, Scores


@dataclasses.dataclass
class _HeldWeights:
    """A source's weights, where they are in memory and in no file."""

    tensors: dict[str, Tensor | Blocks]

    def files(self) -> list[Path]:
        return []

    def reader(self, blocks: bool) -> Callable[[str], Tensor | Blocks]:
        return self.tensors.__getitem__


@dataclasses.dataclass
class Answering:
    """A run's scorer, and the way in which its model answers."""

    scorer: Scorer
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

    @property
    def memory_bytes(self) -> int:
        """Beside the trained model: the decoder's cache, its weights, and those that are merged or gathered for it."""
        source = self.blueprint.source
        copies = self._decodes_a_copy * (2 if self.blueprint.lora or self.is_sharded else 1)
        cache = self.scorer.cached_tokens * source.size.kept_for_decoding
        return self.dtype.itemsize * (copies * source.parameter_count + cache)

    def _decodable(self, model: CausalLM) -> Any:
        if not self._decodes_a_copy:
            return model.eval().model
        blueprint = self.blueprint
        weights: dict[str, Any]
        if blueprint.lora:
            weights = dict(Merge(model, blueprint, trained_adapter(model, blueprint), self.dtype))
        else:
            weights = dict(own_weights(model, blueprint))
        source = dataclasses.replace(blueprint.source, stored=_HeldWeights(weights), adapter=None)
        if blueprint.qat_format:  # it is scored on the blocks that it will be saved as
            for name, format in blueprint.formats.items():
                weights[name] = quantize(source.layout.by_output(name, weights[name]), format)
        return load_for_decoding(source, self.device, self.dtype)

    @torch.no_grad()
    def scores(self, model: CausalLM, world: World) -> Scores:
        """Every rank answers its share, and each gets the scores of rank 0, so that all decide alike."""
        own = list(self.scorer.answers(self._decodable(model), slice(world.rank, None, world.size)))
        shares = world.gather(own)
        count = sum(map(len, shares))
        return world.broadcast(self.scorer.judge(shares[row % world.size][row // world.size] for row in range(count)))
