"""What goes into a pass of a model, and what a loss may ask of its result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.kernels.dispatch import wide
from lowprec.nn.loss import Head, StockHead
from lowprec.precision.kinds import evened
from lowprec.trainable.prefixes import TokenTree

_NEVER = -1e4  # a logit of no probability, which unlike -inf may be multiplied by 0


@dataclass(frozen=True)
class Batch:
    """Examples end to end in one row, with no padding. Tokens with which several of them begin may be there once.

    A loss sees only the targets and whose they are, so it does not depend on how the tokens are laid out.
    """

    input_ids: Tensor  # [1, tokens]
    position_ids: Tensor  # [1, tokens], from 0 in each example
    bounds: Tensor  # where each example or tree starts, and where the last ends; on the CPU
    rows: Tensor  # for each target, the position that predicts it
    targets: Tensor  # the trained tokens, example by example
    owners: Tensor  # for each target, its example's place in `indices`
    indices: tuple[int, ...]  # each example's number in its dataset
    branches: bool = False  # whether the row is trees of tokens, as `TokenTree` lays them out

    @classmethod
    def pack(
        cls,
        examples: Sequence[tuple[Tensor, Tensor]],
        device: torch.device,
        indices: Sequence[int] | None = None,
        share_prefixes: bool = False,
    ) -> "Batch":
        """From (input_ids, labels) pairs. Labels are unshifted, and negative where not trained."""
        tree = TokenTree.of([ids.cpu().numpy() for ids, _ in examples], share_prefixes)
        next_labels = [labels[1:].cpu().numpy() for _, labels in examples]
        rows = [path[:-1][labels >= 0] for path, labels in zip(tree.paths, next_labels, strict=True)]
        roots = np.flatnonzero(tree.depths == 0)
        forks = np.count_nonzero(np.diff(tree.depths) != 1)

        def placed(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(device, torch.int64)

        return cls(
            input_ids=placed(tree.tokens[None]),
            position_ids=placed(tree.depths[None]),
            bounds=torch.from_numpy(np.append(roots, len(tree.tokens))).int(),
            rows=placed(np.concatenate(rows)),
            targets=placed(np.concatenate([labels[labels >= 0] for labels in next_labels])),
            owners=placed(np.repeat(np.arange(len(examples)), [len(each) for each in rows])),
            indices=tuple(range(len(examples)) if indices is None else indices),
            branches=bool(forks >= len(roots)),
        )

    def evened(self) -> "Batch":
        """With one more example, of no targets, where the device wants rows of few lengths."""
        ids = evened(self.input_ids, 1)
        if not (added := ids.shape[1] - self.input_ids.shape[1]):
            return self
        positions = torch.cat([self.position_ids, torch.arange(added, device=ids.device)[None]], 1)
        bounds = torch.cat([self.bounds, self.bounds[-1:] + added])
        return replace(self, input_ids=ids, position_ids=positions, bounds=bounds)

    def at_targets(self, states: Tensor) -> Tensor:
        """From a row for each token to a row for each target."""
        if len(self.bounds) > len(self.indices):  # each example is a tree of its own
            return states.index_select(0, self.rows)
        # A shared token may have many targets, whose gradients torch would add up in 16 bits.
        return wide(states).index_select(0, self.rows).to(states.dtype)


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
        head, targets = self.head.at_temperature(temperature), self.batch.targets
        return -head.cross_entropies(evened(self.states), evened(targets), self.recompute)[: len(targets)]

    def divergence_from(self, teacher: "Predictions", temperature: float = 1.0, rows: int | None = None) -> Tensor:
        """KL(teacher ‖ this) over the whole vocabulary at each target: fp32, and differentiable by this model.

        `rows` is this model's number of logits, where the teacher may have more spare ones or fewer.
        """
        ours, theirs = self.head.at_temperature(temperature), teacher.head.at_temperature(temperature)
        states, taught = evened(self.states), evened(teacher.states)

        def expected(targets: slice) -> Tensor:
            logits = theirs.logits(taught[targets])
            missing = rows - logits.shape[1] if rows else 0
            return F.pad(logits, (0, missing), value=_NEVER).contiguous() if missing else logits

        return ours.divergences(states, expected)[: len(self.states)]

    def by_example(self, values: Tensor) -> Tensor:
        """From a value for each target to their sum for each example, in the order of `batch.indices`."""
        return values.new_zeros(len(self.batch.indices)).index_add(0, self.batch.owners, values)

    def logits(self, rows: int) -> Iterator[Tensor]:
        """The fp32 logits, for `rows` targets at a time and with no gradient."""
        return map(self.head.logits, self.states.detach().split(rows))
