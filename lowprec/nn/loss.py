"""The output projection and its cross-entropy together, so that fp32 logits exist only a chunk at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowprec.kernels.layers import cross_entropy, soft_cap
from lowprec.kernels.matmul import matmul
from lowprec.nn.matrix import Matrix

CHUNK_LOGITS = 1 << 24
# A softmax's gradient lies in [-1, 1] and is mostly tiny. It is kept this many times larger, clear of fp16's underflow.
_HEADROOM = 2.0**14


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
        return _HeadLoss.apply(hidden, self.matrix.trained, self.bias, self, labels, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, head: Head, labels: Tensor, train: bool
    ) -> Tensor:
        slopes = hidden.new_empty(len(hidden), len(head.matrix.data)) if train else None
        total = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
        chunks = max(1, -(-len(hidden) * len(head.matrix.data) // CHUNK_LOGITS))
        size = max(1, -(-len(hidden) // chunks))  # even, since each pays for packing the whole weight
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            kept = None if slopes is None else slopes[rows]
            total += cross_entropy(head._uncapped(hidden[rows]), labels[rows], head.cap, kept, _HEADROOM).sum()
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
