"""Prompt-lookup speculative decoding: draft tokens by copying from earlier text, and verify them in one pass.

A draft only lets logits be computed early. Each token is still chosen from its own logits, so the answer is the same.
"""

import math

from torch import Tensor

from lowprec.decoding.backends.base import Backend, Sequence, shared_length

_SHORTEST_MATCH, _LONGEST_MATCH = 4, 14  # tokens
# A drafted token costs about a third of one computed alone. It is that likely to be right only while the draft is
# no longer than half of the match.
_MATCHED_FOR_EACH_DRAFTED = 2


class PromptLookup:
    """Gives the logits that follow one growing text."""

    def __init__(self, backend: Backend, sequence: Sequence) -> None:
        self._backend, self.sequence = backend, sequence
        self._ends: dict[tuple[int, ...], int] = {}  # where each short run of tokens last ended
        self._indexed = _SHORTEST_MATCH
        self._ahead: dict[int, Tensor] = {}  # logits, by the length of the drafted text that they follow
        self._drafted: list[int] = []

    def logits(self, ids: list[int]) -> Tensor:
        """[1, vocabulary]"""
        if len(ids) not in self._ahead or self.sequence.tokens != self._drafted or self._drafted[: len(ids)] != ids:
            self._drafted = ids + self._draft(ids)
            rows = self._backend.logits({self.sequence: self._drafted}, 1 + len(self._drafted) - len(ids))
            self._ahead = dict(enumerate(rows.split(1), len(ids)))
        return self._ahead.pop(len(ids))

    def _draft(self, ids: list[int]) -> list[int]:
        for end in range(self._indexed, len(ids)):
            self._ends[tuple(ids[end - _SHORTEST_MATCH : end])] = end
        self._indexed = max(self._indexed, len(ids))
        end = self._ends.get(tuple(ids[-_SHORTEST_MATCH:]), 0)
        matched = shared_length(ids[max(0, end - _LONGEST_MATCH) : end][::-1], ids[-_LONGEST_MATCH:][::-1])
        limits = [
            limit for limit in (self._backend.context, self._backend.longrope_threshold) if limit and limit >= len(ids)
        ]
        count = min(matched // _MATCHED_FOR_EACH_DRAFTED, min(limits, default=math.inf) - len(ids))
        return ids[end : end + int(count)]
