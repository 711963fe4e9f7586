"""How far a quantized model's predictions are from the original's."""

import math
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from lowprec.models.layerwise import Layerwise
from lowprec.models.source import ModelSource

_SLICE = 1024  # entries of the vocabulary whose logits exist at once


@torch.no_grad()
def compare(original: ModelSource, quantized: ModelSource, windows: Tensor, device: torch.device) -> dict[str, Any]:
    """Mean KL(original ‖ quantized) in nats and top-1 agreement over every position of `windows`, computed in fp32."""
    logits = []
    for source in (original, quantized):
        model = Layerwise(source, windows, device)
        for index in tqdm(range(len(model)), "Measuring", unit="layer", leave=False, disable=None):
            with model.layer(index):
                model.advance(index)
        logits.append(model.logits(model.finish(), _SLICE))

    # Each slice of the vocabulary is summarized alone, and the summaries are then weighted by the slices' mass.
    # They go into one buffer: small tensors kept between large freed ones would stop that memory from being reused.
    summaries = torch.empty(6, math.ceil(original.config.vocab_size / _SLICE), windows.numel(), dtype=torch.float64)
    for index, (ours, theirs) in enumerate(zip(*logits, strict=True)):
        summaries[:, index] = _summarize(ours, theirs)
    our_mass, their_mass, gap, our_best, their_best, same = summaries
    divergence = (our_mass.softmax(0) * gap).sum(0) - our_mass.logsumexp(0) + their_mass.logsumexp(0)
    winner = our_best.argmax(0, keepdim=True)
    agree = (winner == their_best.argmax(0)) & same.gather(0, winner).bool()
    return {
        "kl_divergence": divergence.mean().clamp(min=0).item(),
        "top1_agreement": agree.double().mean().item(),
        "measured_tokens": windows.numel(),
    }


def _summarize(ours: Tensor, theirs: Tensor) -> Tensor:
    (our_best, our_choice), (their_best, their_choice) = ours.max(1), theirs.max(1)
    gap = (ours.softmax(1) * (ours - theirs)).sum(1)
    return torch.stack([ours.logsumexp(1), theirs.logsumexp(1), gap, our_best, their_best, our_choice == their_choice])
