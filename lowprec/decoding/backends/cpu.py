"""Decode on a CPU straight from blocks or 16-bit weights, with a static cache and two calls a token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowprec.decoding.backends.lowering import Translation
from lowprec.decoding.backends.transformers import first_unseen, grown_capacity, longrope_switch
from lowprec.formats import FORMATS
from lowprec.kernels.cpu.library import Library
from lowprec.kernels.layers import soft_cap
from lowprec.kernels.program import Cache
from lowprec.models.load import empty_model
from lowprec.models.source import ModelSource
from lowprec.models.weights import weight_reader
from lowprec.quant import Blocks, quantize

_CHUNK = 64  # tokens a run: enough to hide reading the weights, few enough to stay in cache


class NativeModel:
    """As `CachedModel`. Each row has its own slot in the cache, and gets the same bits in any batch."""

    def __init__(self, source: ModelSource, library: Library, dtype: torch.dtype, format: str | None = None) -> None:
        stock, stored = empty_model(source, torch.float32), weight_reader(source, blocks=True)
        formats = source.layout.plan(format) if format else {}

        def read(name: str) -> Tensor | Blocks:
            weight = stored(name)
            if isinstance(weight, Blocks) or formats.get(name) not in FORMATS:
                return weight
            return quantize(weight.T if name in source.layout.transposed else weight, formats[name])

        self.config, self.generation_config, self.dtype = stock.config, stock.generation_config, dtype
        self._code = Translation(source, stock, read, library, dtype)
        self._rotary = getattr(stock.base_model, "rotary_emb", None)
        self._switch = longrope_switch(self.config)
        self._work = torch.empty(_CHUNK, self._code.body.width, dtype=torch.float32, device="cpu")
        self._cache: Cache | None = None
        self._angles: Tensor | None = None
        self._long = False
        self.computed = 0
        self.reset()

    @property
    def can_batch(self) -> bool:
        return self._switch is None

    def reset(self) -> None:
        self._seen: dict[int, list[int]] = {}

    def _make_room(self, slots: int, length: int) -> None:
        old = self._cache
        if old is None or slots > old.slots or length > old.capacity:
            capacity = grown_capacity(self.config, length)
            size = (max(slots, old.slots), old.capacity if length <= old.capacity else capacity) if old else None
            self._cache, self._angles = Cache(self._code.body, self.dtype, *size or (slots, capacity), old), None
        if self._switch is not None and self._long != (length > self._switch):
            self._long, self._angles = not self._long, None
            self.reset()
        if self._angles is None and self._cache:
            self._angles = torch.stack([self._table(kind, self._cache.capacity) for kind in self._code.rope_kinds])

    def _table(self, kind: str | None, capacity: int) -> Tensor:
        """The model's own module gives the angles, whatever its scaling. It picks longrope's by the last position."""
        if self._rotary is None:
            return self._work.new_empty(capacity, 0)
        last = self.config.max_position_embeddings if self._switch is None or self._long else self._switch
        positions = torch.arange(capacity, device="cpu").clamp(max=last - 1)[None]
        cos, sin = self._rotary(self._work, positions, *([kind] if kind else []))
        return torch.cat([part[0].chunk(2, -1)[0] for part in (cos, sin)], -1)

    def _states(self, rows: dict[int, Sequence[int]], kept: int) -> Tensor:
        """The hidden states of each slot's last `kept` tokens. Only what its cache lacks is computed."""
        self._make_room(max(rows) + 1, max(map(len, rows.values())))
        tokens: list[tuple[int, int, int]] = []
        for slot, ids in rows.items():
            # An interrupted call leaves the slot half written.
            start = first_unseen(self._seen.pop(slot, []), ids, kept)
            tokens += [(ids[place], place, slot) for place in range(start, len(ids))]
        states = []
        for start in range(0, len(tokens), _CHUNK):
            part = tokens[start : start + _CHUNK]
            self._code.body.run(self._work[: len(part)], part, self._cache, self._angles)
            wanted = [row for row, (_, place, slot) in enumerate(part) if place >= len(rows[slot]) - kept]
            states += [self._work[wanted, : len(self._code.hidden)]] if wanted else []
        self._seen |= {slot: list(ids) for slot, ids in rows.items()}
        self.computed += len(tokens)
        return torch.cat(states)

    def _logits(self, states: Tensor) -> Tensor:
        head, columns = self._code.head, self._code.logits
        work = states.new_empty(len(states), head.width)
        work[:, : states.shape[1]] = states
        for part in work.split(_CHUNK):
            head.run(part)
        cap = getattr(self.config, "final_logit_softcapping", None)
        return soft_cap(work[:, columns.start : columns.stop], cap or 0.0)

    def __call__(self, rows: Sequence[list[int]], live: Sequence[int]) -> Tensor:
        """The fp32 logits that follow each of the `live` ones among `rows`."""
        return self._logits(self._states({row: rows[row] for row in live}, 1))

    def logits(self, ids: list[int], last: int) -> Tensor:
        """The fp32 logits that follow each of the `last` tokens of `ids`."""
        return self._logits(self._states({0: ids}, last))
