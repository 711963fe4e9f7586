"""Choose the next token from a model's logits."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lowprec.errors import ConfigError
from lowprec.kernels.sampling import draw_token
from lowprec.training_info.answer_defaults import USUAL_NEW_TOKENS

_COLDEST = torch.finfo(torch.float32).tiny  # the lowest temperature that fp32 can divide by
_LARGEST_DRAW = 1 - 2.0**-22  # its share of a total stays below that total in fp32
_WHOLE_WEIGHT = 2.0**40  # the likeliest token's on a GPU; a vocabulary of these still sums within int64


@dataclass(frozen=True)
class Sampling:
    """How long an answer may be, and how each of its tokens is chosen."""

    max_new_tokens: int = USUAL_NEW_TOKENS
    min_new_tokens: int = 0
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int | None = None  # None or 0 keeps all
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0  # as a share of the likeliest token's probability
    repetition_penalty: float = 1.0  # as in transformers: it counts the prompt's tokens too
    presence_penalty: float = 0.0  # these two as in OpenAI's API: they count the answer's tokens only
    frequency_penalty: float = 0.0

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
        if not 0 <= self.min_p <= 1:
            raise ConfigError(f"min_p must be from 0 to 1, not {self.min_p}.")
        if not 0.01 <= self.repetition_penalty <= 100:
            raise ConfigError(f"repetition_penalty must be from 0.01 to 100, not {self.repetition_penalty}.")
        for key in ("presence_penalty", "frequency_penalty"):
            if not -2 <= getattr(self, key) <= 2:
                raise ConfigError(f"{key} must be from -2 to 2, not {getattr(self, key)}.")


def penalize(logits: Tensor, prompt: list[int], answer: list[int], sampling: Sampling) -> None:
    """Make the tokens that have come already less likely, in place."""
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.from_numpy(np.unique(prompt + answer))
        seen = seen[seen < len(logits)].to(logits.device)
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    if answer and (sampling.presence_penalty or sampling.frequency_penalty):
        written, counts = (part.to(logits.device) for part in torch.tensor(answer).unique(return_counts=True))
        logits[written] -= sampling.presence_penalty + sampling.frequency_penalty * counts


def _below_best(logits: np.ndarray, temperature: float, dtype: type) -> Tensor:
    """The logits at that temperature, of which the largest is 0. torch would wake its threads for so little."""
    with np.errstate(over="ignore"):
        return torch.from_numpy(np.subtract(logits, logits.max(), dtype=dtype) / max(temperature, _COLDEST))


def _weights(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Unnormalized probabilities, of which the largest is 1."""
    return _below_best(logits, temperature, np.float64).exp_().numpy()


def _nucleus(tokens: np.ndarray, logits: np.ndarray, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
    """The fewest of `tokens` that hold `top_p` of their weight, in rising order, and their weights."""
    # One pass in fp32 is enough to find the total, and the few tokens that need sorting.
    rough = _below_best(logits, sampling.temperature, np.float32).softmax(0).numpy()
    total = 1 / float(rough.max())
    # Even if every weight were this small, together they would be less than what is cut.
    places = np.flatnonzero(rough >= (1 - sampling.top_p) / len(rough) / 2)
    likely = np.exp(_below_best(logits[places], sampling.temperature, np.float64).numpy())
    ranked = np.sort(likely)[::-1]
    count = min(len(ranked), int(np.searchsorted(ranked.cumsum(), sampling.top_p * total)) + 1)
    kept = likely > ranked[count - 1]
    kept[np.flatnonzero(likely == ranked[count - 1])[: count - kept.sum()]] = True  # of equals, the first tokens
    return tokens[places[kept]], likely[kept]


def _top_k(logits: Tensor, sampling: Sampling) -> tuple[np.ndarray, Tensor]:
    """The tokens that pass that filter, in rising order, and their logits."""
    if not sampling.top_k or sampling.top_k >= len(logits):
        return _every_token(len(logits)), logits
    tokens = np.sort(logits.topk(sampling.top_k).indices.numpy())
    return tokens, logits[tokens]


def _candidates(logits: Tensor, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that pass the filters, in rising order, and their weights, of which the largest is 1."""
    tokens, logits = _top_k(logits, sampling)
    if sampling.top_p < 1:
        tokens, weights = _nucleus(tokens, logits.numpy(), sampling)
    else:
        weights = _weights(logits.numpy(), sampling.temperature)
    if sampling.min_p:
        kept = np.flatnonzero(weights >= sampling.min_p)
        tokens, weights = tokens[kept], weights[kept]
    return tokens, weights


@functools.cache
def _every_token(count: int) -> np.ndarray:
    return np.arange(count)


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """One row of logits after temperature, then top-k, top-p and min-p."""
    tokens, weights = _candidates(logits, sampling)
    chances = np.zeros(len(logits))
    chances[tokens] = weights / weights.sum()
    return torch.from_numpy(chances)


def pick(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    """The next token. Its draws come from a CPU generator, so that a seed means the same on every device.

    `top_p` is rejection sampling: a first draw is from all tokens, and only if that one is cut does the second need the
    sorted nucleus. Together they give each token of the nucleus its exact share.
    """
    if sampling.temperature == 0:
        return int(logits.numpy().argmax())  # many times faster than torch's
    draw = _draw(generator)
    if sampling.top_p < 1:
        tokens, kept = _top_k(logits, sampling)
        drawn, draw = draw_token(kept, max(sampling.temperature, _COLDEST), draw), _draw(generator)
        if drawn.ahead < sampling.top_p and drawn.weight >= sampling.min_p:
            return int(tokens[drawn.place])
    tokens, weights = _candidates(logits, sampling)
    running = weights.cumsum()
    return int(tokens[np.searchsorted(running, draw * running[-1], side="right")])


def _draw(generator: torch.Generator) -> float:
    return float(torch.rand((), dtype=torch.float64, generator=generator))


def pick_on_device(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """As `pick`, as a tensor of one token. It reads nothing back, and needs no float64."""
    if sampling.temperature == 0:
        return logits.argmax(0, keepdim=True)
    shares = ((logits - logits.max()) / max(sampling.temperature, _COLDEST)).exp_()
    # Integers add up exactly in any order. In floats, a GPU's running sum could rise at a token that has no weight.
    weights = (shares * _WHOLE_WEIGHT).long()
    if sampling.top_k and sampling.top_k < len(logits):
        best = logits.topk(sampling.top_k).indices
        weights = torch.zeros_like(weights).scatter_(0, best, weights.gather(0, best))
    proposed = None
    if sampling.top_p < 1:
        proposed = _drawn_on_device(weights, generator)
        ranked, order = weights.sort(descending=True)
        running = ranked.cumsum(0)
        is_needed = running - ranked <= ((running[-1] * sampling.top_p).long() - 1).clamp_(min=0)
        weights = weights.scatter_(0, order, ranked.where(is_needed, 0))
    if sampling.min_p:
        weights = weights.where(shares >= sampling.min_p, 0)
    token = _drawn_on_device(weights, generator)
    return token if proposed is None else proposed.where(weights.gather(0, proposed) > 0, token)


def _drawn_on_device(weights: Tensor, generator: torch.Generator) -> Tensor:
    running = weights.cumsum(0)
    target = running[-1] * min(_draw(generator), _LARGEST_DRAW)
    return (running[:-1] <= target).sum(0, keepdim=True)  # which even NaN logits cannot take past the end


def random_stream(seed: int, index: int) -> torch.Generator:
    """The generator of a prompt's answer number `index`. The first has the seed itself, whatever `n` is."""
    own = int(np.random.SeedSequence([seed, index]).generate_state(1)[0]) if index else seed
    return torch.Generator().manual_seed(own)
