"""Decode on a GPU with a static cache, so that each new token is one replay of a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowprec.decoding.backends.transformers import first_unseen, grown_capacity
from lowprec.gguf.metadata import layer_windows

_CHUNK = 1024  # tokens of a prompt at a time, which bounds the mask and the activations
Step = Callable[[Tensor], Tensor]


def capture(step: Step, inputs: Tensor) -> Step:
    """`step` as a CUDA graph. Each call overwrites the result of the one before."""
    graph, fixed = torch.cuda.CUDAGraph(), inputs.clone()
    with torch.cuda.device(inputs.device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step(fixed)  # compiling kernels and making cuBLAS's workspace cannot be recorded
        with torch.cuda.graph(graph, stream=side):
            result = step(fixed)

    def replay(inputs: Tensor) -> Tensor:
        with torch.cuda.device(fixed.device):
            fixed.copy_(inputs)
            graph.replay()
        return result

    return replay


class _Slots:
    """What transformers' attention takes for its cache. Positions are a tensor, so a recording holds for any."""

    def __init__(self, store: Tensor, positions: Tensor) -> None:
        self._store, self._places = store, positions[:, None, :, None]

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self._store[layer]
        places = self._places.expand_as(key)
        return keys.scatter_(2, places, key), values.scatter_(2, places, value)


class ReplayedModel:
    """As `CachedModel`, for the GGUF architectures. Each row has its own slot in the cache."""

    can_batch = True

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model, self.config, self.generation_config = model, model.config, model.generation_config
        self.dtype, self._windows = dtype, layer_windows(model.config)
        heads = self.config.num_attention_heads
        key_heads = getattr(self.config, "num_key_value_heads", heads)
        width = getattr(self.config, "head_dim", None) or self.config.hidden_size // heads
        # [layers, keys and values, slots, heads, positions, width]
        self._store = torch.zeros(len(self._windows), 2, 0, key_heads, 0, width, dtype=dtype, device=model.device)
        self._replay: Step | None = None
        self.computed = 0
        self.reset()

    def reset(self) -> None:
        self._seen: dict[int, list[int]] = {}

    def _make_room(self, slots: int, length: int) -> None:
        old, (layers, _, had, heads, capacity, width) = self._store, self._store.shape
        if slots > had or length > capacity:
            wanted = capacity if length <= capacity else grown_capacity(self.config, length)
            self._store, self._replay = old.new_zeros(layers, 2, max(slots, had), heads, wanted, width), None
            self._store[:, :, :had, :, :capacity] = old

    def _run(self, inputs: Tensor, store: Tensor) -> Tensor:
        """From ids and positions [2, slots, tokens] to each slot's last logits, reading nothing back to the host."""
        ids, positions = inputs
        age = positions[:, None, :, None] - torch.arange(store.shape[4], device=store.device)
        masks = {window: (age >= 0) & (age < window) if window else age >= 0 for window in set(self._windows)}
        for mask in masks.values():
            mask.visibility = None  # working out its intervals would read it back
        given: Any = masks[self._windows[0]]
        if len(masks) > 1:
            given = {kind: masks[window] for kind, window in zip(self.config.layer_types, self._windows, strict=True)}
        cache = _Slots(store, positions)
        output = self._model(
            ids, attention_mask=given, position_ids=positions, cache=cache, use_cache=False, logits_to_keep=1
        )
        return output.logits[:, -1].float()

    def _step(self, rows: dict[int, list[int]]) -> Tensor:
        """The last token of each of `rows`, all at once. A slot that idles writes just past what it keeps."""
        store = self._store
        idle = {slot: min(len(self._seen.get(slot, ())), store.shape[4] - 1) for slot in range(store.shape[2])}
        self._seen = {slot: ids[: idle[slot]] for slot, ids in self._seen.items()}
        pairs = [(rows[slot][-1], len(rows[slot]) - 1) if slot in rows else (0, idle[slot]) for slot in idle]
        inputs = torch.tensor(list(zip(*pairs, strict=True)), device=store.device)[..., None]
        self._replay = self._replay or capture(lambda inputs: self._run(inputs, store), inputs)
        return self._replay(inputs)

    def _prompt(self, slot: int, ids: list[int], start: int) -> Tensor:
        for first in range(start, len(ids), _CHUNK):
            end = min(first + _CHUNK, len(ids))
            inputs = torch.tensor([[ids[first:end]], [list(range(first, end))]], device=self._store.device)
            logits = self._run(inputs, self._store[:, :, slot : slot + 1, :, :end])
        return logits

    @torch.no_grad()
    def __call__(self, rows: Sequence[list[int]], live: Sequence[int]) -> Tensor:
        """The fp32 logits that follow each of the `live` ones among `rows`."""
        self._make_room(len(rows), max(len(rows[slot]) for slot in live))
        # Forgotten until the end, since an interrupted call leaves a slot half written.
        starts = {slot: first_unseen(self._seen.pop(slot, []), rows[slot], 1) for slot in live}
        if all(start == len(rows[slot]) - 1 for slot, start in starts.items()):
            logits = self._step({slot: rows[slot] for slot in live})[list(live)]
        else:
            logits = torch.cat([self._prompt(slot, rows[slot], start) for slot, start in starts.items()])
        self._seen |= {slot: list(rows[slot]) for slot in live}
        self.computed += sum(len(rows[slot]) - start for slot, start in starts.items())
        return logits
