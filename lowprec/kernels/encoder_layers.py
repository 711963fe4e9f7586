"""Layer norm, exact GELU and dropout, each computed in fp32 and rounded once.

Dropout's mask is a function of a key and each element's index, so it is the same on every backend and is never stored.
"""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.kernels import gpu
from lowprec.kernels.dispatch import library_for, op, require, require_alike, wide
from lowprec.kernels.memory import empty
from lowprec.kernels.random import bits_like, uniform

_SUMMED_ROWS = 64  # that one task sums for the gain's gradient


def _triton() -> Any:
    return importlib.import_module("lowprec.kernels.gpu.encoder_layers")


def _like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _check_same(what: str, x: Tensor, *others: Tensor | None) -> None:
    given = [other for other in others if other is not None]
    require_alike(what, x, *given)
    require(all(other.shape == x.shape for other in given), f"The tensors of {what} must have one shape")


def check_rate(rate: float) -> None:
    require(0 <= rate < 1, f"A dropout rate must be at least 0 and below 1, not {rate}")


def dropped(x: Tensor, bits: Tensor, rate: float) -> Tensor:
    """The reference for dropout, given each element's random bits."""
    return (x * (1 / (1 - rate))).masked_fill(uniform(bits) < rate, 0)


def _dropped(x: Tensor, rate: float, key: int) -> Tensor:
    return dropped(x, bits_like(x, key, 0), rate) if rate else x


@op(fake=_like)
def dropout(x: Tensor, rate: float, key: int) -> Tensor:
    """Its own backward pass, with the same key."""
    check_rate(rate)
    if gpu.serves(x):
        return _triton().dropout(x.contiguous(), rate, key)
    if library := library_for(x):
        library.call("dropout", x.contiguous(), out := empty(x), x.dtype, x.numel(), rate, key)
        return out
    return empty(x).copy_(_dropped(wide(x), rate, key))


@op(fake=_like)
def gelu(x: Tensor, grad: Tensor | None = None) -> Tensor:
    """GELU by the error function, or with `grad` the gradient of `x`."""
    _check_same("gelu", x, grad)
    if gpu.serves(x):
        return _triton().gelu(x.contiguous(), _contiguous(grad))
    if library := library_for(x):
        library.call("gelu", x.contiguous(), _contiguous(grad), out := empty(x), x.dtype, x.numel())
        return out
    return empty(x).copy_(F.gelu(wide(x)) if grad is None else torch.ops.aten.gelu_backward(wide(grad), wide(x)))


def _check_norm(x: Tensor, rate: float, *vectors: Tensor | None) -> None:
    check_rate(rate)
    fits = all(each is None or (each.shape == x.shape[1:] and each.device == x.device) for each in vectors)
    require(fits and x.ndim == 2 and x.shape[1] > 0, "The norm's weight and bias must match its input's rows")


def _normalized(x: Tensor, residual: Tensor | None, eps: float, rate: float, key: int) -> tuple[Tensor, Tensor]:
    """The reference's rows before the gain, and the inverses of their standard deviations."""
    total = _dropped(wide(x), rate, key)
    if residual is not None:
        total = total + residual
    centred = total - total.mean(1, keepdim=True)
    scale = (centred.square().mean(1, keepdim=True) + eps).rsqrt()
    return centred * scale, scale


@op(fake=_like)
def layer_norm(
    x: Tensor, residual: Tensor | None, gain: Tensor, bias: Tensor | None, eps: float, rate: float, key: int
) -> Tensor:
    """The layer norm of each row of `dropout(x) + residual`."""
    _check_same("layer_norm", x, residual)
    _check_norm(x, rate, gain, bias)
    inputs = x.contiguous(), _contiguous(residual), wide(gain).contiguous()
    bias = None if bias is None else wide(bias).contiguous()
    if gpu.serves(x):
        return _triton().layer_norm(*inputs, bias, eps, rate, key)
    if library := library_for(x):
        require(inputs[2].dtype == torch.float32, "The norm's weight must not be wider than fp32")
        library.call("layer_norm", *inputs, bias, out := empty(x), x.dtype, *x.shape, eps, rate, key)
        return out
    out = _normalized(x, residual, eps, rate, key)[0] * gain
    return empty(x).copy_(out if bias is None else out + bias)


def _fake_gradients(grad: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return _like(grad), _like(grad), grad.new_empty(2, grad.shape[1], dtype=torch.float32)


@op(fake=_fake_gradients)
def layer_norm_backward(
    grad: Tensor, x: Tensor, residual: Tensor | None, gain: Tensor, eps: float, rate: float, key: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x` and of the residual, and in fp32 those of the gain and the bias, as two rows."""
    _check_same("layer_norm", x, residual, grad)
    _check_norm(x, rate, gain)
    inputs = grad.contiguous(), x.contiguous(), _contiguous(residual), gain.float().contiguous()
    if gpu.serves(x):
        return _triton().layer_norm_backward(*inputs, eps, rate, key)
    for_x, for_residual, (rows, width) = empty(x), empty(x), x.shape
    if library := library_for(x):
        sums = x.new_zeros(-(-rows // _SUMMED_ROWS), 2, width, dtype=torch.float32)
        sizes = rows, width, _SUMMED_ROWS
        library.call("layer_norm_backward", *inputs, for_residual, for_x, sums, x.dtype, *sizes, eps, rate, key)
        return for_x, for_residual, sums.sum(0)
    normal, scale = _normalized(x, residual, eps, rate, key)
    direct = wide(grad) * gain
    total = (direct - direct.mean(1, keepdim=True) - normal * (direct * normal).mean(1, keepdim=True)) * scale
    sums = torch.stack([(grad * normal).sum(0), wide(grad).sum(0)])
    return for_x.copy_(_dropped(total, rate, key)), for_residual.copy_(total), sums
