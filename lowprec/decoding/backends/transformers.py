"""Decode with any transformers model, on any device, in the model's own cache."""

import copy
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.utils import ALL_CACHE_NAMES

from lowprec.architectures.rotary import longrope_threshold
from lowprec.decoding.backends.base import Backend, Sequence, WeightReader, Work
from lowprec.kernels import gpu
from lowprec.models.load import load_model, replace_weights
from lowprec.models.skeleton import Layout
from lowprec.models.source import Source, context_length
from lowprec.notices import notice_once
from lowprec.patching.accelerate import accelerate
from lowprec.patching.trial import keep_what_works, way_to_continue
from lowprec.trainable.blueprint import Blueprint

_JOINED = object()  # the state of a sequence whose cache is a row of the joined one


def reads_blocks(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device multiplies straight from blocks. The reference would decode every matrix for every token."""
    return dtype.itemsize == 2 and gpu.runs_on(device)


def load_with_blocks(source: Source, device: torch.device, dtype: torch.dtype, format: str | None = None) -> Any:
    """The accelerated model. If the device `reads_blocks`, a GGUF's stay, and `format` rounds the other matrices."""
    blueprint = Blueprint(source.whole)
    if reads_blocks(device, dtype):
        blueprint.keep_blocks(format)
    return blueprint.fill(accelerate(blueprint.empty(dtype)), device).requires_grad_(False)


class TransformersBackend(Backend):
    """A sequence's state is a cache for a batch of one.

    Where the caches hold only keys and values, those of the sequences that each take one more token are joined, and
    stay so for as long as the same ones go on.
    """

    def __init__(self, model: Any, way: str | None = "plain") -> None:
        """`way` is how the model continues from its cache, as `way_to_continue` finds it."""
        context = context_length(model.config)
        threshold = longrope_threshold(getattr(model.config, "rope_parameters", None) or {}, context or 0)
        super().__init__(context, model.dtype, getattr(model, "generation_config", None), threshold)
        self._model, self.device = model, model.device
        self._arguments = inspect.signature(type(model).forward).parameters
        self._cache_argument = next((name for name in ALL_CACHE_NAMES if name in self._arguments), None)
        self._cache_argument, self._needs_positions = way and self._cache_argument, way == "positions"
        # Until the model has shown what kind of cache it makes.
        self.can_rewind = self.continues_with_several = self._only_attention = False
        self._joined: Any = None
        self._members: list[tuple[Sequence, int]] = []  # of the joined cache, each with its length

    @classmethod
    def suits(cls, device: torch.device, dtype: torch.dtype) -> bool:
        return True

    @classmethod
    def covers(cls, source: Source) -> bool:
        return True

    @classmethod
    def load(cls, source: Source, device: torch.device, dtype: torch.dtype, format: str | None) -> Backend:
        if source.whole.stored_formats and reads_blocks(device, dtype):
            model = keep_what_works(load_with_blocks(source, device, dtype))
        else:
            model = keep_what_works(accelerate(load_model(source.whole, device, dtype)))
        argument = cls(model)._cache_argument
        way = way_to_continue(model, argument) if argument else None
        if argument and way is None:
            notice_once(f"{type(model).__name__}'s cache gives other results, so it decodes slowly, without one.")
        return cls(model, way)

    def _replace_weights(self, read: WeightReader) -> None:
        replace_weights(self._model, Layout(self._model), read)

    def _copy(self, sequence: Sequence, length: int) -> Any:
        self._separate()
        return copy.deepcopy(sequence.state)  # `_alone` cuts it back

    def reusable(self, sequence: Sequence, ids: list[int], last: int = 1) -> int:
        shared = super().reusable(sequence, ids, last)
        continues = self.continues_with_several or len(ids) == shared + 1
        return shared if continues and sequence.state is not None else 0

    def _compute(self, work: list[Work], last: int) -> Tensor:
        steps = all(0 < start == len(ids) - 1 for _, ids, start in work)
        takes_padding = self._only_attention and "position_ids" in self._arguments and self.longrope_threshold is None
        if len(work) > 1 and steps and takes_padding:
            return self._together(work)
        self._separate()
        return torch.cat([self._alone(each, last) for each in work])

    def _run(self, ids: list[list[int]], cache: Any, last: int, **inputs: Any) -> tuple[Tensor, Any]:
        if self._cache_argument:
            inputs |= {self._cache_argument: cache, "use_cache": True}
        elif "use_cache" in self._arguments:
            inputs["use_cache"] = False
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = last
        output = self._model(input_ids=torch.tensor(ids, device=self._model.device), **inputs, return_dict=True)
        return output.logits[:, -last:].flatten(0, 1).float(), output.get(self._cache_argument)

    def _cut_back(self, work: Work) -> Any:
        """The sequence's cache with just the tokens before `start`, or None to start afresh."""
        cache = work.sequence.state if work.start else None
        if cache is not None and self.can_rewind:
            cache.crop(work.start - cache.get_seq_length())
        return cache

    def _alone(self, work: Work, last: int) -> Tensor:
        inputs = {}
        if self._needs_positions:
            inputs["position_ids"] = torch.arange(work.start, len(work.ids), device=self._model.device)[None]
        logits, cache = self._run([work.ids[work.start :]], self._cut_back(work), last, **inputs)
        work.sequence.state = cache
        kinds = {type(layer) for layer in cache.layers} if type(cache) is DynamicCache else {None}
        self._only_attention = kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        self.continues_with_several = self._only_attention  # some recurrent layers start afresh if given more than one
        self.can_rewind = kinds == {DynamicLayer}  # a sliding layer has forgotten what came earlier
        return logits

    def _together(self, work: list[Work]) -> Tensor:
        if self._members != [(sequence, start) for sequence, _, start in work]:
            self._separate()
            self._joined = _join([self._cut_back(each) for each in work])
        cache, self._joined, self._members = self._joined, None, []  # an interrupted call leaves it half written
        positions = torch.tensor([[start] for _, _, start in work], device=self._model.device)
        longest = max(start for _, _, start in work)
        is_token = torch.arange(longest + 1, device=positions.device) >= longest - positions  # padding comes first
        newest = [ids[-1:] for _, ids, _ in work]
        logits, self._joined = self._run(newest, cache, 1, attention_mask=is_token.long(), position_ids=positions)
        for sequence, ids, _ in work:
            self._members.append((sequence, len(ids)))
            sequence.state = _JOINED
        return logits

    def _separate(self) -> None:
        for row, (sequence, length) in enumerate(self._members):
            if sequence.state is _JOINED:  # otherwise it has been freed
                sequence.state = _row_of(self._joined, row, length)
        self._joined, self._members = None, []


def _remade(cache: Any, tensors: list[tuple[Tensor, Tensor]], length: int) -> Any:
    """A cache like `cache` that has seen `length` positions, with these keys and values for each layer."""
    made = copy.copy(cache)
    made.layers = [copy.copy(layer) for layer in cache.layers]
    for layer, (keys, values) in zip(made.layers, tensors, strict=True):
        layer.keys, layer.values = keys, values
        if layer.is_sliding:
            layer.cumulative_length = length
    return made


def _join(caches: list[Any]) -> Any:
    """One batch, in which the shorter rows are padded at their start."""

    def stack(rows: list[Tensor]) -> Tensor:
        longest = max(row.shape[-2] for row in rows)
        return torch.cat([F.pad(row, (0, 0, longest - row.shape[-2], 0)) for row in rows])

    by_layer = zip(*(cache.layers for cache in caches), strict=True)
    tensors = [(stack([one.keys for one in layers]), stack([one.values for one in layers])) for layers in by_layer]
    return _remade(caches[0], tensors, max(cache.get_seq_length() for cache in caches))


def _row_of(joined: Any, row: int, length: int) -> Any:
    own = (slice(row, row + 1), ..., slice(-length, None), slice(None))
    return _remade(joined, [(layer.keys[own], layer.values[own]) for layer in joined.layers], length)
