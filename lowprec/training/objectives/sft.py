"""Supervised fine-tuning: predict each trained token."""

from dataclasses import dataclass

from torch import Tensor

from lowprec.trainable.predictions import Predictions
from lowprec.training.objectives.base import Objective


@dataclass
class Sft(Objective):
    """The cross-entropy of the trained tokens. A run has this objective unless it is given another."""

    def loss(self, predictions: Predictions) -> Tensor:
        return -predictions.log_probs().sum()
