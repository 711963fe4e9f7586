"""Which examples each step trains on. That follows from the step's number, so a resumed run needs no saved order."""

import math

import numpy as np

from lowprec.training.settings import TrainingConfig

_ORDER_STREAM = 1  # keeps these random numbers apart from others drawn from the same seed


class Plan:
    """A run's steps. Groups of `group_size` consecutive examples are shuffled and drawn whole."""

    def __init__(self, cfg: TrainingConfig, examples: int, examples_per_step: int, group_size: int = 1) -> None:
        self._cfg, self._groups, self._group_size = cfg, examples // group_size, group_size
        self.examples_per_step = examples_per_step
        self.steps_per_epoch = min(math.ceil(examples / examples_per_step), cfg.max_steps_per_epoch or examples)
        if cfg.epochs is None:
            self.steps = cfg.max_steps or self.steps_per_epoch
        else:
            by_epochs = self.steps_per_epoch * cfg.epochs
            self.steps = min(by_epochs, cfg.max_steps or by_epochs)
        self._epoch, self._order = -1, np.arange(0)

    def indices(self, step: int) -> np.ndarray:
        """The examples of `step`, counted from 1. An epoch's last step may be short."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._examples_in_order(epoch)
        start = position * self.examples_per_step
        return self._order[start : start + self.examples_per_step]

    def _examples_in_order(self, epoch: int) -> np.ndarray:
        groups = np.arange(self._groups * self._group_size).reshape(self._groups, self._group_size)
        if self._cfg.shuffle:
            # NumPy promises a stable stream for its bit generators only, and a resumed run needs the same order.
            draws = np.random.PCG64([self._cfg.seed, epoch, _ORDER_STREAM]).random_raw(self._groups)
            groups = groups[np.argsort(draws, kind="stable")]
        return groups.flatten()
