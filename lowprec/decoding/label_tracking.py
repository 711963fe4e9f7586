"""A causal LM's probability of each label, read from the steps by which it wrote one, at no further cost.

At each step, a token that was not taken gives its probability to the labels that it could have begun, in equal parts.
So the label that was written has its exact probability, and the others are estimates.
"""

import bisect
from typing import Any

import numpy as np
from torch import Tensor

from lowprec.decoding.request import TokenMask
from lowprec.decoding.text import AnswerText
from lowprec.labels.classification import Classification, Labeller, Outputs

_RIVALS = 32  # the likeliest tokens of a step, which have nearly all of its probability
_LEAST_PROBABILITY = 1e-9


def _key(text: str) -> str:
    """Without spaces, which a token loses when it is decoded alone, and without the end of a split character."""
    return "".join(text.split()).strip("\N{REPLACEMENT CHARACTER}")


class LabelIndex:
    """Finds the labels that begin with a text."""

    def __init__(self, labeller: Labeller, tokenizer: Any, end_tokens: list[int]) -> None:
        self.labeller, self.tokenizer, self.end_tokens = labeller, tokenizer, end_tokens
        self.places = {label: place for place, label in enumerate(labeller.labels)}
        ordered = sorted((_key(label), place) for label, place in self.places.items())
        self._keys, self._places = [key for key, _ in ordered], [place for _, place in ordered]

    def after(self, written: str, token: int) -> list[int]:
        """The places of the labels that are left once `token` follows the `written` part of an answer."""
        piece = "" if token in self.end_tokens else self.tokenizer.decode([token])
        start = _key(written) + _key(piece)
        if not (start or piece.strip()):  # a space before the answer says nothing of which it is
            return []
        has_ended = token in self.end_tokens or ("\n" in piece and bool(written.strip()))
        last = start if has_ended else start + chr(0x10FFFF)
        return self._places[bisect.bisect_left(self._keys, start) : bisect.bisect_right(self._keys, last)]


class LabelTracker:
    """Wraps the mask of one answer that is held to the labels."""

    def __init__(self, mask: TokenMask, text: AnswerText, index: LabelIndex) -> None:
        self._mask, self._text, self._index = mask, text, index
        self._probabilities = np.zeros(len(index.places))
        self._on_path = 1.0  # the probability of the tokens that were taken
        self._step: dict[int, float] = {}  # of the next tokens, until one is taken
        self._written = ""

    def apply(self, logits: Tensor) -> None:
        self._mask.apply(logits)
        allowed = np.flatnonzero(np.isfinite(values := logits.numpy()))
        if 0 < len(allowed) <= len(values) // 2 or self._text.text:  # else it is free, and so is reasoning
            weights = np.exp(values[allowed].astype(np.float64) - values[allowed].max())
            self._step = dict(zip(allowed.tolist(), (weights / weights.sum()).tolist(), strict=True))
            self._written = self._text.text

    def _take(self, taken: list[int]) -> None:
        step, self._step = self._step, {}
        if not step:  # the token was forced
            return
        for token in sorted(step, key=step.__getitem__, reverse=True)[:_RIVALS]:
            if token not in taken and (places := self._index.after(self._written, token)):
                self._probabilities[places] += self._on_path * step[token] / len(places)
        self._on_path *= sum(step.get(token, 0.0) for token in taken)

    def advance(self, token: int) -> bool | None:
        self._take([token])
        return self._mask.advance(token)

    def forced_tokens(self, to_the_end: bool) -> list[int]:
        return self._mask.forced_tokens(to_the_end)

    def classification(self, answer: str, prompt_tokens: int) -> Classification:
        """Once the answer has ended. One that was cut short, and so is no label, needs review."""
        self._take(self._index.end_tokens)  # the engine does not advance a mask by an end token
        if (place := self._index.places.get(answer.strip())) is None:
            return Classification(answer, tokens=prompt_tokens)
        probabilities = self._probabilities + _LEAST_PROBABILITY
        probabilities[place] += self._on_path
        outputs = Outputs(np.log(probabilities)[None], np.ones(1), [prompt_tokens], [False], np.array([place]))
        return self._index.labeller.classify(outputs)[0]
