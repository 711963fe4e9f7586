"""Try a patched model as a whole, and take off any kind of patch with which it fails or computes something else.

The probes judge one module at a time, and cannot see how the code around it calls it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.errors import ConfigError, is_out_of_memory
from lowprec.notices import notice_once
from lowprec.patching import attention, kinds
from lowprec.patching.patch import Patch, patch_of

_TOKENS, _VOCABULARY = 8, 1000  # of a made-up example, which is drawn from the first entries of the vocabulary
_TOLERANCE = 0.1  # rounding moves a 16-bit model's states by far less than this share, and another formula by more
_ONE_TOKEN_TOLERANCE = 0.5  # rounding may route it to another expert
_ATTENTION = "attention"  # which transformers switches for the whole model, and is no `Patch`


def made_up_example(model: Any, seed: int) -> Tensor:
    size = min(model.config.get_text_config().vocab_size, _VOCABULARY)
    return torch.randint(size, (_TOKENS,), generator=torch.Generator().manual_seed(seed))


def differ(states: Tensor, expected: Tensor) -> bool:
    """Goes by the median row's relative difference, which one token routed to another expert does not move."""
    differences = (states - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(differences.median()) > _TOLERANCE


@torch.no_grad()
def way_to_continue(model: Any, cache_argument: str) -> str | None:
    """How a model must be called to go on from its cache: "plain", with "positions", or None if neither is right."""
    ids = made_up_example(model, 1)[None].to(model.device)
    expected, distances = model(input_ids=ids, use_cache=False).logits[0, -1:].float(), {}
    positions = {"position_ids": torch.tensor([[_TOKENS - 1]], device=model.device)}
    for way, inputs in {"plain": {}, "positions": positions}.items():
        try:
            cache = model(input_ids=ids[:, :-1], use_cache=True, return_dict=True).get(cache_argument)
            logits = model(input_ids=ids[:, -1:], use_cache=True, **{cache_argument: cache}, **inputs).logits[0].float()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            continue
        distances[way] = float((logits - expected).norm() / expected.norm())
    best = min(distances, key=distances.__getitem__, default=None)
    return best if best and distances[best] <= _ONE_TOKEN_TOLERANCE else None


class _Parts:
    """A model's patches, by their kind."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._patched: dict[Any, list[tuple[nn.Module, Patch]]] = {}
        for module in model.modules():
            # Plain linear layers always stay: their probe is exact, and torch's 16-bit ones are very slow on a CPU.
            if (patch := patch_of(module)) and not kinds.is_linear(module):
                self._patched.setdefault(patch.function, []).append((module, patch))
        self.kinds = [*self._patched, *([_ATTENTION] if model.config._attn_implementation == attention.NAME else [])]

    def switch(self, kind: Any, on: bool) -> None:
        if kind == _ATTENTION:
            self._model.set_attn_implementation(attention.NAME if on else "eager")
        for module, patch in self._patched.get(kind, ()):
            if on:
                module.forward = patch
            else:
                del module.forward

    def name(self, kind: Any) -> str:
        return ", ".join(dict.fromkeys(type(module).__name__ for module, _ in self._patched.get(kind, ()))) or kind

    @contextlib.contextmanager
    def all_off(self) -> Iterator[None]:
        for kind in self.kinds:
            self.switch(kind, on=False)
        yield
        for kind in self.kinds:
            self.switch(kind, on=True)


@torch.no_grad()
def keep_what_works(model: Any, run: Callable[[], Tensor] | None = None) -> Any:
    """`model` is a transformers model in eval mode, with its weights. `run` gives its logits for a short example."""
    if run is None:
        ids = made_up_example(model, 1)[None].to(model.device)
        run = lambda: model(input_ids=ids, use_cache=False).logits[0].float()  # noqa: E731
    parts, owner = _Parts(model), type(model).__name__
    with parts.all_off():
        try:
            expected = run()
        except Exception as error:  # any model's code may be here
            if is_out_of_memory(error):
                raise
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            raise ConfigError(f"{owner} does not run on text alone as it is set up here ({cause}).") from error

    def works() -> bool:
        try:
            return not differ(run(), expected)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False

    if works():
        return model
    for kind in parts.kinds:
        parts.switch(kind, on=False)
    for kind in parts.kinds:
        parts.switch(kind, on=True)
        if not works():
            parts.switch(kind, on=False)
            notice_once(f"{owner}'s {parts.name(kind)} differs from lowprec's kernel, so it stays stock.")
    return model
