"""Open a GGUF file as a model."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import GenerationConfig

from lowprec.errors import ConfigError
from lowprec.formats import FLOATS, FORMATS
from lowprec.gguf.architectures import ARCHITECTURES
from lowprec.gguf.container import Container
from lowprec.gguf.metadata import ROPE_TENSORS, read_config
from lowprec.gguf.vocabulary import read_stop_tokens, read_tokenizer
from lowprec.models.folder import reading
from lowprec.models.skeleton import Layout, build_skeleton
from lowprec.models.source import ModelSource
from lowprec.notices import notice
from lowprec.quant import Blocks, dequantize
from lowprec.quant.blocks import row_chunks


def open_gguf(name: str, path: Path) -> ModelSource:
    with reading(path):
        file = Container(path)
        if file.metadata.get("split.count", 1) > 1:
            raise ConfigError(f"{path} is one part of a split GGUF. Join them with `llama-gguf-split --merge`.")
        shapes = {key: info.shape for key, info in file.tensors.items()}
        rope = {key: _values(file, key) for key in ROPE_TENSORS if key in shapes}
        config = read_config(name, file.metadata, shapes, rope)
        tokenizer = read_tokenizer(name, file.metadata)
        if len(tokenizer) > config.vocab_size:
            raise ValueError("it has more tokens than embeddings")
        ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": read_stop_tokens(file.metadata) or None}
        config.update(ids | {"eos_token_id": tokenizer.eos_token_id})
        layout = Layout(build_skeleton(config, torch.float32))
        stored = GgufWeights(file, config, layout)
        generation_config = GenerationConfig(**ids, pad_token_id=tokenizer.pad_token_id)
    if others := [format.upper() for format in stored.block_formats if format not in FORMATS]:
        notice(f"{path} holds {', '.join(others)} blocks, which are expanded to floating point as they load.")
    return ModelSource(name, config, tokenizer, generation_config, layout, stored)


def _values(file: Container, name: str) -> Tensor:
    """A tensor in its stored float dtype, or decoded to fp32."""
    info, data = file.tensors[name], file.read(name)
    format = info.type.name.lower()
    if format in FLOATS:
        return torch.from_numpy(data).view(FLOATS[format]).view(info.shape)
    if format in FORMATS:
        return dequantize(Blocks(format, torch.from_numpy(data))).view(info.shape)
    values = torch.empty(len(data), info.shape[-1])
    for rows in row_chunks(values.shape, values.device):
        values[rows] = torch.from_numpy(gguf.dequantize(data[rows], info.type))
    return values.view(info.shape)


class GgufWeights:
    """A file's tensors under transformers' names, checked against the model that its metadata describes."""

    def __init__(self, file: Container, config: Any, layout: Layout) -> None:
        self._file, self._config, self._layout = file, config, layout
        self.block_formats = sorted({info.type.name.lower() for info in file.tensors.values()} - FLOATS.keys())
        self._arch = ARCHITECTURES[config.model_type]
        self._names = {name: self._arch.tensor_name(name) for name in layout.shapes}
        for name, key in self._names.items():
            shape = layout.shapes[name][::-1] if name in layout.transposed else layout.shapes[name]
            if key not in file.tensors or file.tensors[key].shape != shape:
                raise ValueError(f"{key} is missing or is not {shape}")
        kinds = {name: file.tensors[key].type.name.lower() for name, key in self._names.items()}
        self.formats = {name: kind for name, kind in kinds.items() if kind in FORMATS and len(layout.shapes[name]) == 2}
        if extra := file.tensors.keys() - self._names.values() - set(ROPE_TENSORS):
            raise ValueError(f"its {self._arch.name} has no place for {min(extra)}")

    def files(self) -> list[Path]:
        return [self._file.path]

    def reader(self, blocks: bool) -> Callable[[str], Tensor | Blocks]:
        def read(name: str) -> Tensor | Blocks:
            with reading(self._file.path):
                return self._read(name, blocks)

        return read

    def _read(self, name: str, blocks: bool) -> Tensor | Blocks:
        key = self._names[name]
        info = self._file.tensors[key]
        format = info.type.name.lower()
        if blocks and format in FORMATS and len(info.shape) == 2:
            data = self._arch.reorder(key, torch.from_numpy(self._file.read(key)), self._config, back=True)
            _check_finite(key, Blocks(format, data).scales)
            return Blocks(format, data)
        values = self._arch.reorder(key, _values(self._file, key), self._config, back=True)
        _check_finite(key, values)
        if offset := self._arch.offset(key):
            values = values.float() - offset
        return values.T.contiguous() if name in self._layout.transposed else values


def _check_finite(name: str, values: Tensor) -> None:
    if not all(math.isfinite(extreme) for extreme in values.aminmax()):
        raise ValueError(f"{name} holds NaN or infinity")
