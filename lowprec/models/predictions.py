"""What goes into a pass of a model, and what a loss may ask of its result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.nn.loss import Head, StockHead


@dataclass(frozen=True)
class Batch:
    """Examples end to end in one row, with no padding.

    A loss sees only the targets and whose they are, so it does not depend on how the tokens are laid out.
    """

    input_ids: Tensor  # [1, tokens]
    position_ids: Tensor  # [1, tokens], from 0 in each example
    bounds: Tensor  # where each example starts, and where the last ends; on the CPU
    rows: Tensor  # for each target, the position that predicts it
    targets: Tensor  # the trained tokens, example by example
    owners: Tensor  # for each target, its example's place in `indices`
    indices: tuple[int, ...]  # each example's number in its dataset

    @classmethod
    def pack(
        cls, examples: Sequence[tuple[Tensor, Tensor]], device: torch.device, indices: Sequence[int] | None = None
    ) -> "Batch":
        """From (input_ids, labels) pairs. Labels are unshifted, and negative where not trained."""
        ids = torch.cat([ids for ids, _ in examples])
        positions = torch.cat([torch.arange(len(ids)) for ids, _ in examples])
        next_labels = torch.cat([F.pad(labels[1:], (0, 1), value=-1) for _, labels in examples])
        rows = (next_labels >= 0).nonzero().flatten()
        lengths = torch.tensor([len(ids) for ids, _ in examples])
        owners = torch.repeat_interleave(lengths)
        return cls(
            input_ids=ids[None].to(device),
            position_ids=positions[None].to(device),
            bounds=F.pad(lengths.cumsum(0), (1, 0)).int(),
            rows=rows.to(device),
            targets=next_labels[rows].to(device),
            owners=owners[rows].to(device),
            indices=tuple(range(len(examples)) if indices is None else indices),
        )


@dataclass(frozen=True)
class Predictions:
    """A model's predictions of a batch's targets. Each method goes through the logits a chunk at a time."""

    batch: Batch
    head: Head | StockHead
    states: Tensor  # what the head is given for each target
    recompute: bool = False  # whether to compute the logits again for their gradient, and not keep it
    balancing_loss: Tensor | None = None  # of a mixture of experts' router, with its coefficient

    def log_probs(self, temperature: float = 1.0) -> Tensor:
        """The log-probability of each of `batch.targets`: fp32, and differentiable."""
        head = self.head.at_temperature(temperature)
        return -head.cross_entropies(self.states, self.batch.targets, self.recompute)

    def divergence_from(self, teacher: "Predictions", temperature: float = 1.0) -> Tensor:
        """KL(teacher ‖ this) over the whole vocabulary at each target: fp32, and differentiable by this model."""
        ours, theirs = self.head.at_temperature(temperature), teacher.head.at_temperature(temperature)
        return ours.divergences(self.states, lambda rows: theirs.logits(teacher.states[rows]))

    def by_example(self, values: Tensor) -> Tensor:
        """From a value for each target to their sum for each example, in the order of `batch.indices`."""
        return values.new_zeros(len(self.batch.indices)).index_add(0, self.batch.owners, values)

    def logits(self, rows: int) -> Iterator[Tensor]:
        """The fp32 logits, for `rows` targets at a time and with no gradient."""
        return map(self.head.logits, self.states.detach().split(rows))
