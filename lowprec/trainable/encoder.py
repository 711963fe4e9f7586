"""An encoder with a head, as one module from packed texts to the logits of their labels."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowprec.data.texts import label_flags
from lowprec.encoders.batch import PackedTexts
from lowprec.encoders.packed import PackedEncoder
from lowprec.encoders.pooling import Pooling
from lowprec.labels.head import LabelHead
from lowprec.optim.shards import local, shard_like, whole
from lowprec.trainable.base import Trainable

COSINE_SCALE = 10.0  # a label's logit is this many times the cosine of its vector with the text's embedding
# Adam moves every number by about the learning rate. The head is stored this many times smaller than it is used, so
# that it learns that much faster than the pretrained weights, with one optimizer.
_HEAD_GAIN = 200.0


class Head(nn.Module):
    """With one label a row, only the direction of a label's vector counts, so a rare label is not outgrown."""

    def __init__(self, labels: list[str], is_multi_label: bool, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.labels, self.is_multi_label = labels, is_multi_label
        self.weight = nn.Parameter(torch.empty(len(labels), width, dtype=dtype, device="meta"))
        self.bias = nn.Parameter(torch.empty(len(labels), dtype=dtype, device="meta")) if is_multi_label else None

    def _as_used(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        if bias is None:
            return COSINE_SCALE * F.normalize(weight.float(), dim=1), weight.new_zeros(len(weight), dtype=torch.float32)
        return _HEAD_GAIN * weight.float(), _HEAD_GAIN * bias.float()

    def forward(self, embeddings: Tensor) -> Tensor:
        return F.linear(embeddings, *self._as_used(self.weight, self.bias))

    def stored(self) -> dict[str, Tensor]:
        """Its parameters, whole. Every rank must ask."""
        return {name: whole(parameter) for name, parameter in self.named_parameters()}

    @torch.no_grad()
    def restore(self, stored: dict[str, Tensor]) -> None:
        for name, parameter in self.named_parameters():
            local(parameter).copy_(local(shard_like(parameter, stored[name].to(parameter.dtype))))

    def assign(self, head: LabelHead) -> None:
        arrays = {"weight": head.weight, "bias": head.bias}
        self.restore({name: torch.from_numpy(array) / _HEAD_GAIN for name, array in arrays.items()})

    def exported(self, centroids: np.ndarray | None = None) -> LabelHead:
        """Every rank must ask."""
        stored = self.stored()
        weight, bias = self._as_used(stored["weight"], stored.get("bias"))
        return LabelHead(self.labels, weight.numpy(), bias.numpy(), self.is_multi_label, centroids)


@dataclass(frozen=True)
class TextBatch:
    texts: PackedTexts
    targets: Tensor  # fp32 [texts, labels]: 1 where a text has the label
    indices: tuple[int, ...]

    @property
    def input_ids(self) -> Tensor:
        return self.texts.ids


@dataclass(frozen=True)
class TextPredictions:
    """Both tensors are fp32, with a row for each text."""

    batch: TextBatch
    embeddings: Tensor  # of length 1
    logits: Tensor  # with no head, the embeddings again
    is_multi_label: bool
    balancing_loss = None


class Encoder(Trainable):
    """The head is a module of the transformers `model`, so that it is trained, sharded and kept with the rest."""

    unsupported = ("compile", "qat", "lora.base_format")
    recomputes_by_itself = True

    def __init__(self, model: Any, device: torch.device, pooling: Pooling) -> None:
        super().__init__(model, device)
        # Not a submodule, or every parameter would have a second name.
        self._packed = (PackedEncoder(model, dataclasses.replace(pooling, normalize=True)),)
        self.centroids: np.ndarray | None = None  # once training has ended

    @classmethod
    def of(cls, model: Any, source: Any, device: torch.device) -> "Encoder":
        return cls(model, device, source.pooling)

    @staticmethod
    def add_head(model: Any, source: Any, dtype: torch.dtype) -> dict[str, torch.Size]:
        info = source.training_info
        if not info.labels:  # an embedder
            model.label_head = None
            return {}
        model.label_head = Head(info.labels, info.multi_label, source.encoder_spec.width, dtype)
        return {f"label_head.{name}": parameter.shape for name, parameter in model.label_head.named_parameters()}

    @property
    def encoder(self) -> PackedEncoder:
        return self._packed[0]

    @property
    def head(self) -> Any:
        """A `Head`, or None for an embedder."""
        return self.model.label_head

    @property
    def blocks(self) -> list[nn.Module]:
        return self.encoder.layers

    def lazy_tables(self, is_alone: bool) -> list[Tensor]:
        table = self.encoder.token_table
        self.encoder.sparse_gradient = is_alone and table.requires_grad
        return [table]

    def pack(self, examples: Any, indices: Sequence[int], share_prefixes: bool = False) -> TextBatch:
        rows = [examples.rows[index] for index in indices]
        ids, types, prompt_lengths, _ = zip(*(row.encoded for row in rows), strict=True)
        texts = PackedTexts.of(ids, types if self.encoder.spec.token_types > 1 else None, prompt_lengths)
        flags = label_flags(rows, self.head.labels) if self.head else np.zeros((len(rows), self.encoder.spec.width))
        return TextBatch(texts, torch.from_numpy(flags).to(self.device, torch.float32), tuple(indices))

    def predict(self, batch: TextBatch) -> TextPredictions:
        """Dropout's seed is drawn from torch's generator, which the loop seeds by the run, the step and the rank."""
        self.encoder.training = self.model.training
        embeddings = self.encoder(batch.texts)
        if self.head is None:
            return TextPredictions(batch, embeddings, embeddings, is_multi_label=False)
        return TextPredictions(batch, embeddings, self.head(embeddings), self.head.is_multi_label)

    def calibrate(self) -> None:
        self.packs = True

    def recompute_activations(self) -> None:
        self.encoder.recompute_activations()

    def describe_in(self, source: Any) -> None:
        if self.head is None:
            source.head = None
            return
        source.pooling, source.head = self.encoder.pooling, self.head.exported(self.centroids)
        source.config.id2label = dict(enumerate(self.head.labels))
        source.config.label2id = {label: place for place, label in enumerate(self.head.labels)}
