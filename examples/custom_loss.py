"""A recipe with a loss of its own: focal loss, which discounts the tokens that the model already predicts well.

    tune run examples/custom_loss.py --config lora focal.gamma=1.5

Everything else is the built-in recipe's: LoRA, checkpoints, several ranks and the report.
"""

from dataclasses import dataclass, field

from torch import Tensor

from lowprec.recipes import finetune
from lowprec.training import Objective, Predictions


@dataclass
class Focal(Objective):
    gamma: float = 2.0  # 0 is plain cross-entropy

    def loss(self, predictions: Predictions) -> dict[str, Tensor]:
        log_probs = predictions.log_probs()  # of each trained token
        doubt = (1 - log_probs.exp()).clamp(min=1e-6)  # at 0, a gamma below 1 would have an infinite gradient
        return {"loss": -(doubt**self.gamma * log_probs).sum(), "cross_entropy": -log_probs.sum()}


@dataclass
class Config(finetune.Config):
    focal: Focal = field(default_factory=Focal)  # a section that holds an objective makes it the run's


check, main = finetune.check, finetune.main
