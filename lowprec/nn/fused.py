"""Autograd for the fused layers between the matmuls. Each saves only its 16-bit inputs."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowprec.kernels import attention as attention_kernels
from lowprec.kernels import layers
from lowprec.kernels.attention import Visibility
from lowprec.kernels.dispatch import library_for, wide


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.eps = eps
        return layers.rms_norm(x, gain, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain = ctx.saved_tensors
        return *layers.rms_norm_backward(grad, x, gain, ctx.eps), None


def norm_gain(weight: Tensor, offset: float) -> Tensor:
    return wide(weight) + offset if offset else weight


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """`x / rms(x) * (offset + weight)`."""
    return _RMSNorm.apply(x, norm_gain(weight, offset), eps)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.gelu = gelu
        return layers.gated(gate, up, gelu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return *layers.gated_backward(grad, gate, up, ctx.gelu), None


def gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    return _Gated.apply(gate, up, gelu)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return layers.rotary(x, cos, sin, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return layers.rotary(grad, cos, sin, True), None, None


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn `x` [batch, heads, tokens, width] by constant `cos` and `sin` [batch or 1, tokens, width]."""
    cos, sin = cos.expand(len(x), -1, -1), sin.expand(len(x), -1, -1)
    return _Rotary.apply(x.transpose(1, 2), cos, sin).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, visible: Visibility, scale: float, cap: float) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.settings = visible.spans, visible.segments, scale, cap, visible.depths
        return attention_kernels.attention(q, k, v, *ctx.settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *attention_kernels.attention_backward(grad, *ctx.saved_tensors, *ctx.settings), None, None, None


def has_attention_kernel(key: Tensor, value: Tensor, dropout: float) -> bool:
    return library_for(key) is not None and not dropout and value.shape == key.shape


def attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Visibility, scale: float, cap: float = 0.0, dropout: float = 0.0
) -> Tensor:
    """Attention on [tokens, heads, width], with grouped key heads and an optional soft cap on the scores."""
    if has_attention_kernel(key, value, dropout):
        return _Attention.apply(query, key, value, visible, scale, cap)
    if not (query.is_cpu or cap) and len(query) == len(key) and visible.causal_lengths:
        return attention_kernels.causal_attention(query, key, value, visible, scale, dropout)
    return attention_kernels.reference_attention(query, key, value, visible, scale, cap, dropout)
