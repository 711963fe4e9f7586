"""The output projection and its cross-entropy together, so that fp32 logits exist only a chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowprec.kernels.layers import cross_entropy, soft_cap
from lowprec.kernels.matmul import matmul
from lowprec.nn.matrix import Matrix
from lowprec.quant.blocks import row_chunks

CHUNK_LOGITS = 1 << 24
# A softmax's gradient lies in [-1, 1] and is mostly tiny. It is kept this many times larger, clear of fp16's underflow.
_HEADROOM = 2.0**14
# From some rows' uncapped logits to their losses. A tensor, if given, receives their gradient times _HEADROOM.
_Score = Callable[[Tensor, slice, Tensor | None], Tensor]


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

    def loss(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """The fp32 sum of the rows' cross-entropies."""
        return self._total(hidden, lambda x, rows, slope: cross_entropy(x, labels[rows], self.cap, slope, _HEADROOM))

    def divergence(self, hidden: Tensor, teacher: "Head", its_hidden: Tensor) -> Tensor:
        """The fp32 sum of the rows' KL(teacher ‖ this)."""

        def score(logits: Tensor, rows: slice, slope: Tensor | None) -> Tensor:
            losses, wanted = logits.new_empty(len(logits)), teacher.logits(its_hidden[rows])
            for part in row_chunks(*logits.shape, 1 << 17):  # temporaries that stay in cache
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
        slopes = hidden.new_empty(len(hidden), len(head.matrix.data)) if train else None
        total = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
        chunks = max(1, -(-len(hidden) * len(head.matrix.data) // CHUNK_LOGITS))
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
