"""Divide examples among ranks and passes, and run one pass through an objective."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowprec.data import Examples
from lowprec.distributed.world import World
from lowprec.errors import ConfigError
from lowprec.models.predictions import Batch, Predictions
from lowprec.training.objectives.base import Objective, Selection

_CPU_PASS_TOKENS = 576  # more costs memory, and buys a CPU almost no speed
_GPU_PASS_TOKENS = 4096
LOGGED_BY_THE_LOOP = ("step", "lr", "grad_norm", "tokens", "seconds")

Sums = dict[str, Tensor]


class Pass(NamedTuple):
    """Examples that go through the model together."""

    indices: list[int]
    counts: bool  # false for a pass that a rank runs only to keep in step with the others


def token_budget(device: torch.device, asked: int | None = None) -> int:
    """The most tokens in one pass."""
    return asked or (_CPU_PASS_TOKENS if device.type == "cpu" else _GPU_PASS_TOKENS)


def split_passes(indices: Sequence[int], lengths: np.ndarray, budget: int) -> list[list[int]]:
    """Few, even passes within `budget` tokens. Nothing is ever cut, so what is longer has a pass to itself."""
    longest_first = sorted(indices, key=lambda index: -lengths[index])
    alone = [[index] for index in longest_first if lengths[index] >= budget]
    rest = longest_first[len(alone) :]
    fewest_passes = math.ceil(int(lengths[rest].sum()) / budget)
    passes: list[list[int]] = [[] for _ in range(fewest_passes)]
    sizes = [0] * len(passes)
    for index in rest:
        lightest = sizes.index(min(sizes))
        if sizes[lightest] + lengths[index] > budget:
            lightest = len(passes)
            passes.append([])
            sizes.append(0)
        passes[lightest].append(index)
        sizes[lightest] += int(lengths[index])
    return [*alone, *passes]


def _deal(lengths: np.ndarray, ranks: int) -> list[list[int]]:
    """A share of the indices for each rank, with about as many tokens in each."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    sizes = [0] * ranks
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        lightest = sizes.index(min(sizes))
        shares[lightest].append(index)
        sizes[lightest] += int(lengths[index])
    return shares


def _in_order(lengths: np.ndarray, budget: int) -> Iterator[list[int]]:
    indices: list[int] = []
    size = 0
    for index, length in enumerate(lengths.tolist()):
        if indices and size + length > budget:
            yield indices
            indices, size = [], 0
        indices.append(index)
        size += length
    yield indices


class Groups:
    """A selection's examples in the groups that stay together, which are what ranks and passes divide."""

    def __init__(self, selection: Selection, group_size: int) -> None:
        self._members = np.reshape(selection.indices, (-1, group_size))
        self._lengths = selection.examples.lengths[self._members].sum(1)
        self.tokens = int(self._lengths.sum())

    def training_passes(self, budget: int, world: World) -> list[Pass]:
        """This rank's passes, evened out, since every rank waits for the slowest at each step."""
        shares = _deal(self._lengths, world.size)
        return self._in_lockstep([split_passes(share, self._lengths, budget) for share in shares], world.rank)

    def evaluation_passes(self, budget: int, world: World) -> list[Pass]:
        """This rank's passes, filled in the examples' order."""
        passes = list(_in_order(self._lengths, budget))
        return self._in_lockstep([passes[rank :: world.size] for rank in range(world.size)], world.rank)

    def _in_lockstep(self, passes_by_rank: list[list[list[int]]], rank: int) -> list[Pass]:
        """All ranks must run as many passes, so one with too few first runs the shortest group for nothing."""
        own = [Pass(self._members[groups].flatten().tolist(), counts=True) for groups in passes_by_rank[rank]]
        spare = Pass(self._members[self._lengths.argmin()].tolist(), counts=False)
        missing = max(map(len, passes_by_rank)) - len(own)
        return [spare] * missing + own


def pack(examples: Examples, indices: Sequence[int], device: torch.device) -> Batch:
    """Those of `examples`, as one row."""
    chosen = (examples[index] for index in indices)
    return Batch.pack([(example.input_ids, example.labels) for example in chosen], device, indices)


def pass_sums(
    forward: Callable[..., Sums], objective: Objective, examples: Examples, indices: list[int], device: torch.device
) -> Sums:
    """The objective's "loss" and other sums over one pass. `forward` is the model, or what synchronises it."""

    def read(predictions: Predictions) -> Sums:
        sums = _checked(objective, objective.loss(predictions))
        if predictions.balancing_loss is not None:  # a mean, which counts for as much as the pass does
            sums["loss"] = sums["loss"] + predictions.balancing_loss * objective.weight(examples, np.array(indices))
        return sums

    return forward(pack(examples, indices, device), read)


def _checked(objective: Objective, result: Tensor | Sums) -> Sums:
    sums = dict(result) if isinstance(result, dict) else {"loss": result}
    method = f"{type(objective).__name__}.loss"
    if "loss" not in sums or not all(isinstance(value, Tensor) and value.ndim == 0 for value in sums.values()):
        raise ConfigError(f'{method} must return a sum, as a tensor of one number, or a dict of such with a "loss".')
    if taken := [name for name in sums if name in LOGGED_BY_THE_LOOP or name.startswith("val_")]:
        raise ConfigError(f"{method} gives {taken[0]!r}, a name that the loop logs itself. Choose another.")
    return sums


def over_ranks(values: dict[str, float], world: World) -> dict[str, float]:
    """Each value's sum over the ranks."""
    names = sorted(values)
    totals = dict(zip(names, world.sum(*(values[name] for name in names)), strict=True))
    return {name: totals[name] for name in values}
