"""Decode on a CPU straight from blocks or 16-bit weights, in two calls a token."""

import torch
from torch import Tensor

from lowprec.decoding.backends.base import Backend, Sequence, WeightReader, Work, grown_capacity
from lowprec.decoding.backends.lowering import Lowered
from lowprec.decoding.backends.parts import PARTS
from lowprec.formats.plan import only_blocks
from lowprec.kernels.dispatch import active_library
from lowprec.kernels.layers import soft_cap
from lowprec.kernels.memory import give_back
from lowprec.kernels.program import Cache, Token
from lowprec.models.source import ByRole, Source
from lowprec.models.weights import WeightsByRole, weight_reader
from lowprec.notices import notice
from lowprec.precision.kinds import kind_of

_CHUNK = 64  # tokens a run: enough to hide reading the weights, few enough to stay in cache
_EXPERT_CHUNK = 512  # each expert sees only a few of them


class CpuBackend(Backend):
    """A sequence's state is its `Cache`. It is batch-invariant: a token's bits do not depend on the batch."""

    layer_kinds = frozenset(PARTS)
    is_native = True

    def __init__(self, source: Source, dtype: torch.dtype, format: str | None = None) -> None:
        assert source.spec
        self._source, self._spec = source, source.spec
        super().__init__(self._spec.context, dtype, source.generation_config, self._spec.longrope_threshold)
        self._rounding = only_blocks(source.whole.layout.plan(format)) if format else {}
        if not format and (stored := source.weights_by_role()):
            self._lower_file(stored)
        else:
            self._replace_weights(weight_reader(source.whole, blocks=True))
        give_back()  # what reading the weights left between the panels
        self.can_rewind = not self._spec.is_recurrent
        chunk = _EXPERT_CHUNK if self._spec.has_experts else _CHUNK
        self._work = torch.empty(chunk, self._code.body.width, dtype=torch.float32, device="cpu")
        self._angles = self._angle_table(0)

    @classmethod
    def suits(cls, device: torch.device, dtype: torch.dtype) -> bool:
        return kind_of(device).is_cpu and dtype.itemsize == 2 and active_library() is not None

    @classmethod
    def load(cls, source: Source, device: torch.device, dtype: torch.dtype, format: str | None) -> "CpuBackend":
        return cls(source, dtype, format)

    @property
    def prefill_chunk(self) -> int:
        return min(len(self._work), _EXPERT_CHUNK // 2)

    def _lower(self, weights: ByRole) -> None:
        library = active_library()
        assert library
        vars(self).pop("_code", None)  # so that the old weights are gone before the new ones are read
        self._code = Lowered(self._spec, weights, library, self.dtype)

    def _lower_file(self, stored: ByRole) -> None:
        source = self._source
        try:
            self._lower(stored)
        except (ValueError, KeyError, RuntimeError, IndexError) as error:
            self._replace_weights(weight_reader(source.whole, blocks=True))  # its check names a tensor that is wrong
            notice(f"{source.name} was read the slow way, since the quick one failed: {error!r:.200}")

    def _replace_weights(self, read: WeightReader) -> None:
        self._lower(WeightsByRole(self._source.whole, read, self._rounding))

    def _copy(self, sequence: Sequence, length: int) -> Cache | None:
        return sequence.state and sequence.state.copy(grown_capacity(self.context or length, length), length)

    def _angle_table(self, positions: int) -> Tensor:
        """[short or long text, position, every rotary's angles side by side]"""
        nothing = torch.empty(positions, 0, dtype=torch.float32, device="cpu")
        tables = [
            torch.cat([nothing, *(rotary.angles(positions, long) for rotary in self._spec.rotaries)], dim=1)
            for long in ([False, True] if self.longrope_threshold else [False])
        ]
        return torch.stack(tables)

    def _make_room(self, work: Work) -> Cache:
        sequence, length = work.sequence, len(work.ids)
        capacity = grown_capacity(self.context or length, length)
        if sequence.state is None:
            sequence.state = Cache(self._code.body, self.dtype, capacity)
        elif sequence.state.capacity < length:
            sequence.state = sequence.state.copy(capacity, work.start)
        if self._angles.shape[1] < length:
            self._angles = self._angle_table(capacity)
        return sequence.state

    def _compute(self, work: list[Work], last: int) -> Tensor:
        caches = [self._make_room(each) for each in work]
        lengths = [len(each.ids) for each in work]
        tokens = [
            Token(ids[position], position, slot)
            for slot, (_, ids, start) in enumerate(work)
            for position in range(start, len(ids))
        ]
        body, tail, hidden, angles = self._code.body, self._code.tail, self._code.hidden, self._code.angles
        states = []
        for start in range(0, len(tokens), len(self._work)):
            chunk = tokens[start : start + len(self._work)]
            rows = self._work[: len(chunk)]
            is_long = [1 if self.is_long(lengths[token.slot]) else 0 for token in chunk]
            rows[:, angles.start : angles.stop] = self._angles[is_long, [token.position for token in chunk]]
            body.run(rows, chunk, caches, slice(tail))
            wanted = [row for row, token in enumerate(chunk) if token.position >= lengths[token.slot] - last]
            if wanted and tail < len(body):
                body.run(rows := rows[wanted], [chunk[row] for row in wanted], caches, slice(tail, None))
                states.append(rows[:, hidden.start : hidden.stop])
            elif wanted:
                states.append(rows[wanted, hidden.start : hidden.stop])
        return self._head(torch.cat(states))

    def _head(self, states: Tensor) -> Tensor:
        program, logits = self._code.head, self._code.logits
        rows = states.new_empty(len(states), program.width)
        rows[:, : states.shape[1]] = states
        for chunk in rows.split(_CHUNK):
            program.run(chunk)
        return soft_cap(rows[:, logits.start : logits.stop], self._spec.logit_cap)
