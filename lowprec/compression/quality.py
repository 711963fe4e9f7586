"""How far a quantized model's predictions are from the original's."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from lowprec.compression.gptq.layerwise import Layerwise
from lowprec.models.source import ModelSource
from lowprec.nn.divergence import kl_divergence
from lowprec.notices import shows_bars

_SLICE = 1024  # entries of the vocabulary whose logits exist at once


def compare(original: ModelSource, quantized: ModelSource, windows: Tensor, device: torch.device) -> dict[str, Any]:
    """Mean KL(original ‖ quantized) in nats and top-1 agreement over every position of `windows`, computed in fp32."""
    return compare_logits(Logits(original, windows, device), Logits(quantized, windows, device))


class Logits:
    """A model's logits for `windows`, which can be gone through any number of times, in slices of the vocabulary."""

    def __init__(self, source: ModelSource, windows: Tensor, device: torch.device) -> None:
        self.tokens, self.slices = windows.numel(), math.ceil(source.config.vocab_size / _SLICE)
        self.device = device
        self._model = model = Layerwise(source, windows, device)
        for index in tqdm(range(len(model)), "Measuring", unit="layer", leave=False, disable=not shows_bars()):
            with model.layer(index):
                model.advance(index)
        self._states = model.finish()

    def __iter__(self) -> Iterator[Tensor]:
        return self._model.logits(self._states, _SLICE)


@torch.no_grad()
def compare_logits(original: Logits, quantized: Logits) -> dict[str, Any]:
    # Each slice of the vocabulary is summarized alone. The summaries go into one buffer, since small tensors kept
    # between large freed ones would stop that memory from being reused.
    buffer = torch.empty(
        len(_Summary._fields), original.tokens, original.slices, dtype=torch.float32, device=original.device
    )
    for index, (expected, logits) in enumerate(zip(original, quantized, strict=True)):
        buffer[..., index] = torch.stack(_summarize(expected, logits))
    by_slice = _Summary(*buffer.cpu().double())  # in two steps, since a Mac's GPU has no float64

    # The chain rule: the divergence in the choice of a slice, and then that within the slice, as likely as it is.
    between = kl_divergence(by_slice.expected_log_mass, by_slice.log_mass)
    within = (by_slice.expected_log_mass.softmax(1) * by_slice.divergence).sum(1)
    best_slice = by_slice.expected_best.argmax(1, keepdim=True)
    same_slice = best_slice == by_slice.best.argmax(1, keepdim=True)
    same_token = same_slice & by_slice.same_choice.gather(1, best_slice).bool()
    return {
        "kl_divergence": (between + within).mean().clamp(min=0).item(),
        "top1_agreement": same_token.double().mean().item(),
        "measured_tokens": original.tokens,
    }


class _Summary(NamedTuple):
    """For each position, what is kept of a slice of the original's logits (expected) and of the quantized model's."""

    expected_log_mass: Tensor
    log_mass: Tensor
    divergence: Tensor
    expected_best: Tensor
    best: Tensor
    same_choice: Tensor


def _summarize(expected: Tensor, logits: Tensor) -> _Summary:
    expected_best, best = expected.max(1), logits.max(1)
    return _Summary(
        expected_log_mass=expected.logsumexp(1),
        log_mass=logits.logsumexp(1),
        divergence=kl_divergence(expected, logits),
        expected_best=expected_best.values,
        best=best.values,
        same_choice=expected_best.indices == best.indices,
    )
