"""An encoder that has been opened: in a folder, from which it can be trained, or in a GGUF file."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowprec.architectures.encoders import encoder_family
from lowprec.architectures.encoders.base import EncoderSpec
from lowprec.encoders import modules
from lowprec.encoders.gguf_file import is_encoder, read_encoder
from lowprec.encoders.pooling import Pooling
from lowprec.encoders.weights import EncoderWeights
from lowprec.errors import ConfigError
from lowprec.gguf.container import Container
from lowprec.gguf.read import GgufModel
from lowprec.labels.head import LabelHead
from lowprec.models.memory import PROCESS_BYTES
from lowprec.models.source import ModelSource, Source
from lowprec.training_info.info import TrainingInfo


def _check_head(head: LabelHead | None, spec: EncoderSpec) -> None:
    if head and head.weight.shape[1] != spec.width:
        raise ValueError(f"its head takes {head.weight.shape[1]} values, and its encoder gives {spec.width}")


def encoder_skeleton(config: Any, dtype: torch.dtype) -> Any:
    """Without BERT's pooler, which is for its next-sentence task and which many checkpoints lack."""
    from transformers import MODEL_MAPPING

    from lowprec.models.skeleton import build_skeleton

    model = build_skeleton(config, dtype, kind=MODEL_MAPPING[type(config)])
    if hasattr(model, "pooler"):
        model.pooler = None
    return model


@dataclasses.dataclass
class EncoderSource(ModelSource):
    """Its `tokenizer` is an `EncoderTokenizer`. With a `head`, it is a classifier."""

    pooling: Pooling = dataclasses.field(default_factory=Pooling)
    head: LabelHead | None = None
    kind = "encoder"
    peft_task = "FEATURE_EXTRACTION"
    loads_in = torch.float32  # stock torch in bf16 is slow on most CPUs, and tips some labels

    @property
    def encoder_spec(self) -> EncoderSpec:
        return encoder_family(self.config.model_type).spec(self.config)

    @property
    def labels(self) -> list[str] | None:
        return self.head.labels if self.head else None

    @property
    def context_length(self) -> int:
        return self.encoder_spec.max_tokens

    def skeleton(self, dtype: torch.dtype) -> Any:
        return encoder_skeleton(self.config, dtype)

    def check_tokens(self, texts: Iterable[Sequence[int] | Tensor], where: str) -> None:
        if self.tokenizer.backend.get_vocab_size() > self.embedding_rows:
            raise ConfigError(f"The tokenizer of {self.name} has more tokens than its embedding. Use its own.")

    def take_files(self, folder: Path, stock_tokenizer: Any) -> None:
        if not stock_tokenizer.is_fast:
            raise ConfigError(f"{self.name} has no tokenizer.json, which lowprec needs. Use another encoder.")
        self.tokenizer = modules.read_tokenizer(folder, stock_tokenizer, self.context_length)
        self.pooling, self.head = modules.read_modules(folder)
        _check_head(self.head, self.encoder_spec)

    def save_files(self, folder: Path) -> None:
        modules.write_modules(folder, self.tokenizer, self.pooling, self.encoder_spec.width, self.head)

    def encoder_weights(self) -> EncoderWeights:
        """With any adapter merged, in a dtype that holds the stored values."""
        from lowprec.models.load import load_model

        dtype = torch.float32 if self.adapter else self.config.dtype or torch.float32
        return EncoderWeights.from_model(load_model(self, "cpu", dtype), self.tokenizer.stock, self.pooling)

    def inference_bytes(self, dtype: torch.dtype, tokens: int) -> int:
        return PROCESS_BYTES + 2 * torch.float32.itemsize * self.parameter_count  # as stored, and packed


class EncoderGguf(Source):
    """It is read whole, as encoders are small, and needs no transformers."""

    kind = "encoder"
    generation_config = None
    adapter = None

    def __init__(self, name: str, path: Path) -> None:
        self.name, self._path, self._weights = name, path, read_encoder(path)
        metadata, self.encoder_spec = self._weights.metadata, self._weights.spec
        self.tokenizer, self.head = modules.from_metadata(metadata, self._weights.tokenizer, self.context_length)
        _check_head(self.head, self.encoder_spec)
        self.training_info = TrainingInfo.from_gguf(metadata, name).with_run_of_file(path)

    @property
    def whole(self) -> ModelSource:
        raise ConfigError(
            f"{self.name} is a quantized encoder, which can only be run. Give the folder that it was made from."
        )

    @property
    def spec(self) -> None:
        return None

    @property
    def labels(self) -> list[str] | None:
        return self.head.labels if self.head else None

    @property
    def context_length(self) -> int:
        return self.encoder_spec.max_tokens

    @property
    def embedding_rows(self) -> int:
        return self.encoder_spec.vocabulary

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self._weights.tensors.values())

    def weight_files(self) -> list[Path]:
        return [self._path]

    def encoder_weights(self) -> EncoderWeights:
        return self._weights

    def inference_bytes(self, dtype: torch.dtype, tokens: int) -> int:
        return PROCESS_BYTES + 3 * self._path.stat().st_size  # as stored, and packed in up to a byte a weight


AnyEncoder = EncoderSource | EncoderGguf


def open_gguf(name: str, path: Path) -> GgufModel | EncoderGguf:
    try:
        return GgufModel(name, path)
    except ConfigError:  # tried first, so that a language model's large header is read once
        if not is_encoder(Container(path).metadata):
            raise
    return EncoderGguf(name, path)
