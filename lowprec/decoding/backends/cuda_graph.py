"""Decode on a GPU with a static cache, so that each new token is one replay of a CUDA graph."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowprec.architectures.spec import Attention, FeedForward
from lowprec.decoding.backends.base import Backend, Sequence, WeightReader, Work, grown_capacity
from lowprec.decoding.backends.transformers import TransformersBackend, load_with_blocks
from lowprec.models.load import replace_weights
from lowprec.models.source import ModelSource, Source
from lowprec.notices import notice_once
from lowprec.patching import attention
from lowprec.precision.kinds import kind_of, runtime_of

_CHUNK = 1024  # tokens of a prompt at a time, which bounds the mask and the activations
Step = Callable[[Tensor], Tensor]


def capture(step: Step, inputs: Tensor) -> Step:
    """`step` as a CUDA graph. Each call overwrites the result of the one before."""
    cuda = runtime_of(inputs.device)
    graph, fixed = cuda.CUDAGraph(), inputs.clone()
    with cuda.device(inputs.device):
        side = cuda.Stream()
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            step(fixed)  # compiling kernels and making cuBLAS's workspace cannot be recorded
        with cuda.graph(graph, stream=side):
            result = step(fixed)

    def replay(inputs: Tensor) -> Tensor:
        with cuda.device(fixed.device):
            fixed.copy_(inputs)
            graph.replay()
        return result

    return replay


class _StaticCache:
    """What transformers' attention takes for its cache. Positions are a tensor, so a recording holds for any."""

    def __init__(self, store: Tensor, positions: Tensor) -> None:
        self._store, self._places = store, positions[:, None, :, None]

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self._store[layer]
        places = self._places.expand_as(key)
        return keys.scatter_(2, places, key), values.scatter_(2, places, value)


class CudaGraphBackend(Backend):
    """transformers' layers, multiplying straight from a GGUF's blocks. A sequence's state is its slot in the cache."""

    layer_kinds = frozenset({Attention, FeedForward})

    def __init__(self, model: Any, source: ModelSource, dtype: torch.dtype) -> None:
        spec = source.spec
        assert spec
        super().__init__(spec.context, dtype, model.generation_config, None)
        self.device = model.device
        self._model, self._spec, self._layout = model, spec, source.layout
        self._windows = [mixer.window for mixer in spec.attentions]
        first = spec.attentions[0]
        # [layers, keys and values, slots, heads, positions, width]
        shape = (len(spec.layers), 2, 0, first.key_heads, 0, first.head_width)
        self._store = torch.zeros(shape, dtype=dtype, device=model.device)
        self._replays: dict[int, Step] = {}  # by the number of texts

    @classmethod
    def suits(cls, device: torch.device, dtype: torch.dtype) -> bool:
        return kind_of(device).graphs

    @classmethod
    def covers(cls, source: Source) -> bool:
        if not (source.spec and super().covers(source)):
            return False
        caches = {(mixer.key_heads, mixer.head_width, mixer.keys_from) for mixer in source.spec.attentions}
        return len(caches) == 1

    @classmethod
    def load(cls, source: Source, device: torch.device, dtype: torch.dtype, format: str | None = None) -> Backend:
        assert source.spec
        model = load_with_blocks(source, device, dtype, format)
        # longrope reads the positions back to choose its angles, which a recording cannot do.
        if source.spec.longrope_threshold or model.config._attn_implementation != attention.NAME:
            notice_once("This model's step cannot be recorded as a CUDA graph, so transformers runs it, more slowly.")
            return TransformersBackend(model)
        return cls(model, source.whole, dtype)

    def _replace_weights(self, read: WeightReader) -> None:
        replace_weights(self._model, self._layout, read)  # in place, so the recording still holds

    def _free_slot(self, length: int) -> int:
        taken = {sequence.state for sequence in self._sequences}
        slot = next(slot for slot in itertools.count() if slot not in taken)
        self._make_room(slot + 1, length)
        return slot

    def _copy(self, sequence: Sequence, length: int) -> int | None:
        if not length:
            return None
        slot = self._free_slot(length)
        self._store[:, :, slot, :, :length] = self._store[:, :, sequence.state, :, :length]
        return slot

    def _make_room(self, slots: int, length: int) -> None:
        old, (layers, _, had, heads, capacity, width) = self._store, self._store.shape
        if slots > had or length > capacity:
            wanted = capacity if length <= capacity else grown_capacity(self.context or length, length)
            self._store, self._replays = old.new_zeros(layers, 2, max(slots, had), heads, wanted, width), {}
            self._store[:, :, :had, :, :capacity] = old

    def _run(self, inputs: Tensor, store: Tensor, last: int = 1) -> Tensor:
        """From ids and positions [2, slots, tokens] to each slot's last logits, reading nothing back to the host."""
        ids, positions = inputs
        age = positions[:, None, :, None] - torch.arange(store.shape[4], device=store.device)
        masks = {window: (age >= 0) & (age < window) if window else age >= 0 for window in set(self._windows)}
        for window, mask in masks.items():
            mask.visibility = None  # working out its intervals would read it back
            mask.newest = positions, window  # all that the kernel for a single token needs of it
        given: Any = masks[self._windows[0]]
        if len(masks) > 1:
            kinds = self._model.config.layer_types
            given = {kind: masks[window] for kind, window in zip(kinds, self._windows, strict=True)}
        cache = _StaticCache(store, positions)
        output = self._model(
            ids, attention_mask=given, position_ids=positions, cache=cache, use_cache=False, logits_to_keep=last
        )
        return output.logits.flatten(0, 1).float()

    def _gather(self, running: list[Sequence]) -> None:
        """Move them into the first slots, so that no idle one is stepped. It costs a copy as one joins or leaves."""
        holders = {sequence.state: sequence for sequence in self._sequences}
        targets = sorted(set(range(len(running))) - {sequence.state for sequence in running})
        outside = [sequence for sequence in running if sequence.state >= len(running)]
        for sequence, target in zip(outside, targets, strict=True):
            here, there = self._store[:, :, sequence.state], self._store[:, :, target]
            displaced = there.clone()
            there.copy_(here)
            here.copy_(displaced)
            if target in holders:
                holders[target].state = sequence.state
            sequence.state = target

    def _step(self, work: list[Work]) -> Tensor:
        """The last token of each text, all at once."""
        self._gather([each.sequence for each in work])
        count, store = len(work), self._store[:, :, : len(work)]
        ids, positions = [0] * count, [0] * count
        for sequence, text, start in work:
            ids[sequence.state], positions[sequence.state] = text[start], start
        inputs = torch.tensor([ids, positions], device=store.device)[..., None]
        if count not in self._replays:
            self._replays[count] = capture(lambda inputs: self._run(inputs, store), inputs)
        logits = self._replays[count](inputs)
        return torch.stack([logits[each.sequence.state] for each in work])  # a list as the index would wait for the GPU

    def _prompt(self, work: Work, last: int) -> Tensor:
        slot, length, logits = work.sequence.state, len(work.ids), []
        for first in range(work.start, length, _CHUNK):
            end = min(first + _CHUNK, length)
            inputs = torch.tensor([[work.ids[first:end]], [list(range(first, end))]], device=self._store.device)
            wanted = max(1, end - (length - last))
            logits.append(self._run(inputs, self._store[:, :, slot : slot + 1, :, :end], wanted))
        return torch.cat(logits)[-last:]

    def _compute(self, work: list[Work], last: int) -> Tensor:
        for sequence, ids, _ in work:
            if sequence.state is None:
                sequence.state = self._free_slot(len(ids))
            self._make_room(0, len(ids))
        if all(start == len(ids) - 1 for _, ids, start in work):
            return self._step(work)
        return torch.cat([self._prompt(each, last) for each in work])
