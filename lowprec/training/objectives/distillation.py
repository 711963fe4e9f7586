"""Learn another model's predictions over the whole vocabulary."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lowprec.config.schema import setting
from lowprec.errors import ConfigError
from lowprec.models import open_model
from lowprec.models.memory import PROCESS_BYTES
from lowprec.models.source import ModelSource
from lowprec.trainable.base import Trainable
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.predictions import Predictions
from lowprec.training.objectives.base import Objective, Setup


@dataclass
class Distillation(Objective):
    """KL(teacher ‖ model) at each trained token, mixed with that token's cross-entropy."""

    teacher: str = field(metadata={"meaning": "The teacher: anything that model= takes"})
    ratio: float = setting(0.5, "The KL divergence's share of the loss")
    temperature: float = setting(1.0, "Softens both models' probabilities")

    dropout = False  # it would be noise that the teacher does not share

    def __post_init__(self) -> None:
        if not 0 < self.ratio <= 1:
            raise ConfigError(f"distillation.ratio must be above 0 and at most 1, not {self.ratio}.")
        if not 0 < self.temperature < math.inf:
            raise ConfigError(f"distillation.temperature must be above 0, not {self.temperature}.")

    @classmethod
    def imitating(cls, teacher: ModelSource) -> "Distillation":
        """The divergence alone, from a model that is open already."""
        objective = cls(teacher.name, ratio=1.0)
        objective._source = teacher
        return objective

    @functools.cached_property
    def _source(self) -> ModelSource:
        source = open_model(self.teacher)
        source.require_causal("distillation")
        return source

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"teacher": self._source.digest()}  # by content, so that it may move

    def check(self, setup: Setup) -> None:
        if not setup.source.shares_tokens(self._source):
            raise ConfigError(f"distillation.teacher={self.teacher} has another vocabulary than the model.")
        longest = max(int(each.lengths.max()) for each in (setup.examples, setup.validation) if each is not None)
        if (context := self._source.context_length) and longest > context:
            raise ConfigError(f"The teacher takes at most {context} tokens. Set dataset.max_seq_len={context}.")

    def extra_memory(self, setup: Setup) -> int:
        return self._source.inference_bytes(setup.dtype, 0) - PROCESS_BYTES

    def start(self, model: Trainable, setup: Setup, saved: dict[str, Tensor]) -> None:
        self._vocabulary = setup.source.embedding_rows
        blueprint = Blueprint(self._source)
        blueprint.keep_blocks()
        self._teacher = blueprint.build(setup.device, setup.dtype)
        model.packs &= self._teacher.packs  # both run the same rows
        model.shares_prefixes &= self._teacher.shares_prefixes

    def loss(self, predictions: Predictions) -> dict[str, Tensor]:
        with torch.no_grad():
            wanted = self._teacher.predict(predictions.batch)
        divergence = predictions.divergence_from(wanted, self.temperature, self._vocabulary).sum()
        # A temperature shrinks the divergence's gradient by about its square, which is given back.
        loss = self.ratio * self.temperature**2 * divergence
        if self.ratio < 1:
            loss = loss - (1 - self.ratio) * predictions.log_probs().sum()
        return {"loss": loss, "kl": divergence}

    def finish(self) -> None:
        del self._teacher
