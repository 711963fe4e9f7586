"""Which examples each step trains on, and how they are divided into passes. Both follow from the step's number."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from lowprec.data import Examples
from lowprec.models.causal_lm import Batch, CausalLM
from lowprec.training.settings import TrainingConfig


def token_budget(device: torch.device, asked: int | None = None) -> int:
    """The most tokens in one pass. On a CPU, more costs memory and buys almost no speed."""
    return asked or (576 if device.type == "cpu" else 4096)


class Plan:
    def __init__(self, cfg: TrainingConfig, examples: int, examples_per_step: int) -> None:
        self._cfg, self._examples, self.examples_per_step = cfg, examples, examples_per_step
        self.steps_per_epoch = min(-(-examples // examples_per_step), cfg.max_steps_per_epoch or examples)
        by_epochs = self.steps_per_epoch * (cfg.epochs or 1)
        self.steps = min(by_epochs, cfg.max_steps or by_epochs) if cfg.epochs else cfg.max_steps or by_epochs
        self._order: tuple[int, np.ndarray] | None = None

    def indices(self, step: int) -> np.ndarray:
        """The examples of `step`, counted from 1. An epoch's last step may be short."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        if self._order is None or self._order[0] != epoch:
            # NumPy promises a stable stream for its bit generators only, and a resumed run needs the same order.
            ranks = np.random.PCG64([self._cfg.seed, epoch, 1]).random_raw(self._examples)
            self._order = epoch, np.argsort(ranks, kind="stable") if self._cfg.shuffle else np.arange(self._examples)
        return self._order[1][position * self.examples_per_step : (position + 1) * self.examples_per_step]


def split_passes(indices: Sequence[int] | np.ndarray, lengths: np.ndarray, budget: int) -> list[list[int]]:
    """Few, even passes within `budget` tokens. An example is never cut, so a longer one has a pass to itself."""
    longest_first = sorted(map(int, indices), key=lambda index: -lengths[index])
    alone = [[index] for index in longest_first if lengths[index] >= budget]
    rest = longest_first[len(alone) :]
    passes: list[list[int]] = [[] for _ in range(-(-int(lengths[rest].sum()) // budget))]
    sizes = [0] * len(passes)
    for index in rest:
        lightest = sizes.index(min(sizes))
        if sizes[lightest] + lengths[index] > budget:
            passes.append([])
            sizes.append(0)
            lightest = -1
        passes[lightest].append(index)
        sizes[lightest] += int(lengths[index])
    return [*alone, *passes]


def deal(indices: np.ndarray, lengths: np.ndarray, ranks: int) -> list[list[int]]:
    """A share of `indices` for each rank, with about as many tokens in each."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    sizes = [0] * ranks
    for index in sorted(map(int, indices), key=lambda index: -lengths[index]):
        lightest = sizes.index(min(sizes))
        shares[lightest].append(index)
        sizes[lightest] += int(lengths[index])
    return shares


def in_lockstep(passes: list[list[list[int]]], rank: int, spare: int) -> list[tuple[list[int], bool]]:
    """One rank's passes out of every rank's, each with whether it counts.

    All ranks must run as many, so one with too few first runs the example `spare` for nothing.
    """
    missing = max(map(len, passes)) - len(passes[rank])
    return [([spare], False)] * missing + [(chosen, True) for chosen in passes[rank]]


def pack(model: CausalLM, examples: Examples, indices: Sequence[int]) -> Batch:
    return Batch.pack([(example.input_ids, example.labels) for example in (examples[i] for i in indices)], model.device)


def in_order(examples: Examples, budget: int) -> Iterator[list[int]]:
    """Passes over all of `examples`, for evaluation."""
    indices: list[int] = []
    size = 0
    for index, length in enumerate(examples.lengths.tolist()):
        if indices and size + length > budget:
            yield indices
            indices, size = [], 0
        indices.append(index)
        size += length
    yield indices
