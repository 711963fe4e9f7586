"""What the training loop asks of the thing that it minimises."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lowprec.config.schema import to_tree
from lowprec.data import Examples
from lowprec.data.forms.base import Form
from lowprec.data.forms.table import FORMS
from lowprec.distributed.world import World
from lowprec.models.source import ModelSource
from lowprec.trainable.base import Trainable
from lowprec.trainable.predictions import Predictions
from lowprec.training.live_decoding import LiveDecoding


@dataclass(frozen=True)
class Setup:
    """What an objective may know of its run."""

    source: ModelSource
    examples: Examples
    validation: Examples | None
    device: torch.device
    dtype: torch.dtype
    seed: int
    world: World
    max_tokens_per_pass: int
    steps: Callable[[], Iterator[np.ndarray]]  # the examples that each step draws; known from `start` on
    untrained: Callable[[], Trainable]  # builds a second model, as the run's was before its first step
    decoding: LiveDecoding  # with the trained model's weights
    is_resumed: bool


@dataclass(frozen=True)
class Selection:
    """The examples of one step or one validation, over all ranks, and any numbers to log for it."""

    examples: Examples
    indices: np.ndarray  # whole groups, one after another
    metrics: dict[str, float] = field(default_factory=dict)


class Objective:
    """What a run minimises. A subclass defines `loss`; every other default suits a loss on each trained token.

    Make it a dataclass. It can then be a section of a recipe's `Config`, and its fields are keys that a resumed run
    must keep.
    """

    # So many consecutive examples, such as a preferred answer and a rejected one, always share a pass. `batch_size`
    # counts these groups.
    kept_together = 1
    # Whether dropout is on in training. A loss that compares with a fixed model does better without that noise.
    dropout = True
    # How the recipe reads its data: as "examples", as "pairs" or as "prompts". data/forms/table.py has the forms.
    reads: ClassVar[str] = "examples"
    # The `ModelSource.kind` of the models that it can train.
    trains: ClassVar[str] = "causal_lm"
    # Whether it scores its result by folds, and so needs no rows to be held out.
    cross_validates: ClassVar[bool] = False
    # The name of a logged number that says more than the loss, to be shown beside it.
    headline: ClassVar[str | None] = None

    @property
    def form(self) -> Form:
        return FORMS[self.reads]

    def loss(self, predictions: Predictions) -> Tensor | dict[str, Tensor]:
        """The sum of one pass's losses. To log more, give sums by name, with this one as "loss".

        Each sum is added up over the step's passes and ranks, and divided by the step's `weight`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, predictions)")

    def weight(self, examples: Examples, indices: np.ndarray) -> float:
        """How many things the loss of these examples is a sum over: by default, their trained tokens."""
        return int(examples.trained[indices].sum())

    def select(self, model: Trainable, examples: Examples, indices: np.ndarray) -> Selection:
        """What to run for the examples that a step or a validation has drawn: by default, those.

        An objective may make new ones here, such as the model's own answers. Every rank must return the same.
        If it selects nothing, the step changes no weight.
        """
        return Selection(examples, indices)

    def describe(self, measured: dict[str, float], examples: Examples) -> str:
        """What to print beside the loss of a validation on `examples`: by default, the headline."""
        return f"{self.headline} {measured[self.headline]:.3f}" if self.headline and self.headline in measured else ""

    def identity(self) -> dict[str, Any]:
        """Plain values that must be the same for a run to continue another: by default, its fields."""
        if dataclasses.is_dataclass(self):
            return to_tree(self)
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {name: value for name, value in public.items() if isinstance(value, int | float | str)}

    def check(self, setup: Setup) -> None:
        """Raise ConfigError for what cannot work. No weight has been loaded yet."""

    def extra_memory(self, setup: Setup) -> int:
        """About how many bytes it holds on each rank beside the trained model, for the run's estimate."""
        return 0

    def growth(self) -> tuple[int, int]:
        """For that estimate: how many examples `select` makes of each one, and the most tokens that it adds to it."""
        return 1, 0

    def start(self, model: Trainable, setup: Setup, saved: dict[str, Tensor]) -> None:
        """Load or compute what `loss` needs, before the first step. When resuming, `saved` is the earlier `state`."""

    def state(self) -> dict[str, Tensor]:
        """Tensors to keep in each checkpoint. Rank 0's are saved, and every rank gets them back."""
        return {}

    def answers_over_time(self) -> list[dict[str, Any]]:
        """For the report, after the last step: rows of a `step`, a `prompt`, an `answer` and its `reward`."""
        return []

    def finish(self) -> None:
        """Let go of what `start` loaded."""
