"""Write an encoder as a GGUF file, and read it back, with no help from transformers."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from gguf import GGML_QUANT_VERSION, LlamaFileType
from torch import Tensor

from lowprec.architectures.encoders.base import EncoderSpec
from lowprec.encoders.pooling import Pooling
from lowprec.encoders.weights import EncoderWeights
from lowprec.errors import ConfigError
from lowprec.formats import FLOATS, FORMATS, MIXES
from lowprec.formats.plan import coarsest
from lowprec.gguf.container import Container
from lowprec.gguf.encoder_metadata import POOLING_TYPES, describe_encoder, llama_cpp_computes
from lowprec.gguf.encoder_vocabulary import describe_tokenizer, is_tokenizer_key, llama_cpp_splits, read_tokenizer
from lowprec.gguf.write import write_file
from lowprec.quant import Blocks
from lowprec.storage import whole_file

_OWN_KEY, _VERSION = "lowprec.encoder", 1  # the spec and the pooling, of which llama.cpp's keys hold only a part
_FILE_KEYS = ("general.architecture", "general.file_type", "general.quantization_version", _OWN_KEY)


def _is_derived(key: str, architecture: str) -> bool:
    """Whether the key is written from the model itself, as against its `metadata`."""
    return key in _FILE_KEYS or key.startswith(f"{architecture}.") or is_tokenizer_key(key)


def _file_type(weights: EncoderWeights) -> int:
    """As in llama.cpp, a K format names the file even if the rows of most matrices are too short for it."""
    formats = {
        weights.format_of(name) for name, x in weights.tensors.items() if name.startswith("blk.") and len(x.shape) == 2
    }
    blocks = formats & FORMATS.keys()
    label = coarsest({name for name in blocks if name in MIXES.values()} or blocks) if blocks else min(formats)
    label = next((mix for mix, format in MIXES.items() if format == label), label)
    return int(LlamaFileType.ALL_F32 if label == "f32" else LlamaFileType[f"MOSTLY_{label.upper()}"])


def _describe(weights: EncoderWeights) -> dict[str, Any]:
    own = {
        "version": _VERSION,
        "spec": dataclasses.asdict(weights.spec),
        "pooling": dataclasses.asdict(weights.pooling),
    }
    metadata = describe_encoder(weights.spec, weights.pooling.mode, weights.tensors)
    metadata |= {"general.file_type": _file_type(weights), "general.quantization_version": GGML_QUANT_VERSION}
    metadata |= {_OWN_KEY: json.dumps(own)} | describe_tokenizer(weights.tokenizer, weights.spec.vocabulary)
    if taken := [key for key in weights.metadata if _is_derived(key, metadata["general.architecture"])]:
        raise ValueError(f"The metadata key {taken[0]} belongs to the encoder itself")
    return metadata | weights.metadata


def _llama_cpp_lacks(metadata: dict[str, Any], pooling: Pooling) -> str | None:
    if not llama_cpp_computes(metadata):
        return "its architecture"
    if not llama_cpp_splits(metadata):
        return "its tokenizer"
    if pooling.mode not in POOLING_TYPES:
        return f"{pooling.mode} pooling"
    if not pooling.include_prompt and pooling.mode != "lasttoken":
        return "pooling that leaves out a prompt"
    return None


def write_encoder(path: Path, weights: EncoderWeights) -> str | None:
    """Returns what llama.cpp lacks to give the same embeddings, such as "max pooling", or None.

    The values of `weights.metadata` may be text, bools, integers from 0 to 2^32, floats, which are kept as fp32, and
    lists of one of those that are not empty.
    """
    metadata = _describe(weights)

    def entry(name: str, tensor: Tensor | Blocks) -> tuple[str, str, Tensor]:
        if isinstance(tensor, Blocks):
            return name, tensor.format, tensor.data
        if tensor.ndim == 1 or name == "token_types.weight":  # llama.cpp adds and multiplies these only in f32
            return name, "f32", tensor.float()
        return name, weights.format_of(name), tensor

    shapes = {name: tuple(tensor.shape) for name, tensor in weights.tensors.items()}
    with whole_file(path) as file:
        write_file(file, lambda _: metadata, shapes, (entry(*item) for item in weights.tensors.items()))
    return _llama_cpp_lacks(metadata, weights.pooling)


def is_encoder(metadata: dict[str, Any]) -> bool:
    """Whether a GGUF file's metadata is that of an encoder, whoever wrote it."""
    return _OWN_KEY in metadata or metadata.get(f"{metadata.get('general.architecture')}.attention.causal") is False


def read_encoder(path: Path) -> EncoderWeights:
    try:
        return _read(Container(path))
    except ConfigError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{path} is damaged ({error}). Copy it again, or quantize the model again.") from None


def _read(file: Container) -> EncoderWeights:
    if _OWN_KEY not in file.metadata:
        raise ConfigError(f"{file.path} is not an encoder that lowprec wrote. Use the model's Hugging Face folder.")
    own = json.loads(file.metadata[_OWN_KEY])
    if own["version"] != _VERSION:
        raise ConfigError(f"{file.path} was written by a newer lowprec. Upgrade it.")
    sizes: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in own["spec"].items()
    }
    spec = EncoderSpec(**sizes)
    if not 0 < spec.layers <= len(file.tensors):
        raise ValueError(f"it claims {spec.layers} layers")
    types = {name: info.type.name for name, info in file.tensors.items()} | file.unknown
    tensors: dict[str, Tensor | Blocks] = {}
    for name, kind in types.items():
        if (format := kind.lower()) not in (*FLOATS, *FORMATS):
            raise ConfigError(f"{file.path} has tensors in {kind}. An encoder can be in: {', '.join(FORMATS)}.")
        data, shape = torch.from_numpy(file.read(name)), file.tensors[name].shape
        tensors[name] = data.view(FLOATS[format]).view(shape) if format in FLOATS else Blocks(format, data)
    architecture = file.metadata["general.architecture"]
    metadata = {key: value for key, value in file.metadata.items() if not _is_derived(key, architecture)}
    tokenizer = read_tokenizer(str(file.path), file.metadata)
    return EncoderWeights(spec, Pooling(**own["pooling"]), tokenizer, tensors, metadata)
