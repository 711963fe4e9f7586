"""The output projection and its cross-entropy together, so that fp32 logits exist only a chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowprec.kernels.dispatch import require, wide
from lowprec.kernels.layers import cross_entropy, soft_cap
from lowprec.kernels.matmul import matmul
from lowprec.kernels.memory import empty
from lowprec.nn.matrix import Matrix
from lowprec.quant.blocks import chunk_factor, row_chunks

CHUNK_LOGITS = 1 << 24
SLICE_LOGITS = 1 << 20
# A softmax's gradient lies in [-1, 1] and is mostly tiny. It is kept this many times larger, clear of fp16's underflow.
_HEADROOM = 2.0**14
# From some rows' uncapped logits to their losses. A tensor, if given, receives their gradient times _HEADROOM.
_Score = Callable[[Tensor, slice, Tensor | None], Tensor]


def logit_budgets(device: torch.device) -> tuple[int, int]:
    """The most fp32 logits at once: for some rows' whole vocabulary, and for all rows' slice of it."""
    return CHUNK_LOGITS * min(4, chunk_factor(device)), SLICE_LOGITS * chunk_factor(device)


@dataclass(frozen=True)
class Head:
    """Logits are `soft_cap((hidden @ matrix.T + bias) * scale, cap)`."""

    matrix: Matrix
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float = 0.0

    def _uncapped(self, hidden: Tensor) -> Tensor:
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        bias = None if self.bias is None else self.bias.to(dtype) * self.scale
        return matmul(hidden, self.matrix.data, bias, self.matrix.format, dtype, self.scale)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """The fp32 logits of `hidden` [tokens, width]."""
        return soft_cap(self._uncapped(hidden), self.cap)

    def slices(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The logits, a part of the vocabulary at a time."""
        step = max(1, logit_budgets(hidden.device)[1] // len(hidden) // 64) * 64
        for part in (slice(start, start + step) for start in range(0, len(self.matrix.data), step)):
            matrix, bias = Matrix(self.matrix.data[part], self.matrix.format), self.bias
            yield part, replace(self, matrix=matrix, bias=None if bias is None else bias[part]).logits(hidden)

    def loss(self, hidden: Tensor, labels: Tensor, recompute: bool = False) -> Tensor:
        """The fp32 sum of the rows' cross-entropies. `recompute` keeps nothing as large as many logits."""
        if recompute and len(hidden) * len(self.matrix.data) > logit_budgets(hidden.device)[0]:
            return _RecomputedLoss.apply(hidden, self.matrix.trained, self.bias, self, labels)
        return self._total(hidden, lambda x, rows, slope: cross_entropy(x, labels[rows], self.cap, slope, _HEADROOM))

    def divergence(self, hidden: Tensor, teacher: "Head", its_hidden: Tensor) -> Tensor:
        """The fp32 sum of the rows' KL(teacher ‖ this)."""

        def score(logits: Tensor, rows: slice, slope: Tensor | None) -> Tensor:
            losses, wanted = logits.new_empty(len(logits)), teacher.logits(its_hidden[rows])
            for part in row_chunks(logits.shape, logits.device, 1 << 17):
                capped = soft_cap(logits[part], self.cap)
                ours, theirs = capped.log_softmax(-1), wanted[part].log_softmax(-1)
                chances = theirs.exp()
                losses[part] = theirs.sub_(ours).mul_(chances).sum(-1)
                if slope is not None:
                    bend = 1 - (capped / self.cap).square() if self.cap else 1
                    slope[part] = ours.exp_().sub_(chances).mul_(bend * _HEADROOM)
            return losses

        return self._total(hidden, score)

    def _total(self, hidden: Tensor, score: _Score) -> Tensor:
        return _HeadLoss.apply(hidden, self.matrix.trained, self.bias, self, score, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, head: Head, score: _Score, train: bool
    ) -> Tensor:
        slopes = empty(hidden, (len(hidden), len(head.matrix.data))) if train else None
        total = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
        chunks = max(1, -(-len(hidden) * len(head.matrix.data) // logit_budgets(hidden.device)[0]))
        size = max(1, -(-len(hidden) // chunks))  # even, since each pays for packing the whole weight
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            kept = None if slopes is None else slopes[rows]
            total += score(head._uncapped(hidden[rows]), rows, kept).sum()
        ctx.save_for_backward(hidden, head.matrix.data, slopes)
        ctx.format, ctx.scale = head.matrix.format, head.scale
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, slopes = ctx.saved_tensors
        alpha, wanted = float(grad) * ctx.scale / _HEADROOM, ctx.needs_input_grad
        return (
            matmul(slopes, weight.T, None, ctx.format, None, alpha) if wanted[0] else None,
            matmul(slopes.T, hidden.T, None, None, None, alpha) if wanted[1] else None,
            (slopes.sum(0, dtype=grad.dtype) * alpha).to(slopes.dtype) if wanted[2] else None,
            *[None] * 3,
        )


class _RecomputedLoss(torch.autograd.Function):
    """Goes through the vocabulary in slices, and through it again for the gradients."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _: Tensor | None, __: Tensor | None, head: Head, labels: Tensor) -> Tensor:
        size = len(head.matrix.data)
        require(bool(((labels >= 0) & (labels < size)).all()), f"A label lies outside the {size} classes")
        mass, right = wide(hidden.new_full(labels.shape, -torch.inf)), wide(hidden.new_zeros(labels.shape))
        for part, logits in head.slices(hidden):
            places, inside = _places(labels, part, logits)
            right += (logits.gather(1, places) * inside)[:, 0]
            mass = mass.logaddexp(logits.logsumexp(1))
        ctx.save_for_backward(hidden, labels, mass)
        ctx.head = head
        return (mass - right).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, labels, mass), head, wanted = ctx.saved_tensors, ctx.head, ctx.needs_input_grad
        weight, format, alpha = head.matrix.data, head.matrix.format, float(grad) * head.scale / _HEADROOM
        for_hidden = None
        for_weight = empty(hidden, (len(weight), hidden.shape[1])) if wanted[1] else None
        for_bias = hidden.new_empty(len(weight)) if wanted[2] else None
        for part, logits in head.slices(hidden):
            bend = 1 - (logits / head.cap).square() if head.cap else 1
            places, inside = _places(labels, part, logits)
            chances = logits.sub_(mass[:, None]).clamp_(min=-64).exp_()  # the clamp keeps slow subnormals out
            slope = chances.scatter_add_(1, places, -inside).mul_(bend * _HEADROOM).to(hidden.dtype)
            for_hidden = matmul(slope, weight[part].T, for_hidden, format, mass.dtype, alpha)
            if for_weight is not None:
                for_weight[part] = matmul(slope.T, hidden.T, None, None, None, alpha)
            if for_bias is not None:
                for_bias[part] = slope.sum(0, dtype=mass.dtype) * alpha
        return for_hidden, for_weight, for_bias, None, None


def _places(labels: Tensor, part: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each label's column in a slice of the logits, and 1 where it really lies there."""
    columns = labels[:, None] - part.start
    places = columns.clamp(0, logits.shape[1] - 1)
    return places, (places == columns).to(logits.dtype)
