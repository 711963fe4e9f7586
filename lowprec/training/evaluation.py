"""Loss on held-out examples, and the distance from a second model."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from tqdm import tqdm

from lowprec.data import Examples
from lowprec.distributed.world import World
from lowprec.errors import RunError
from lowprec.models.causal_lm import Batch, CausalLM
from lowprec.notices import is_main_process
from lowprec.patching.accelerate import accelerate
from lowprec.training.plan import in_lockstep, in_order, pack, token_budget


def _batches(models: list[CausalLM], examples: Examples, budget: int, world: World) -> Iterator[tuple[Batch, bool]]:
    """This rank's passes, each with whether it counts."""
    passes = list(in_order(examples, budget if all(model.packs for model in models) else 1))
    shares = [passes[rank :: world.size] for rank in range(world.size)]
    hidden = None if is_main_process() else True  # None: shown on a terminal only
    total = sum(map(len, shares[0]))
    with tqdm(total=total, desc="Evaluating", unit="example", leave=False, delay=1, disable=hidden) as bar:
        for indices, counts in in_lockstep(shares, world.rank, int(examples.lengths.argmin())):
            yield pack(models[0], examples, indices), counts
            bar.update(len(indices))


@torch.no_grad()
def mean_loss(model: CausalLM, examples: Examples, budget: int, world: World) -> float:
    """The mean over all trained tokens, which the ranks divide among them."""
    model.eval()
    own = sum(float(model(batch)) * counts for batch, counts in _batches([model], examples, budget, world))
    return world.sum(own)[0] / int(examples.trained.sum())


def _wrapped(model: Any) -> CausalLM:
    wrapped = CausalLM(accelerate(model), model.device)
    wrapped.calibrate()
    return wrapped


@torch.no_grad()
def evaluate(model: Any, examples: Examples, reference: Any = None) -> dict[str, Any]:
    """`loss`, `perplexity` and `tokens` of a transformers model, over the trained tokens of `examples`.

    With a `reference` model, also `kl_divergence` from it and `top1_agreement` with it.
    """
    ours, tokens = _wrapped(model), int(examples.trained.sum())
    budget, report = token_budget(ours.device), {}
    if reference is None:
        loss = mean_loss(ours, examples, budget, World())
    else:
        theirs, loss, divergence, agreed = _wrapped(reference), 0.0, 0.0, 0
        for batch, _ in _batches([ours, theirs], examples, budget, World()):
            chunks = zip(ours.logits(batch, 128), theirs.logits(batch, 128), batch.targets.split(128), strict=True)
            for logits, expected, targets in chunks:
                logits, expected = logits.log_softmax(-1), expected.log_softmax(-1)
                loss += float(F.nll_loss(logits, targets, reduction="sum")) / tokens
                divergence += float(F.kl_div(logits, expected, reduction="sum", log_target=True))
                agreed += int((logits.argmax(-1) == expected.argmax(-1)).sum())
        report = {"kl_divergence": max(0.0, divergence / tokens), "top1_agreement": agreed / tokens}
    if not math.isfinite(loss):
        raise RunError(f"The loss is {loss}: the model's weights are damaged, or overflow this dtype. Try dtype=fp32.")
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": tokens, **report}
