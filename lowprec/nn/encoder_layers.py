"""Autograd for an encoder's layers between the matmuls. Each saves only its inputs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowprec.kernels import bidirectional, encoder_layers
from lowprec.kernels.attention import Visibility
from lowprec.kernels.dispatch import has_kernels


class Dropout(NamedTuple):
    rate: float
    key: int  # of its random bits


class RelativeBias(NamedTuple):
    values: Tensor  # fp32 [heads, buckets]
    buckets: Tensor  # int32: of each distance from query to key, with 0 in the middle


NO_DROPOUT = Dropout(0.0, 0)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, drop: Dropout) -> Tensor:
        ctx.drop = drop
        return encoder_layers.dropout(x, *drop)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return encoder_layers.dropout(grad, *ctx.drop), None


def dropout(x: Tensor, drop: Dropout) -> Tensor:
    return _Dropout.apply(x, drop) if drop.rate else x


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return encoder_layers.gelu(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return encoder_layers.gelu(ctx.saved_tensors[0], grad)


def gelu(x: Tensor) -> Tensor:
    return _Gelu.apply(x)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, gain: Tensor, bias: Tensor | None, eps: float, drop: Dropout
    ) -> Tensor:
        ctx.save_for_backward(x, residual, gain)
        ctx.settings = eps, *drop
        return encoder_layers.layer_norm(x, residual, gain, bias, *ctx.settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, residual, gain = ctx.saved_tensors
        for_x, for_residual, sums = encoder_layers.layer_norm_backward(grad, x, residual, gain, *ctx.settings)
        grads = for_x, for_residual, *(row.to(gain.dtype, copy=True) for row in sums), None, None
        return tuple(each if needed else None for each, needed in zip(grads, ctx.needs_input_grad, strict=True))


def layer_norm(
    x: Tensor, gain: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None = None, drop: Dropout = NO_DROPOUT
) -> Tensor:
    """The layer norm of each row of `dropout(x) + residual`."""
    return _LayerNorm.apply(x, residual, gain, bias, eps, drop)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, rate, key = arguments
        ctx.save_for_backward(*tensors)
        ctx.drop = rate, key
        return bidirectional.bidirectional_attention(*arguments)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = bidirectional.bidirectional_attention_backward(grad, *ctx.saved_tensors, *ctx.drop)
        for_bias = grads[3] if len(grads) > 3 else None
        return *grads[:3], None, None, for_bias, None, None, None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Visibility,
    bias: RelativeBias | None = None,
    drop: Dropout = NO_DROPOUT,
) -> Tensor:
    """Bidirectional attention on [tokens, heads, width], with `visible` from `bidirectional.within_texts`."""
    attend: Any = _Attention.apply if has_kernels(query) else bidirectional.reference
    return attend(query, key, value, visible.spans_on(query.device), visible.segments, *(bias or (None, None)), *drop)
