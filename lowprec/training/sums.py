"""Run one pass through an objective, and add up its results over the ranks."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lowprec.data import Examples
from lowprec.distributed.world import World
from lowprec.errors import ConfigError
from lowprec.scoring.report import LOGGED_BY_THE_LOOP
from lowprec.trainable.predictions import Batch, Predictions
from lowprec.training.objectives.base import Objective

Sums = dict[str, Tensor]


def pass_sums(forward: Callable[..., Sums], objective: Objective, examples: Examples, batch: Batch) -> Sums:
    """The objective's "loss" and other sums over one pass. `forward` is the model, or what synchronises it."""

    def read(predictions: Predictions) -> Sums:
        sums = _checked(objective, objective.loss(predictions))
        if predictions.balancing_loss is not None:  # a mean, which counts for as much as the pass does
            weight = objective.weight(examples, np.array(batch.indices))
            sums["loss"] = sums["loss"] + predictions.balancing_loss * weight
        return sums

    return forward(batch, read)


def _checked(objective: Objective, result: Tensor | Sums) -> Sums:
    sums = dict(result) if isinstance(result, dict) else {"loss": result}
    method = f"{type(objective).__name__}.loss"
    if "loss" not in sums or not all(isinstance(value, Tensor) and value.ndim == 0 for value in sums.values()):
        raise ConfigError(f'{method} must return a sum, as a tensor of one number, or a dict of such with a "loss".')
    if taken := [name for name in sums if name in LOGGED_BY_THE_LOOP or name.startswith("val_")]:
        raise ConfigError(f"{method} gives {taken[0]!r}, a name that the loop logs itself. Choose another.")
    return sums


def as_floats(sums: Sums) -> dict[str, float]:
    """All in one read, since each read waits for a GPU."""
    device = sums["loss"].device
    return dict(zip(sums, torch.stack([value.detach().to(device) for value in sums.values()]).tolist(), strict=True))


def over_ranks(values: dict[str, float], world: World) -> dict[str, float]:
    """Each value's sum over the ranks."""
    names = sorted(values)
    totals = dict(zip(names, world.sum(*(values[name] for name in names)), strict=True))
    return {name: totals[name] for name in values}
