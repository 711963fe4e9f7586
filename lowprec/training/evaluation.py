"""Loss on held-out examples, and the distance from a second model."""

import collections
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from lowprec.data import Examples
from lowprec.distributed.world import World
from lowprec.errors import RunError
from lowprec.nn.divergence import kl_divergence
from lowprec.patching.accelerate import accelerate
from lowprec.trainable.base import Trainable
from lowprec.trainable.causal_lm import CausalLM
from lowprec.training.objectives.base import Objective, Selection
from lowprec.training.objectives.sft import Sft
from lowprec.training.passes import Groups, token_budget, with_progress
from lowprec.training.sums import as_floats, over_ranks, pass_sums

_COMPARED_ROWS = 128  # targets whose logits exist at once, for each of two models
_LARGEST_EXPONENT = 700  # exp overflows a float a little above it


@torch.no_grad()
def means(model: Trainable, objective: Objective, examples: Examples, budget: int, world: World) -> dict[str, float]:
    """The objective's "loss" and other metrics over all of `examples`, which the ranks divide among them."""
    model.eval()
    selection = objective.select(model, examples, np.arange(len(examples)))
    if not len(selection.indices):  # the objective has measured all by itself
        return selection.metrics
    groups = Groups(selection, objective.kept_together, model.shares_prefixes)
    passes = groups.evaluation_passes(budget if model.packs else 1, world)
    own: dict[str, float] = collections.defaultdict(float)
    for indices, share in with_progress(passes):
        batch = groups.batch(indices, model)
        for name, value in as_floats(pass_sums(model, objective, selection.examples, batch)).items():
            own[name] += value * share
    weight = objective.weight(selection.examples, selection.indices)
    return {name: total / weight for name, total in over_ranks(own, world).items()} | selection.metrics


def _wrapped(model: Any, share_prefixes: bool) -> CausalLM:
    wrapped = CausalLM(accelerate(model), model.device)
    wrapped.calibrate()
    wrapped.shares_prefixes &= share_prefixes
    return wrapped


def _compared(ours: CausalLM, theirs: CausalLM, examples: Examples) -> dict[str, float]:
    """Our loss, our divergence from `theirs` and our agreement with it, from one pass over both models' logits."""
    budget = token_budget(ours.device) if ours.packs and theirs.packs else 1
    groups = Groups(Selection(examples, np.arange(len(examples))), 1, ours.shares_prefixes and theirs.shares_prefixes)
    loss = divergence = agreed = 0.0
    for indices, _ in with_progress(groups.evaluation_passes(budget, World())):
        batch = groups.batch(indices, ours)
        our_logits, their_logits = (model.predict(batch).logits(_COMPARED_ROWS) for model in (ours, theirs))
        for logits, expected, targets in zip(
            our_logits, their_logits, batch.targets.split(_COMPARED_ROWS), strict=True
        ):
            loss += float(F.cross_entropy(logits, targets, reduction="sum"))
            divergence += float(kl_divergence(expected, logits).sum())
            agreed += int((logits.argmax(-1) == expected.argmax(-1)).sum())
    tokens = int(examples.trained.sum())
    return {"loss": loss / tokens, "kl_divergence": max(0.0, divergence / tokens), "top1_agreement": agreed / tokens}


@torch.no_grad()
def evaluate(model: Any, examples: Examples, reference: Any = None, share_prefixes: bool = True) -> dict[str, Any]:
    """`loss`, `perplexity` and `tokens` of a transformers model, over the trained tokens of `examples`.

    With a `reference` model, also `kl_divergence` from it and `top1_agreement` with it.
    """
    ours = _wrapped(model, share_prefixes)
    if reference is None:
        measured = means(ours, Sft(), examples, token_budget(ours.device, saves_memory=False), World())
    else:
        measured = _compared(ours, _wrapped(reference, share_prefixes), examples)
    loss = measured["loss"]
    if not math.isfinite(loss):
        raise RunError(f"The loss is {loss}: the model's weights are damaged, or overflow this dtype. Try dtype=fp32.")
    perplexity = math.exp(min(loss, _LARGEST_EXPONENT))
    return {"loss": loss, "perplexity": perplexity, "tokens": int(examples.trained.sum())} | measured
