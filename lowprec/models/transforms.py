"""Changes to a model's modules, made before its weights are read: block formats and LoRA."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.errors import ConfigError
from lowprec.kernels.blocks import BLOCK, BLOCK_BYTES
from lowprec.nn.lora import LoraLinear
from lowprec.nn.quantized import QuantizedEmbedding, QuantizedLinear
from lowprec.patching.kinds import embedding_scale, is_linear, is_transposed, matrix_of
from lowprec.quant.blocks import BLOCK_FORMATS, parse_format


@dataclass
class LoraConfig:
    rank: int = 8
    alpha: float | None = None  # twice the rank
    dropout: float = 0.0
    targets: list[str] | None = None  # all linear layers but the head
    base_format: str | None = None

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise ConfigError(f"lora.rank must be at least 1, not {self.rank}.")
        if self.alpha is not None and not 0 < self.alpha < math.inf:
            raise ConfigError(f"lora.alpha must be above 0, not {self.alpha}.")
        if not 0 <= self.dropout < 1:
            raise ConfigError(f"lora.dropout must be at least 0 and below 1, not {self.dropout}.")
        if self.base_format is not None:
            self.base_format = parse_format(self.base_format, BLOCK_FORMATS)

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


def _inner_linears(model: Any) -> dict[str, Any]:
    head = model.get_output_embeddings()
    return {name: module for name, module in model.named_modules() if module is not head and is_linear(module)}


def lora_targets(model: Any, wanted: list[str] | None) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of each layer of a stock model that `wanted` names by its last parts."""
    linears = _inner_linears(model)
    chosen = set(linears) if wanted is None or wanted == ["all-linear"] else set()
    for target in () if chosen else wanted or [""]:
        if not (found := {name for name in linears if f".{name}".endswith(f".{target}")}):
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
            raise ConfigError(f"lora.targets: this model has no linear layer {target!r} to adapt. It has: {kinds}.")
        chosen |= found
    return {name: tuple(matrix_of(layer).data.shape) for name, layer in linears.items() if name in chosen}  # type: ignore[misc]


def _quantizable_layers(model: Any) -> Iterator[tuple[str, Any]]:
    embedding = model.get_input_embeddings()
    for name, module in model.named_modules():
        if is_linear(module) or (module is embedding and embedding_scale(module) is not None):
            yield name, module


def default_grids(model: Any, format: str) -> dict[str, str]:
    """The block format of each weight that can take one: Q8_0 for the embedding and head, as in a GGUF file."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    layers = dict(_quantizable_layers(model))
    formats: dict[str, str] = {}
    owners: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners.setdefault(id(parameter), []).append(name)
    for names in owners.values():
        modules = [layers.get(name.removesuffix(".weight")) for name in names]
        # A tied weight becomes blocks only if every layer that shares it can read them.
        if all(module is not None for module in modules) and matrix_of(modules[0]).data.shape[1] % BLOCK == 0:
            formats[names[0]] = "q8_0" if modules[0] in ends else format
    return formats


def quantize_layers(model: Any, formats: dict[str, str], dtype: torch.dtype, frozen: bool) -> None:
    """Make the layers whose weights `formats` names compute with blocks, which they either store or round to."""
    weights: dict[int, tuple[nn.Parameter, str]] = {}
    for name, module in list(_quantizable_layers(model)):
        weight = module.weight
        if id(weight) not in weights and (format := formats.get(f"{name}.weight")):
            rows, columns = matrix_of(module).data.shape
            blocks = torch.empty(rows, columns // BLOCK * BLOCK_BYTES[format], dtype=torch.uint8, device="meta")
            weights[id(weight)] = nn.Parameter(blocks, requires_grad=False) if frozen else weight, format
        if id(weight) in weights:
            weight, format = weights[id(weight)]
            if (scale := embedding_scale(module)) is not None:
                model.set_submodule(name, QuantizedEmbedding(weight, format, dtype, scale, module.padding_idx))
            else:
                model.set_submodule(name, QuantizedLinear(weight, module.bias, format, is_transposed(module)))


def add_lora(model: Any, targets: dict[str, tuple[int, int]], lora: LoraConfig, dtype: torch.dtype) -> None:
    model.requires_grad_(False)
    for name, (outputs, inputs) in targets.items():
        down, up = (
            torch.empty(shape, dtype=dtype, device="meta") for shape in ((lora.rank, inputs), (outputs, lora.rank))
        )
        model.set_submodule(name, LoraLinear(model.get_submodule(name), matrix_of, down, up, lora.scale, lora.dropout))


def initial_lora(targets: dict[str, tuple[int, int]], rank: int, seed: int) -> dict[str, Tensor]:
    """As PEFT starts them: `up` is zero, so that training begins from the base model."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (outputs, inputs) in targets.items():
        tensors[f"{name}.down"] = torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        tensors[f"{name}.up"] = torch.zeros(outputs, rank)
    return tensors
