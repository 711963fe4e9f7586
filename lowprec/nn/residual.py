"""The residual stream's adds on the CPU kernels. Those of the backward pass happen inside the norm's."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowprec.kernels import layers
from lowprec.kernels.memory import empty
from lowprec.nn.fused import norm_gain


def _alike(x: Tensor, branch: Tensor) -> bool:
    return (x.shape, x.dtype, x.device) == (branch.shape, branch.dtype, branch.device)


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor | None, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        if branch is None:
            total, normed = x.view_as(x), layers.rms_norm(x, gain, eps)
        else:
            total, normed = layers.add_and_rms_norm(x, branch, gain, eps)
        ctx.save_for_backward(x if branch is None else total, gain)
        ctx.eps, ctx.has_branch = eps, branch is not None
        return total, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, for_total: Tensor, for_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, gain = ctx.saved_tensors
        for_x, for_gain = layers.rms_norm_backward(for_normed, total, gain, ctx.eps, for_total)
        return for_x, for_x if ctx.has_branch else None, for_gain, None


def add_and_norm(x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """`x + branch`, and its RMS norm."""
    if branch is not None and not _alike(x, branch):
        x, branch = x + branch, None
    return _AddAndNorm.apply(x, branch, norm_gain(weight, offset), eps)


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor) -> Tensor:
        return torch.add(x, branch, out=empty(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad


def add(x: Tensor, branch: Tensor) -> Tensor:
    """`x + branch` in reused memory, since fresh pages cost more than the add."""
    return _Add.apply(x, branch) if _alike(x, branch) else x + branch
