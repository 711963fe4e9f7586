"""Write a model as one GGUF file, a tensor at a time."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import torch
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, LlamaFileType
from torch import Tensor

from lowprec.errors import RunError
from lowprec.formats import FLOATS
from lowprec.gguf.architectures import Values
from lowprec.gguf.container import ALIGNMENT, TensorInfo, pack_header
from lowprec.gguf.metadata import architecture_of, describe_config
from lowprec.gguf.modelfile import system_line
from lowprec.gguf.vocabulary import describe_tokenizer, model_name, spaces_differ
from lowprec.models.source import ModelSource
from lowprec.models.stops import stop_tokens
from lowprec.notices import notice
from lowprec.quant import Blocks, parse_format, quantize


def check_exportable(source: ModelSource, system: str | None = None) -> None:
    """Raise ConfigError unless llama.cpp can run this model, and a Modelfile can hold `system`. Reads no weights."""
    _describe(source)
    system_line(system)


def _describe(source: ModelSource) -> tuple[Values, dict[str, Tensor]]:
    metadata, rope = describe_config(source.config)
    stops = stop_tokens(source.tokenizer, source.generation_config)
    metadata["general.name"] = model_name(Path(source.name).name or "model", source.tokenizer)
    return metadata | describe_tokenizer(source.name, source.tokenizer, source.config.vocab_size, stops), rope


def write_gguf(
    path: str | os.PathLike[str], source: ModelSource, weights: Iterable[tuple[str, Tensor | Blocks]], format: str
) -> dict[str, Any]:
    """Write `weights`, in any order, with the config and tokenizer of `source`.

    Blocks are written byte for byte, and tensors rounded to nearest. The file appears only once it is complete.
    Returns its `bytes`, `bits_per_weight` and `unquantized_tensors`, those whose width is not whole blocks.
    """
    path, format = Path(path), parse_format(format)
    metadata, rope = _describe(source)
    metadata["general.file_type"] = int(LlamaFileType[f"MOSTLY_{format.upper()}"])
    metadata["general.quantization_version"] = GGML_QUANT_VERSION
    _notice_differences(source)
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            tensors = _write(file, source, metadata, rope, weights, format)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror}. Free some space, or use another output_dir."
        ) from error
    finally:
        partial.unlink(missing_ok=True)
    wide = [name for name, info in tensors.items() if info.type == GGMLQuantizationType.F16 and format != "f16"]
    return {
        "bytes": path.stat().st_size,
        "bits_per_weight": 8 * sum(info.nbytes for info in tensors.values()) / source.parameter_count,
        "unquantized_tensors": wide,
    }


def _notice_differences(source: ModelSource) -> None:
    window = getattr(source.config, "sliding_window", None)
    if architecture_of(source.config).ignores_window and window and window < source.config.max_position_embeddings:
        notice(f"llama.cpp ignores this model's sliding window, so its results differ from ours past {window} tokens.")
    if spaces_differ(source.tokenizer):
        notice("llama.cpp puts a space after each special token of this tokenizer, and transformers does not.")


def _write(
    file: BinaryIO,
    source: ModelSource,
    metadata: Values,
    rope: dict[str, Tensor],
    weights: Iterable[tuple[str, Tensor | Blocks]],
    format: str,
) -> dict[str, TensorInfo]:
    arch, layout, pending = architecture_of(source.config), source.layout, source.layout.plan(format)
    shapes = {
        arch.tensor_name(n): shape[::-1] if n in layout.transposed else shape for n, shape in layout.shapes.items()
    }
    shapes |= {key: tuple(factors.shape) for key, factors in rope.items()}
    # The header goes in last, when the types are known. Until then the file does not even start like a GGUF.
    start = len(pack_header(metadata, {key: TensorInfo(s, GGMLQuantizationType.F32, 0) for key, s in shapes.items()}))
    file.seek(start)
    tensors: dict[str, TensorInfo] = {}

    def append(key: str, kind: str, data: Tensor) -> None:
        tensors[key] = info = TensorInfo(shapes[key], GGMLQuantizationType[kind.upper()], file.tell() - start)
        file.write(arch.reorder(key, data, source.config).cpu().contiguous().view(torch.uint8).numpy().data)
        file.write(bytes(-info.nbytes % ALIGNMENT))

    for key, factors in rope.items():
        append(key, "f32", factors)
    repeats = {alias for aliases in layout.aliases.values() for alias in aliases[1:]}
    for name, weight in weights:
        if name in repeats:
            continue
        if name not in pending:
            raise ValueError(f"{name} is not a tensor of {source.name}, or came twice")
        key, kind = arch.tensor_name(name), pending.pop(name)
        if isinstance(weight, Tensor):
            weight = weight.detach().T if name in layout.transposed else weight.detach()
        if tuple(weight.shape) != shapes[key]:
            raise ValueError(f"{name} is {tuple(weight.shape)}, not {shapes[key]}")
        if isinstance(weight, Tensor):
            weight = _round(name, weight.float() + arch.offset(key) if arch.offset(key) else weight, kind)
        append(key, *((weight.format, weight.data) if isinstance(weight, Blocks) else (kind, weight)))
    if pending:
        raise ValueError(f"no weight was given for {next(iter(pending))}")
    file.seek(0)
    file.write(pack_header(metadata, tensors))
    return tensors


def _round(name: str, weight: Tensor, format: str) -> Tensor | Blocks:
    if not all(math.isfinite(extreme) for extreme in weight.aminmax()):
        raise RunError(f"{name} holds NaN or infinity. Check the model that it came from.")
    if format not in FLOATS:
        return quantize(weight, format)
    rounded = weight.to(FLOATS[format])
    if not all(math.isfinite(extreme) for extreme in rounded.aminmax()):
        raise RunError(f"{name} has values too large for {format}. Use quantizer.format=bf16.")
    return rounded
