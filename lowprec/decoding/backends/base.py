"""What the engine asks of anything that runs a model a few tokens at a time."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lowprec.models.source import Source
from lowprec.precision.device import computing_on
from lowprec.precision.kinds import kind_of
from lowprec.quant import Blocks

WeightReader = Callable[[str], Tensor | Blocks]  # by the names of `state_dict()`
_SMALLEST_CACHE = 256  # positions


@dataclass(eq=False)
class Sequence:
    """One text's place in a backend."""

    tokens: list[int] = field(default_factory=list)  # those that `state` has taken in
    state: Any = None  # the backend's own


class Work(NamedTuple):
    """`ids` are to be computed from `start` on. The sequence's state is right for those before, and stale after."""

    sequence: Sequence
    ids: list[int]
    start: int


class Backend(abc.ABC):
    """Gives the logits that follow texts, and computes only the tokens that each one's sequence has not seen."""

    layer_kinds: ClassVar[frozenset[type]] = frozenset()  # the parts of a ModelSpec that it can run
    device = torch.device("cpu")
    is_native = False  # whether it runs on our CPU kernels alone, which are batch-invariant
    can_rewind = True  # whether a sequence can go back to fewer tokens. Recurrent layers cannot.
    continues_with_several = True  # whether a sequence can go on by more than one token at once

    def __init__(
        self, context: int | None, dtype: torch.dtype, generation_config: Any, longrope_threshold: int | None
    ) -> None:
        self.context, self.dtype, self.generation_config = context, dtype, generation_config
        self.longrope_threshold = longrope_threshold  # the length past which all rotary angles change
        self.computed = 0  # tokens, in all
        self._sequences: set[Sequence] = set()

    @classmethod
    @abc.abstractmethod
    def suits(cls, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether this is the way to run on that device, for the models that it `covers`."""

    @classmethod
    def covers(cls, source: Source) -> bool:
        return source.spec is not None and source.spec.layer_kinds <= cls.layer_kinds

    @classmethod
    @abc.abstractmethod
    def load(cls, source: Source, device: torch.device, dtype: torch.dtype, format: str | None) -> "Backend":
        """This backend, or a slower one. If it reads blocks, `format` rounds the weights as they load."""

    @abc.abstractmethod
    def _compute(self, work: list[Work], last: int) -> Tensor:
        """Update each sequence's state, and give the fp32 logits that follow its `last` tokens, in order."""

    @abc.abstractmethod
    def _copy(self, sequence: Sequence, length: int) -> Any:
        """A state of its own that is right for the first `length` tokens of `sequence`."""

    @abc.abstractmethod
    def _replace_weights(self, read: WeightReader) -> None: ...

    @property
    def prefill_chunk(self) -> int:
        """How many of a prompt's tokens a server computes at once, while its other requests wait."""
        return 64 if kind_of(self.device).is_cpu else 1024

    def new(self) -> Sequence:
        self._sequences.add(sequence := Sequence())
        return sequence

    def fork(self, sequence: Sequence, length: int) -> Sequence:
        """A second sequence that has seen the first `length` tokens of this one."""
        if length > len(sequence.tokens) or not self._can_continue(sequence, length):
            raise ValueError(f"A sequence of {len(sequence.tokens)} tokens cannot be forked at {length}")
        twin = self.new()
        twin.state, twin.tokens = self._copy(sequence, length), sequence.tokens[:length]
        return twin

    def free(self, sequence: Sequence) -> None:
        self._sequences.discard(sequence)
        sequence.tokens, sequence.state = [], None

    def take_weights(self, read: WeightReader) -> None:
        """Go on with other weights of the same shapes. Every sequence then starts afresh."""
        for sequence in self._sequences:
            sequence.tokens = []
        self._replace_weights(read)

    def is_long(self, length: int) -> bool:
        return self.longrope_threshold is not None and length > self.longrope_threshold

    def _can_continue(self, sequence: Sequence, length: int) -> bool:
        """Whether the state can be made that of the first `length` tokens."""
        same_angles = self.is_long(length) == self.is_long(len(sequence.tokens))
        return same_angles and (self.can_rewind or length == len(sequence.tokens))

    def reusable(self, sequence: Sequence, ids: list[int], last: int = 1) -> int:
        """How many of `ids` need not be computed in `sequence`, if their `last` must be."""
        shared = shared_length(sequence.tokens, ids[: len(ids) - last])
        same_angles = self.is_long(len(ids)) == self.is_long(len(sequence.tokens))
        return shared if same_angles and self._can_continue(sequence, shared) else 0

    @torch.no_grad()
    def logits(self, texts: Mapping[Sequence, list[int]], last: int = 1) -> Tensor:
        """The fp32 logits [len(texts) * last, vocabulary] that follow the `last` tokens of each text."""
        work = [Work(sequence, ids, self.reusable(sequence, ids, last)) for sequence, ids in texts.items()]
        for sequence in texts:
            sequence.tokens = []  # an interrupted call leaves the state half written
        with computing_on(self.device):
            logits = self._compute(work, last)
        for sequence, ids, start in work:
            sequence.tokens = list(ids)
            self.computed += len(ids) - start
        return logits


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens both begin with."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(place for place in range(length) if first[place] != second[place])


def grown_capacity(context: int, length: int) -> int:
    """The positions to give a cache that `length` has outgrown."""
    return min(max(_SMALLEST_CACHE, 2 * length), max(length, context))
