"""A GGUF file as transformers would have the model: its config, its tokenizer, and its tensors by their stock names."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoConfig, GenerationConfig

from lowprec.formats import FLOATS
from lowprec.gguf.presets import read_sampling
from lowprec.gguf.read import GgufModel
from lowprec.gguf.vocabulary import SUPPRESSED_KEY, read_stop_tokens, read_tokenizer
from lowprec.models.reading import reading
from lowprec.models.skeleton import Layout
from lowprec.models.stored import StoredWeights
from lowprec.notices import notice
from lowprec.quant import Blocks

_EXPANDED_BYTES = 2


def describe_gguf(name: str, file: GgufModel) -> tuple[Any, Any, Any]:
    """The config, the tokenizer and the generation config."""
    tokenizer = read_tokenizer(name, file.metadata)
    if len(tokenizer) > file.values["vocab_size"]:
        raise ValueError("it has more tokens than embeddings")
    first, padding = tokenizer.bos_token_id, tokenizer.pad_token_id
    tokens = {"bos_token_id": first, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    config = AutoConfig.for_model(file.family.model_type, **tokens, **file.values)
    config.name_or_path = name
    stops = read_stop_tokens(file.metadata) or None
    generation = GenerationConfig(
        bos_token_id=first, eos_token_id=stops, pad_token_id=padding, **read_sampling(file.metadata)
    )
    generation.suppress_tokens = file.metadata.get(SUPPRESSED_KEY)
    return config, tokenizer, generation


class GgufWeights(StoredWeights):
    """A file's tensors, checked against the model that its metadata describes."""

    def __init__(self, file: GgufModel, layout: Layout) -> None:
        self._file, self._layout = file, layout
        self._keys = {name: file.family.tensor_name(name) for name in layout.shapes}
        file.match({key: layout.shape_by_output(name) for name, key in self._keys.items()})
        formats = {name: file.format_of(key) for name, key in self._keys.items() if layout.is_quantizable(name)}
        self.formats = {name: format for name, format in formats.items() if format}
        self.block_formats = sorted(set(file.formats.values()) - FLOATS.keys())
        if expanded := [name for name, key in self._keys.items() if file.is_expanded(key) and name in formats]:
            types = sorted({type for name in expanded for type in file.types_of(self._keys[name])})
            size = _EXPANDED_BYTES * sum(math.prod(layout.shapes[name]) for name in expanded)
            notice(
                f"{len(expanded)} of the matrices in {file.path} are {', '.join(types)} blocks that this model "
                f"reorders or joins with others. They are expanded as they load, to {size / 1e6:,.0f} MB in 16 bits."
            )

    def files(self) -> list[Path]:
        return self._file.paths

    def reader(self, blocks: bool) -> Callable[[str], Tensor | Blocks]:
        def read(name: str) -> Tensor | Blocks:
            key = self._keys[name]
            with reading(self._file.path):
                weight = self._file.read(key, blocks and name in self.formats)
            if isinstance(weight, Blocks):
                return weight
            return self._layout.as_stored(name, self._file.family.as_used(key, weight, back=True)).contiguous()

        return read
