"""One answer in the making."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from lowprec.chat.prompts import PromptTooLong
from lowprec.decoding.sampling import Sampling
from lowprec.decoding.text import AnswerText
from lowprec.errors import ConfigError, RunError


class TokenMask(Protocol):
    """Limits which tokens may come next. A ConfigError or RunError from it ends only its own request."""

    def apply(self, logits: Tensor) -> None:
        """Set the logits of the tokens that may not to minus infinity, in place."""

    def advance(self, token: int) -> bool | None:
        """Take note of the token that was chosen. True says that nothing may follow it."""

    def forced_tokens(self, to_the_end: bool) -> list[int]:
        """The next tokens, as far as there is no choice. With `to_the_end`, none unless they end the answer."""


class TokenLogProbs(NamedTuple):
    """What the model itself made of a token, before any penalty or mask."""

    token: int
    log_prob: float
    top_log_probs: list[tuple[int, float]]  # the tokens that it preferred in that place, best first

    @classmethod
    def of(cls, token: int, log_probs: Tensor, count: int) -> "TokenLogProbs":
        best = log_probs.topk(min(count, len(log_probs)))
        return cls(token, float(log_probs[token]), list(zip(best.indices.tolist(), best.values.tolist(), strict=True)))


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: Sampling
    generator: torch.Generator | None = None  # by default its own, from the sampling's seed
    mask: TokenMask | None = None
    text: AnswerText | None = None  # which follows the tokens, and ends the answer at a stop text
    top_log_probs: int | None = None  # if set, `log_probs` are kept, each with so many of the likeliest tokens
    log_prob_temperature: float = 1.0  # at which those are taken
    wants_prompt_log_probs: bool = False  # whether `prompt_log_probs` are kept as well
    group: object = None  # those with the same one share their turns, as the answers for one client do
    # The engine fills these in.
    tokens: list[int] = field(default_factory=list)  # without the stop token
    finish: Literal["stop", "length", "cancelled", "failed"] | None = None
    failure: ConfigError | RunError | None = None  # the former if the request itself is at fault
    log_probs: list[TokenLogProbs] = field(default_factory=list)  # with the stop token's
    prompt_log_probs: list[TokenLogProbs] = field(default_factory=list)  # from its second token on
    cached: int = 0  # the prompt's tokens that had been computed already


def check_prompt(ids: Sequence[int], context: int | None, where: str = "The prompt") -> None:
    """Raise ConfigError unless `ids` leave room for an answer in a context of that many tokens."""
    if not ids:
        raise ConfigError(f"{where} is empty. Give some text.")
    if context is not None and len(ids) >= context:
        raise PromptTooLong(
            f"{where} has {len(ids):,} tokens, which leaves no room for an answer in the model's context of "
            f"{context:,}. Shorten it."
        )
