"""Run any causal language model a few tokens at a time, keeping what it has computed."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.utils import ALL_CACHE_NAMES


def longrope_switch(config: Any) -> int | None:
    """The length past which longrope turns every position differently, so that the keys cached before are stale."""
    rope = getattr(config, "rope_parameters", None) or {}
    switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
    return switch if switch is not None and switch < config.max_position_embeddings else None


def grown_capacity(config: Any, length: int) -> int:
    """The positions to give a static cache that `length` has outgrown."""
    return min(max(256, 2 * length), max(length, config.max_position_embeddings))


def first_unseen(seen: list[int], ids: Sequence[int], kept: int) -> int:
    """Where to start computing `ids` with `seen` in the cache, so that at least the last `kept` are computed."""
    seen = seen[: len(ids) - kept]
    if seen == ids[: len(seen)]:
        return len(seen)
    return next(place for place, token in enumerate(seen) if token != ids[place])


class CachedModel:
    """Gives the logits that follow rows of tokens, computing only the tokens that it has not seen."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._arguments = inspect.signature(type(model).forward).parameters
        self._key = next((key for key in ALL_CACHE_NAMES if key in self._arguments), None)
        self._switch = longrope_switch(model.config)
        self.computed = 0  # token positions, in all
        self.reset()

    @property
    def can_batch(self) -> bool:
        """Whether padding leaves each row's result unchanged."""
        kinds = set(getattr(self._model.config.get_text_config(), "layer_types", None) or ())
        plain = kinds <= {"full_attention", "sliding_attention"} and self._switch is None
        return plain and "position_ids" in self._arguments

    def reset(self) -> None:
        self._cache: Any = None
        self._seen = torch.empty(0, 0, dtype=torch.long)

    def _reuse(self, ids: Tensor) -> int:
        """Cut the cache back to the start that it shares with `ids`, and return that length."""
        seen, length = self._seen.shape[1], ids.shape[1]
        if self._cache is None or len(ids) != len(self._seen):
            return 0
        if self._switch is not None and (seen > self._switch) != (length > self._switch):
            return 0
        most = min(seen, length - 1)
        shared = int((ids[:, :most] == self._seen[:, :most]).all(0).cumprod(0).sum())
        kinds = {type(layer) for layer in getattr(self._cache, "layers", [None])}
        if shared == seen:  # recurrent layers continue by one token only
            return shared if length == seen + 1 or kinds <= {DynamicLayer, DynamicSlidingWindowLayer} else 0
        if shared and kinds == {DynamicLayer}:  # the others have forgotten what came earlier
            self._cache.crop(shared - seen)
            return shared
        return 0

    @torch.no_grad()
    def __call__(self, rows: Sequence[list[int]], live: Sequence[int]) -> Tensor:
        """The fp32 logits that follow each of the `live` ones among `rows`."""
        width = max(len(rows[row]) for row in live)
        if len(rows) > 1 and len(self._seen) == len(rows):
            width = max(width, self._seen.shape[1] + 1)  # the longest row may have finished
        ids = torch.tensor([[0] * (width - len(row)) + row[-width:] for row in rows])
        padding = torch.tensor([width - len(row) for row in rows])
        if done := [row for row in range(len(rows)) if row not in live]:
            # A finished row idles along, as padding but for its last place, which keeps it within the context.
            ids[done, :-1], padding[done] = self._seen[done], width - 1
        start = self._reuse(ids)
        cache, device = self._cache if start else None, self._model.device
        self.reset()  # an interrupted call leaves some layers ahead of the others
        inputs: dict[str, Any] = {"input_ids": ids[:, start:].to(device)}
        if self._key:
            inputs |= {self._key: cache, "use_cache": True}
        if padding.any():
            positions = (torch.arange(ids.shape[1]) - padding[:, None]).to(device)
            inputs |= {"attention_mask": (positions >= 0).long(), "position_ids": positions[:, start:].clamp(min=0)}
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = 1
        output = self._model(**inputs, return_dict=True)
        self._cache, self._seen = output.get(self._key), ids
        self.computed += int((width - padding[live].clamp(min=start)).sum())
        return output.logits[live, -1].float()
