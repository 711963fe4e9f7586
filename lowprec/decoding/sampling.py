"""Choose the next token from a model's logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lowprec.errors import ConfigError


@dataclass(frozen=True)
class Sampling:
    """How long an answer may be, and how each of its tokens is chosen."""

    max_new_tokens: int = 256
    min_new_tokens: int = 0
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int | None = None  # None or 0 keeps all
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise ConfigError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        if not 0 <= self.min_new_tokens <= self.max_new_tokens:
            raise ConfigError(
                f"min_new_tokens must be from 0 to max_new_tokens ({self.max_new_tokens}), not {self.min_new_tokens}."
            )
        if not 0 <= self.temperature < math.inf:
            raise ConfigError(f"temperature must be 0 (greedy) or a positive number, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 0:
            raise ConfigError(f"top_k must be positive, or 0 to keep every token, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise ConfigError(f"top_p must be above 0 and at most 1, not {self.top_p}.")


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """One row of logits after temperature, then top-k, then top-p."""
    logits = logits.double()
    logits = (logits - logits.max()) / sampling.temperature
    if sampling.top_k and sampling.top_k < len(logits):
        kept = logits.topk(sampling.top_k)
        logits = torch.full_like(logits, -math.inf).scatter_(0, kept.indices, kept.values)
    chances = logits.softmax(0)
    if sampling.top_p < 1:
        ranked, order = chances.sort(descending=True)
        chances[order[ranked.cumsum(0) - ranked >= sampling.top_p]] = 0
    return chances / chances.sum()


def pick(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    """The next token. One draw from a CPU generator a token, so that a seed means the same on every device."""
    if sampling.temperature == 0:
        return int(logits.numpy().argmax())  # many times faster than torch's
    running = probabilities(logits, sampling).cumsum(0)
    draw = torch.rand((), dtype=torch.float64, generator=generator) * running[-1]
    return int(torch.searchsorted(running, draw, right=True))
