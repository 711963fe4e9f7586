"""Export a model as a GGUF file, with a Modelfile for Ollama."""

import collections
import functools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, LlamaFileType
from torch import Tensor

from lowprec.architectures import SUPPORTED
from lowprec.architectures.base import Architecture, Inexpressible, Values
from lowprec.chat.stop_tokens import stop_tokens
from lowprec.errors import ConfigError, RunError
from lowprec.export import modelfile
from lowprec.export.modelfile import ollama_command
from lowprec.formats import FLOATS, MIXES, parse_format
from lowprec.gguf.container import TensorInfo
from lowprec.gguf.joined import halves_of
from lowprec.gguf.metadata import describe_model
from lowprec.gguf.presets import Presets, llama_server_command
from lowprec.gguf.vocabulary import SUPPRESSED_KEY, describe_tokenizer, model_name, spaces_differ
from lowprec.gguf.write import header_bytes, stored_bytes, write_file
from lowprec.models.family import family_of, values_of
from lowprec.models.source import ModelSource
from lowprec.notices import notice
from lowprec.paths import split_revision
from lowprec.quant import Blocks, quantize
from lowprec.storage import whole_file
from lowprec.training_info.info import GGUF_KEY, TrainingInfo

Weights = Iterable[tuple[str, Tensor | Blocks]]
_MIX_NAMES = {format: mix for mix, format in MIXES.items()}


def check_exportable(source: ModelSource, system: str | None = None) -> None:
    """Raise ConfigError unless llama.cpp can run this model, and a Modelfile can hold `system`. Reads no weights."""
    _Export(source)
    modelfile.system_line(system)


def write_gguf(
    path: str | os.PathLike[str], source: ModelSource, weights: Weights, format: str | None
) -> dict[str, Any]:
    """Write `weights`, in any order, with the config and tokenizer of `source`.

    Blocks are written byte for byte, and tensors rounded to nearest. The file appears only once it is complete.
    With no `format`, tensors are rounded as for `q8_0`, and the file is labelled by the format with the most bytes.
    Returns its `bytes`, `bits_per_weight` and `unquantized_tensors`, those whose width is not whole blocks.
    """
    path, format, export = Path(path), format and parse_format(format), _Export(source)
    export.notice_differences()
    with whole_file(path) as file:
        describe = functools.partial(export.describe, format)
        tensors = write_file(file, describe, export.shapes, export.tensors(weights, format or "q8_0"))
    wide = [name for name, info in tensors.items() if info.type == GGMLQuantizationType.F16 and format != "f16"]
    return {
        "bytes": path.stat().st_size,
        "bits_per_weight": 8 * sum(info.nbytes for info in tensors.values()) / source.parameter_count,
        "unquantized_tensors": wide,
    }


def file_sizes(source: ModelSource, formats: Mapping[str, Sequence[str]]) -> tuple[int, dict[str, dict[str, int]]]:
    """The bytes of a file apart from the tensors in `formats`, and those of each of them in each of its formats."""
    export = _Export(source)
    sizes = {name: {format: export.stored_bytes(name, format) for format in each} for name, each in formats.items()}
    in_f32 = header_bytes(functools.partial(export.describe, "q8_0"), export.shapes)
    in_f32 += sum(stored_bytes(shape, "f32") for shape in export.shapes.values())
    return in_f32 - sum(export.stored_bytes(name, "f32") for name in formats), sizes


def write_modelfile(folder: Path, source: ModelSource) -> Path:
    """Write `Modelfile` for the `model.gguf` in `folder`, so that Ollama asks the model as it was trained."""
    system = source.training_info.system
    try:
        modelfile.system_line(system)
    except ConfigError:
        notice("A Modelfile cannot hold the system prompt that the model was trained with. Give it to Ollama yourself.")
        system = None
    stops = stop_tokens(source.tokenizer, source.generation_config)
    return modelfile.write_modelfile(folder, source.tokenizer, stops, system, _presets(source))


def announce_file(folder: Path, source: ModelSource) -> None:
    """Say what the file in `folder` carries of the user's own, and how to run it."""
    if carried := source.training_info.texts_carried():
        print(f"Whoever gets this file can read, beside its chat template: {'; '.join(carried)}.")
    notice(f"For Ollama: {ollama_command(folder)}")
    notice(f"For llama.cpp: {llama_server_command(folder)}")


def _presets(source: ModelSource) -> Presets:
    return Presets.of(source.tokenizer, source.generation_config, source.training_info)


def _exportable_family(config: Any) -> Architecture:
    if (family := family_of(config)) is None:
        raise ConfigError(
            f"{config.name_or_path} ({config.model_type}) cannot be written as GGUF. Supported, with transformers' "
            f"own code: {SUPPORTED}."
        )
    return family


class _Export:
    """All of a model's file but its weights. Making one refuses a model that llama.cpp would compute differently."""

    def __init__(self, source: ModelSource) -> None:
        config, layout, tokenizer = source.config, source.layout, source.tokenizer
        self._source, self._family = source, _exportable_family(config)
        self._values: Values = values_of(self._family, config)
        try:
            self.metadata, self._rope = describe_model(self._family, self._values)
            self._keys = {name: self._family.tensor_name(name) for name in layout.shapes}
        except Inexpressible as what:
            raise ConfigError(
                f"{config.name_or_path} has {what}, which a GGUF file of {self._family.title} cannot state, so it "
                "cannot be written as one. It still works with finetune, generate and evaluate."
            ) from None
        self.metadata["general.name"] = model_name(Path(split_revision(source.name)[0]).name or "model", tokenizer)
        stops = stop_tokens(tokenizer, source.generation_config)
        presets = _presets(source)
        self.metadata |= describe_tokenizer(source.name, tokenizer, config.vocab_size, stops, presets.before_template())
        self.metadata |= presets.metadata()
        if suppressed := getattr(source.generation_config, "suppress_tokens", None):
            self.metadata[SUPPRESSED_KEY] = list(suppressed)
        self.shapes = {
            key: tuple(part.shape) for name in layout.shapes for key, part in self._in_file(name, self._empty(name))
        }
        self.shapes |= {key: tuple(factors.shape) for key, factors in self._rope.items()}

    def describe(self, format: str | None, tensors: Mapping[str, TensorInfo]) -> Values:
        """The metadata of a file in `format`. If `tensors` hold none of it, their main format is the label."""
        sizes = collections.Counter[str]()
        for info in tensors.values():
            sizes[info.type.name.lower()] += info.nbytes
        del sizes["f32"]
        is_held = format is not None and MIXES.get(format, format) in sizes
        label = format if format and is_held else max(sizes, key=sizes.__getitem__, default="f16")
        metadata = self.metadata | {
            "general.file_type": int(LlamaFileType[f"MOSTLY_{_MIX_NAMES.get(label, label).upper()}"]),
            "general.quantization_version": GGML_QUANT_VERSION,
        }
        if (training_info := self._source.training_info.without_paths()) != TrainingInfo():
            metadata[GGUF_KEY] = training_info.to_json()
        return metadata

    def stored_bytes(self, name: str, format: str) -> int:
        return sum(stored_bytes(tuple(part.shape), format) for _, part in self._in_file(name, self._empty(name)))

    def _empty(self, name: str) -> Tensor:
        layout = self._source.layout
        return layout.by_output(name, torch.empty(layout.shapes[name], device="meta"))

    def _in_file(self, name: str, rows: Tensor) -> list[tuple[str, Tensor]]:
        """The file's tensors for one of the model's, from its values or bytes by output."""
        key, shape = self._keys[name], self._source.layout.shape_by_output(name)
        rows = self._family.in_file_order(key, rows, self._values)
        rows = rows.unflatten(0, shape[:-1]) if len(shape) > 2 else rows
        if halves := halves_of(key):  # every build of llama.cpp reads those
            return list(zip(halves, rows.chunk(2, dim=-2), strict=True))
        return [(self._family.name_in_file(key), rows)]

    def notice_differences(self) -> None:
        window = self._values.get("sliding_window")
        if self._family.ignores_window and window and window < self._values["max_position_embeddings"]:
            notice(
                f"llama.cpp ignores this model's sliding window, so its results differ from ours past {window} tokens."
            )
        if spaces_differ(self._source.tokenizer):
            notice("llama.cpp puts a space after each special token of this tokenizer, and transformers does not.")

    def tensors(self, weights: Weights, format: str) -> Iterator[tuple[str, str, Tensor]]:
        """Each tensor's name in the file, its format, and its values or bytes."""
        layout = self._source.layout
        yield from ((key, "f32", factors) for key, factors in self._rope.items())
        pending = layout.plan(format)
        repeats = {alias for aliases in layout.aliases.values() for alias in aliases[1:]}
        for name, weight in weights:
            if name in repeats:
                continue
            if name not in pending:
                raise ValueError(f"{name} is not a tensor of {self._source.name}, or came twice")
            key, planned = self._keys[name], pending.pop(name)
            if isinstance(weight, Tensor):
                weight = _round(name, self._family.as_used(key, layout.by_output(name, weight.detach())), planned)
            if tuple(weight.shape) != tuple(expected := self._empty(name).shape):
                raise ValueError(f"{name} is {tuple(weight.shape)}, not {tuple(expected)}")
            stored_as = weight.format if isinstance(weight, Blocks) else planned
            yield from ((key, stored_as, part) for key, part in self._in_file(name, weight.data))
        if pending:
            raise ValueError(f"no weight was given for {next(iter(pending))}")


def _round(name: str, weight: Tensor, format: str) -> Tensor | Blocks:
    if not all(math.isfinite(extreme) for extreme in weight.aminmax()):
        raise RunError(f"{name} holds NaN or infinity. Check the model that it came from.")
    if format not in FLOATS:
        return quantize(weight, format)
    rounded = weight.to(FLOATS[format])
    if not all(math.isfinite(extreme) for extreme in rounded.aminmax()):
        raise RunError(f"{name} has values too large for {format}. Use quantizer.format=bf16.")
    return rounded
