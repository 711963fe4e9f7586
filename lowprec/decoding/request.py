"""One answer in the making."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor

from lowprec.decoding.sampling import Sampling
from lowprec.errors import ConfigError


class TokenMask(Protocol):
    """Limits which tokens may come next."""

    def apply(self, logits: Tensor) -> None:
        """Set the logits of the tokens that may not to minus infinity, in place."""

    def advance(self, token: int) -> None:
        """Take note of the token that was chosen."""


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: Sampling
    generator: torch.Generator | None = None  # by default its own, from the sampling's seed
    mask: TokenMask | None = None
    # The engine fills these in.
    tokens: list[int] = field(default_factory=list)  # without the stop token
    finish: Literal["stop", "length", "cancelled"] | None = None


def check_prompt(ids: Sequence[int], context: int | None, where: str = "The prompt") -> None:
    """Raise ConfigError unless `ids` leave room for an answer in a context of that many tokens."""
    if not ids:
        raise ConfigError(f"{where} is empty. Give some text.")
    if context is not None and len(ids) >= context:
        raise ConfigError(
            f"{where} has {len(ids):,} tokens, which leaves no room for an answer in the model's context of "
            f"{context:,}. Shorten it."
        )
