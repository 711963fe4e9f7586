"""Texts laid end to end, with no padding."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowprec.architectures.encoders.base import EncoderSpec
from lowprec.kernels.dispatch import require

Rows = Sequence[Sequence[int]]


@dataclass(frozen=True)
class PackedTexts:
    """Its tensors are int64 and on the CPU, whatever the model's device."""

    ids: Tensor
    types: Tensor  # of each token
    lengths: Tensor
    prompt_lengths: Tensor  # the tokens at each text's start that `Pooling.include_prompt` is about

    @classmethod
    def of(cls, texts: Rows, types: Rows | None = None, prompt_lengths: Sequence[int] | None = None) -> "PackedTexts":
        """From each text's token ids, with its special tokens. Token types and prompt lengths are 0 by default."""
        lengths = [len(text) for text in texts]
        require(types is None or [len(row) for row in types] == lengths, "Each token needs one token type")
        require(prompt_lengths is None or len(prompt_lengths) == len(texts), "Each text needs one prompt length")
        ids = _joined(texts)
        return cls(
            ids,
            torch.zeros_like(ids) if types is None else _joined(types),
            _joined([lengths]),
            _joined([[0] * len(texts) if prompt_lengths is None else prompt_lengths]),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, span: slice) -> "PackedTexts":
        """Some consecutive texts."""
        first, end, step = span.indices(len(self))
        require(step == 1, "Take consecutive texts")
        tokens = slice(int(self.lengths[:first].sum()), int(self.lengths[:end].sum()))
        return PackedTexts(self.ids[tokens], self.types[tokens], self.lengths[span], self.prompt_lengths[span])

    @property
    def starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    @property
    def positions(self) -> Tensor:
        """Of each token in its own text."""
        return torch.arange(len(self.ids), device="cpu") - self.starts.repeat_interleave(self.lengths)

    def check(self, spec: EncoderSpec) -> None:
        require(len(self) > 0 and int(self.lengths.min()) > 0, "An encoder needs at least one token of each text")
        longest = int(self.lengths.max())
        require(longest <= spec.max_tokens, f"A text has {longest} tokens, and this encoder takes {spec.max_tokens}")
        require(_all_below(self.ids, spec.vocabulary), f"A token id lies outside the vocabulary of {spec.vocabulary}")
        if spec.token_types:
            require(_all_below(self.types, spec.token_types), f"This encoder has {spec.token_types} token types")
        within = (self.prompt_lengths >= 0) & (self.prompt_lengths < self.lengths)
        require(bool(within.all()), "A prompt must be shorter than its whole text")


def _joined(rows: Rows) -> Tensor:
    return torch.tensor(list(itertools.chain.from_iterable(rows)), dtype=torch.int64, device="cpu")


def _all_below(values: Tensor, limit: int) -> bool:
    return bool(((values >= 0) & (values < limit)).all())
