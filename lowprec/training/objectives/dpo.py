"""Direct preference optimisation (Rafailov et al., 2023): prefer each chosen answer more than before."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from lowprec.config.schema import setting
from lowprec.data import Examples
from lowprec.errors import ConfigError
from lowprec.notices import notice, shows_bars
from lowprec.scoring.scores import format_interval, share_interval
from lowprec.trainable.base import Trainable
from lowprec.trainable.predictions import Predictions
from lowprec.training.objectives.base import Objective, Selection, Setup
from lowprec.training.passes import Groups


def _answer_log_probs(predictions: Predictions) -> Tensor:
    return predictions.by_example(predictions.log_probs())


@dataclass
class Dpo(Objective):
    """The reference is the model before its first step. Its log-probabilities are kept, and the model is not."""

    beta: float = setting(0.1, "The higher, the closer the model stays to its start")
    sft_weight: float = setting(0.0, "The weight of the chosen answers' cross-entropy")

    kept_together = 2
    dropout = False
    reads: ClassVar[str] = "pairs"
    headline: ClassVar[str | None] = "reward_accuracy"

    def __post_init__(self) -> None:
        if not 0 < self.beta < math.inf:
            raise ConfigError(f"dpo.beta must be above 0, not {self.beta}.")
        if not 0 <= self.sft_weight < math.inf:
            raise ConfigError(f"dpo.sft_weight must be at least 0, not {self.sft_weight}.")

    def check(self, setup: Setup) -> None:
        if setup.examples.per_row != 2:
            raise ConfigError('dpo needs pairs. This recipe must call load_examples with form="pairs".')

    def start(self, model: Trainable, setup: Setup, saved: dict[str, Tensor]) -> None:
        @functools.cache
        def reference() -> Trainable:
            if not setup.is_resumed:
                return model.eval()
            notice("The checkpoint has no reference for some pairs, so the untrained model is loaded for a moment.")
            return setup.untrained()

        self._setup = setup
        self._references: dict[str, Tensor] = {}  # by the data's fingerprint; NaN for a pair that no step draws
        # Each step's pairs are computed in that step's passes, so that their bits do not depend on the run's length.
        needed = [(setup.examples, setup.steps())]
        needed += [(setup.validation, iter([np.arange(len(setup.validation))]))] if setup.validation else []
        for examples, draws in needed:
            unknown = torch.full((len(examples),), math.nan)
            table = self._references.setdefault(examples.fingerprint, saved.get(examples.fingerprint, unknown))
            kind = "training" if examples is setup.examples else "held-out"
            for indices in _with_progress(_first_draws(draws, table.isnan().numpy()), kind):
                found = self._computed(reference(), examples, indices)
                table[indices] = torch.where(table[indices].isnan(), found, table[indices])

    @torch.no_grad()
    def _computed(self, model: Trainable, examples: Examples, indices: np.ndarray) -> Tensor:
        setup = self._setup
        own: dict[int, float] = {}
        groups = Groups(Selection(examples, indices), 2, model.shares_prefixes)
        divide = groups.training_passes if examples is setup.examples else groups.evaluation_passes
        for chosen, counts in divide(setup.max_tokens_per_pass, setup.world):
            values = model(groups.batch(chosen, model), _answer_log_probs).tolist()
            own |= dict(zip(chosen, values, strict=True)) if counts else {}
        found = {index: value for share in setup.world.gather(own) for index, value in share.items()}
        return torch.tensor([found[index] for index in indices.tolist()])

    def state(self) -> dict[str, Tensor]:
        return self._references

    def weight(self, examples: Examples, indices: np.ndarray) -> float:
        return len(indices) // 2

    def select(self, model: Trainable, examples: Examples, indices: np.ndarray) -> Selection:
        self._reference = self._references[examples.fingerprint]
        self._chosen_length = float(examples.trained[indices[::2]].mean())
        return Selection(examples, indices)

    def describe(self, measured: dict[str, float], examples: Examples) -> str:
        if not measured["reward_margin"]:  # the model is still its reference, so every pair is a tie
            return ""
        accuracy = measured["reward_accuracy"]
        return (
            f"reward_accuracy {format_interval(accuracy, share_interval(accuracy, len(examples) // 2))}; chance is 50%"
        )

    def loss(self, predictions: Predictions) -> dict[str, Tensor]:
        log_probs = _answer_log_probs(predictions)
        rewards = self.beta * (log_probs - self._reference[list(predictions.batch.indices)].to(log_probs.device))
        margins = rewards[::2] - rewards[1::2]
        loss = -F.logsigmoid(margins).sum() - self.sft_weight * log_probs[::2].sum() / self._chosen_length
        return {"loss": loss, "reward_accuracy": (margins > 0).sum().float(), "reward_margin": margins.sum()}


def _first_draws(draws: Iterable[np.ndarray], unknown: np.ndarray) -> list[np.ndarray]:
    """The draws that hold an `unknown` example for the first time."""
    firsts, left = [], int(unknown.sum())
    for indices in draws:
        if not left:
            break
        if new := int(unknown[indices].sum()):
            firsts.append(indices)
            unknown[indices], left = False, left - new
    return firsts


def _with_progress(draws: list[np.ndarray], kind: str) -> Iterable[np.ndarray]:
    if draws:  # it can take minutes, and a log file has no bar
        notice(f"Computing the reference's log-probabilities of {sum(map(len, draws)) // 2:,} {kind} pair(s).")
    return tqdm(draws, "Reference", unit="step", leave=False, delay=1, disable=not shows_bars())
