"""Group relative policy optimisation (Shao et al., 2024): make the model's better answers to a prompt likelier."""

import functools
import json
import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lowprec.config.schema import setting, to_tree
from lowprec.data import Examples
from lowprec.data.cases import Case
from lowprec.data.examples import TokenFile
from lowprec.decoding.generation import MAX_ANSWERS
from lowprec.errors import ConfigError
from lowprec.notices import notice
from lowprec.scoring.metrics import Metric, load_metrics
from lowprec.trainable.base import Trainable
from lowprec.trainable.predictions import Predictions
from lowprec.training.objectives.base import Objective, Selection, Setup
from lowprec.training.objectives.rollouts import Rollout, SampledGeneration, Sampler
from lowprec.training_info.answer_defaults import USUAL_NEW_TOKENS

_SPREAD_FLOOR = 1e-4  # added to a group's standard deviation, as in TRL
_LARGEST_CORRECTION = 2.0  # of a token's weight, where the decoder found it less likely than the trainer does
_PATIENT_STEPS = 3  # without any signal, before the user is told
_SHOWN_ANSWERS, _SHOWN_CHARACTERS = 16, 1000  # in the report


@dataclass
class Grpo(Objective):
    """Each step samples afresh and updates once, so nothing needs clipping. Every token of a step counts alike."""

    reward: list[str] = field(metadata={"meaning": "As metric; several are added up"})
    group_size: int = setting(8, "Answers to each prompt")
    beta: float = setting(0.0, "The weight of the KL divergence from the untrained model")
    generation: SampledGeneration = field(default_factory=SampledGeneration)

    dropout = False
    reads: ClassVar[str] = "prompts"
    headline: ClassVar[str | None] = "reward"

    def __post_init__(self) -> None:
        if not self.reward:
            raise ConfigError("grpo.reward is empty. Name a metric, such as number, or FILE.py:FUNCTION.")
        if not 2 <= self.group_size <= MAX_ANSWERS:
            raise ConfigError(f"grpo.group_size must be from 2 to {MAX_ANSWERS}, not {self.group_size}.")
        if not 0 <= self.beta < math.inf:
            raise ConfigError(f"grpo.beta must be at least 0, not {self.beta}.")
        if self.generation.n != 1:
            raise ConfigError("grpo.generation.n cannot be set. grpo.group_size is the number of answers.")
        if self.generation.temperature == 0 or self.generation.top_k == 1:
            raise ConfigError("With grpo.generation.temperature=0 or top_k=1, a group's answers are all the same.")

    def check(self, setup: Setup) -> None:
        self._sampler = Sampler(self.generation, self._rewards, setup)

    @functools.cached_property
    def _rewards(self) -> list[Metric]:
        return load_metrics(self.reward)

    def identity(self) -> dict[str, Any]:
        generation = to_tree(self.generation) | {"max_new_tokens": self.generation.max_new_tokens or USUAL_NEW_TOKENS}
        return super().identity() | {
            "generation": generation,
            "reward_code": [each.code for each in self._rewards if each.code] or None,
        }

    def extra_memory(self, setup: Setup) -> int:
        reference = setup.source.parameter_count * setup.dtype.itemsize if self.beta else 0
        answers = self.group_size * len(next(setup.steps()))
        return reference + setup.decoding.memory_bytes(self._sampler.cached_tokens(answers))

    def growth(self) -> tuple[int, int]:
        return self.group_size, self._sampler.sampling.max_new_tokens

    def start(self, model: Trainable, setup: Setup, saved: dict[str, Tensor]) -> None:
        self._setup = setup
        self._sampler.trainer_state.max_steps = sum(1 for _ in setup.steps())
        self._reference = setup.untrained() if self.beta else None
        fresh = {"step": 0, "had_signal": False, "shown": []}
        self._history: dict[str, Any] = json.loads(saved["history"].numpy().tobytes()) if saved else fresh

    def state(self) -> dict[str, Tensor]:
        return {"history": torch.frombuffer(bytearray(json.dumps(self._history).encode()), dtype=torch.uint8)}

    def select(self, model: Trainable, examples: Examples, indices: np.ndarray) -> Selection:
        setup, cases = self._setup, self._sampler.cases(examples, indices)
        self._sampler.trainer_state.global_step = self._history["step"]
        if examples is setup.validation:  # the loss of a step says nothing of how good the model is, and this does
            measured = _measures(self._sampler.sample(model, examples, cases, 1, setup.seed))
            return Selection(examples, indices[:0], {"loss": -measured["reward"]} | measured)
        seed = setup.world.broadcast(int(torch.randint(2**62, ())))  # the loop has seeded torch from the step
        self._rollouts = rollouts = self._sampler.sample(model, examples, cases, self.group_size, seed)
        rewards = np.reshape([each.reward for each in rollouts], (-1, self.group_size))
        spreads, has_signal = (
            rewards.std(1, ddof=1, keepdims=True),
            ~np.isclose(rewards, rewards[:, :1], 1e-12, 0).all(1),
        )
        self._advantages = ((rewards - rewards.mean(1, keepdims=True)) / (spreads + _SPREAD_FLOOR)).flatten()
        self._follow(cases[0], rollouts, bool(has_signal.any()))

        answers = TokenFile()
        for each in rollouts:
            ids = each.prompt + each.tokens
            answers.append(ids, np.arange(len(ids)) >= len(each.prompt))
        sampled = answers.finish()
        # Equal rewards teach nothing, though such answers still count in the mean, and in the divergence.
        trained = np.flatnonzero(np.repeat(has_signal | bool(self.beta), self.group_size))
        self._trained_share = sampled.trained[trained].sum() / sampled.trained.sum()
        return Selection(sampled, trained, _measures(rollouts) | {"reward_std": float(spreads.mean())})

    def weight(self, examples: Examples, indices: np.ndarray) -> float:
        return float(examples.trained[indices].sum() / self._trained_share)

    def loss(self, predictions: Predictions) -> dict[str, Tensor]:
        batch, temperature = predictions.batch, self._sampler.sampling.temperature
        log_probs = predictions.log_probs(temperature)
        sampled_at = log_probs.new_tensor(
            [value for index in batch.indices for value in self._rollouts[index].log_probs]
        )
        advantages = log_probs.new_tensor(self._advantages[list(batch.indices)].tolist())[batch.owners]
        # The decoder rounds otherwise than the trainer, so each token is weighted by how their probabilities differ.
        gaps = log_probs.detach() - sampled_at
        corrections = gaps.exp().clamp(max=_LARGEST_CORRECTION)
        ratios = (log_probs - log_probs.detach()).exp()  # 1, with the gradient of the log-probability
        sums = {
            "loss": -(corrections * ratios * advantages).sum(),
            "decoder_gap": gaps.abs().sum() / self._trained_share,
        }
        if self._reference is None:
            return sums
        with torch.no_grad():
            distances = self._reference.predict(batch).log_probs(temperature)
        distances = distances - log_probs
        divergence = (ratios * (distances.exp() - distances - 1)).sum()  # an estimate that is never negative
        return sums | {"loss": sums["loss"] + self.beta * divergence, "kl": divergence}

    def _follow(self, case: Case, rollouts: list[Rollout], has_signal: bool) -> None:
        """Keep an answer for the report, and say so if nothing is being learned."""
        history, first = self._history, rollouts[0]
        history["step"] += 1
        history["had_signal"] |= has_signal
        answer = f"{first.answer.whole}…" if first.answer.cut_short else first.answer.whole
        texts = {"prompt": case.messages[-1]["content"], "answer": answer}
        row = {"step": history["step"], "reward": first.reward} | {
            key: text[:_SHOWN_CHARACTERS] for key, text in texts.items()
        }
        stride = 2 ** max(0, math.ceil(math.log2(history["step"] / _SHOWN_ANSWERS)))
        history["shown"] = [each for each in history["shown"] if (each["step"] - 1) % stride == 0] + [row]
        if history["step"] == _PATIENT_STEPS:
            self._report_silence()

    def _report_silence(self) -> None:
        if not self._history["had_signal"]:
            cut = sum(each.answer.cut_short for each in self._rollouts) / len(self._rollouts)
            cause = (
                f"{cut:.0%} of the answers are cut short: raise grpo.generation.max_new_tokens. " if cut > 0.5 else ""
            )
            notice(
                f"No signal in {self._history['step']} step(s): all answers to a prompt had the same reward, so "
                f"nothing was learned. {cause}Give partial credit, raise grpo.group_size, or fine-tune first."
            )

    def answers_over_time(self) -> list[dict[str, Any]]:
        return self._history["shown"]

    def finish(self) -> None:
        if 0 < self._history["step"] < _PATIENT_STEPS and hasattr(self, "_rollouts"):
            self._report_silence()
        self._sampler.close()
        self._reference = None


def _measures(rollouts: list[Rollout]) -> dict[str, float]:
    return {
        "reward": float(np.mean([each.reward for each in rollouts])),
        "completion_tokens": float(np.mean([len(each.tokens) for each in rollouts])),
        "cut_short": float(np.mean([each.answer.cut_short for each in rollouts])),
    }
