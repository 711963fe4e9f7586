"""All that is needed to embed texts: an encoder's tensors by their GGUF names, its pooling and its tokenizer."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from lowprec.architectures.encoders import encoder_family
from lowprec.architectures.encoders.base import EncoderSpec
from lowprec.encoders.pooling import Pooling
from lowprec.errors import ConfigError, RunError
from lowprec.formats import FLOATS, parse_format
from lowprec.formats.plan import Outline, Quantizable, plan_formats
from lowprec.quant import Blocks, dequantize, quantize

TOKEN_TABLE = "token_embd.weight"


@dataclass(frozen=True, eq=False)
class EncoderWeights:
    spec: EncoderSpec
    pooling: Pooling
    tokenizer: Tokenizer  # it neither pads nor truncates
    tensors: dict[str, Tensor | Blocks]
    metadata: dict[str, Any] = field(default_factory=dict)  # the caller's own keys, which a GGUF file keeps

    def __post_init__(self) -> None:
        weights = encoder_family(self.spec.family).shapes(self.spec)
        wanted = {f"{name}.weight": shape for name, shape in weights.items()}
        if missing := sorted(wanted.keys() - self.tensors.keys()):
            raise ValueError(f"the encoder's {missing[0]} is missing")
        wanted |= {f"{name}.bias": shape[:1] for name, shape in weights.items()}
        for name, tensor in self.tensors.items():
            if tuple(tensor.shape) != wanted.get(name):
                raise ValueError(f"the encoder has no place for {name} of shape {tuple(tensor.shape)}")

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any, pooling: Pooling) -> "EncoderWeights":
        """From an `AutoModel` with any LoRA merged, and its tokenizer. On a CPU, they share the tensors."""
        family = encoder_family(model.config.model_type)
        spec, state = family.spec(model.config), model.state_dict()
        tensors = {
            f"{name}.{kind}": state[f"{path}.{kind}"].cpu()
            for name, path in family.paths(spec.layers).items()
            for kind in ("weight", "bias")
            if f"{path}.{kind}" in state
        }
        if spec.first_position:  # llama.cpp counts from 0
            tensors["position_embd.weight"] = tensors["position_embd.weight"][spec.first_position :]
        own = Tokenizer.from_str(getattr(tokenizer, "backend_tokenizer", tokenizer).to_str())
        own.no_padding()
        own.no_truncation()
        return cls(dataclasses.replace(spec, first_position=0), pooling, own, tensors)

    @classmethod
    def from_folder(cls, folder: Path, dtype: torch.dtype | None = None) -> "EncoderWeights":
        """From a transformers or sentence-transformers folder, by default in the dtype that it stores."""
        from transformers import AutoModel, AutoTokenizer

        pooling = Pooling.from_folder(folder)
        model, report = AutoModel.from_pretrained(folder, dtype=dtype or "auto", output_loading_info=True)
        if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
            raise ConfigError(
                f"{folder} lacks {len(missing)} of its weights, such as {missing[0]}. Give a whole model."
            )
        return cls.from_model(model, AutoTokenizer.from_pretrained(folder), pooling)

    def format_of(self, name: str) -> str:
        tensor = self.tensors[name]
        if isinstance(tensor, Blocks):
            return tensor.format
        return next(format for format, dtype in FLOATS.items() if dtype == tensor.dtype)

    def values(self, name: str) -> Tensor:
        """A tensor in fp32."""
        tensor = self.tensors[name]
        return dequantize(tensor).float() if isinstance(tensor, Blocks) else tensor.float()

    def plan(self, format: str) -> dict[str, str]:
        """Each tensor's format in a model of `format`. Norms, biases and the small tables stay in f32."""
        matrices = {
            name: Quantizable(tensor.shape[1], name == TOKEN_TABLE, name)
            for name, tensor in self.tensors.items()
            if name == TOKEN_TABLE or (name.startswith("blk.") and len(tensor.shape) == 2)
        }
        # As tied, so that the token table, which is half of a small encoder, keeps six bits in the K mixes.
        return plan_formats(self.tensors, matrices, parse_format(format), Outline(self.spec.layers, is_tied=True))

    def quantized(self, format: str) -> "EncoderWeights":
        """Rounded to nearest, following `plan`."""
        tensors = {name: self._rounded(name, each) for name, each in self.plan(format).items()}
        return dataclasses.replace(self, tensors=tensors)

    def _rounded(self, name: str, format: str) -> Tensor | Blocks:
        if format not in FLOATS:
            return quantize(self.values(name), format)
        rounded = self.values(name).to(FLOATS[format], copy=True)
        if not rounded.isfinite().all():
            raise RunError(f"{name} is not finite in {format}. Use bf16, or a model whose training did not diverge.")
        return rounded
