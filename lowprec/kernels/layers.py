"""Norm, gated activation, rotary embedding and loss, each computed in fp32 and rounded once."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.kernels import gpu
from lowprec.kernels.dispatch import active_library, library_for, op, require, require_alike, wide
from lowprec.kernels.memory import empty


def _triton() -> Any:
    return importlib.import_module("lowprec.kernels.gpu.layers")


def _like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _check_gain(x: Tensor, gain: Tensor) -> None:
    fits = gain.shape == x.shape[-1:] and gain.device == x.device and x.shape[-1] > 0
    require(fits and gain.dtype in (torch.float32, x.dtype), "The norm's weight must match its input's last axis")


@op(fake=_like)
def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """`x / rms(x) * gain` along the last axis."""
    _check_gain(x, gain)
    if gpu.serves(x):
        return _triton().rms_norm(x.contiguous(), gain.contiguous(), eps)
    if library := library_for(x):
        out, width = empty(x), x.shape[-1]
        library.call(
            "rms_norm",
            x.contiguous(),
            None,
            None,
            gain.float().contiguous(),
            out,
            x.dtype,
            x.numel() // width,
            width,
            eps,
        )
        return out
    return (F.rms_norm(wide(x), gain.shape, eps=eps) * gain).to(x.dtype).contiguous()


@op(fake=lambda x, *_: (_like(x), _like(x)))
def add_and_rms_norm(x: Tensor, branch: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x + branch`, and the `rms_norm` of that once it is rounded."""
    _check_gain(x, gain)
    _check_same("rms_norm", x, branch)
    if (library := library_for(x)) is None:
        return (total := (x + branch).contiguous()), rms_norm(total, gain, eps)
    total, out, width = empty(x), empty(x), x.shape[-1]
    tensors = (x.contiguous(), branch.contiguous(), total, gain.float().contiguous(), out)
    library.call("rms_norm", *tensors, x.dtype, x.numel() // width, width, eps)
    return total, out


@op(fake=lambda grad, x, gain, *_: (_like(x), _like(gain)))
def rms_norm_backward(
    grad: Tensor, x: Tensor, gain: Tensor, eps: float, added: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and `gain`. The first includes `added`, the gradient that reaches `x` past the norm."""
    _check_gain(x, gain)
    _check_same("rms_norm", x, grad, x if added is None else added)
    if added is None and gpu.serves(x):
        return _triton().rms_norm_backward(grad.contiguous(), x.contiguous(), gain.contiguous(), eps)
    width, grain = x.shape[-1], 64
    if library := library_for(x):
        rows = x.numel() // width
        out, sums = empty(x), x.new_zeros(-(-rows // grain), width, dtype=torch.float32)
        added = None if added is None else added.contiguous()
        tensors = (grad.contiguous(), x.contiguous(), gain.float().contiguous(), added, out, sums)
        library.call("rms_norm_backward", *tensors, x.dtype, rows, width, grain, eps)
        return out, sums.sum(0).to(gain.dtype)
    scale = (wide(x).square().mean(-1, keepdim=True) + eps).rsqrt()
    normal, direct = x * scale, wide(grad) * gain
    out = (direct - normal * (direct * normal).mean(-1, keepdim=True)) * scale
    out = out if added is None else out + added
    return out.to(x.dtype).contiguous(), (grad * normal).reshape(-1, width).sum(0).to(gain.dtype)


def _check_same(what: str, first: Tensor, *others: Tensor) -> None:
    require_alike(what, first, *others)
    require(all(other.shape == first.shape for other in others), "The tensors must have one shape")


def activate(x: Tensor, gelu: bool) -> Tensor:
    return F.gelu(x, approximate="tanh") if gelu else F.silu(x)


@op(fake=_like)
def gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    """`activation(gate) * up`, with SiLU or GELU's tanh form."""
    _check_same("gated", gate, up)
    if gpu.serves(gate):
        return _triton().gated(gate.contiguous(), up.contiguous(), gelu)
    if library := library_for(gate):
        out = empty(gate)
        library.call("gated", gate.contiguous(), up.contiguous(), out, gate.dtype, gate.numel(), gelu)
        return out
    return (activate(wide(gate), gelu) * up).to(gate.dtype).contiguous()


@op(fake=lambda grad, *_: (_like(grad), _like(grad)))
def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`."""
    _check_same("gated", gate, up, grad)
    if gpu.serves(gate):
        return _triton().gated_backward(grad.contiguous(), gate.contiguous(), up.contiguous(), gelu)
    for_gate, for_up = empty(gate), empty(gate)
    if library := library_for(gate):
        inputs = (grad.contiguous(), gate.contiguous(), up.contiguous())
        library.call("gated_backward", *inputs, for_gate, for_up, gate.dtype, gate.numel(), gelu)
        return for_gate, for_up
    x, upstream, aten = wide(gate), wide(grad) * up, torch.ops.aten
    for_gate.copy_(aten.gelu_backward(upstream, x, approximate="tanh") if gelu else aten.silu_backward(upstream, x))
    return for_gate, for_up.copy_(activate(x, gelu) * grad)


@op(fake=_like)
def rotary(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """Turn `x` [batch, tokens, heads, width] by `cos` and `sin` [batch, tokens, width], pairing its two halves."""
    require_alike("rotary", x, cos, sin)
    batch, tokens, heads, width = x.shape
    require(cos.shape == sin.shape == (batch, tokens, width) and width % 2 == 0, "cos and sin must match x")
    if gpu.serves(x):
        return _triton().rotary(x.contiguous(), cos.contiguous(), sin.contiguous(), backward)
    if library := library_for(x):
        out, inputs = empty(x), (x.contiguous(), cos.contiguous(), sin.contiguous())
        library.call("rotary", *inputs, out, x.dtype, batch * tokens, heads, width, backward)
        return out
    sin = wide(torch.cat([-sin[..., : width // 2], sin[..., width // 2 :]], -1))
    if backward:
        sin = sin.roll(width // 2, -1)
    return (x * wide(cos)[:, :, None] + x.roll(width // 2, -1) * sin[:, :, None]).to(x.dtype).contiguous()


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """`x` squashed into (-cap, cap); a cap of 0 means none."""
    return (x / cap).tanh() * cap if cap else x


@op(fake=lambda logits, *_: logits.new_empty(len(logits)), mutates=("logits", "grad"))
def cross_entropy(logits: Tensor, labels: Tensor, cap: float, grad: Tensor | None, grad_scale: float) -> Tensor:
    """Each row's loss. `grad`, if given, receives its gradient times `grad_scale`. `logits` is overwritten."""
    rows, width = logits.shape
    require(labels.shape == (rows,) and labels.dtype == torch.int64, "labels must be one int64 for each row")
    require(grad is None or (grad.shape == logits.shape and grad.is_contiguous()), "grad must match the logits")
    if logits.dtype == torch.float32 and gpu.serves(logits) and (grad is None or gpu.serves(grad)):
        from lowprec.kernels.gpu.loss import cross_entropy as launch

        require(labels.device == logits.device and (grad is None or grad.device == logits.device), "Use one device")
        return launch(logits.contiguous(), labels.contiguous(), cap, grad, grad_scale)
    on_cpu = logits.is_cpu and labels.is_cpu and (grad is None or library_for(grad) is not None)
    if on_cpu and logits.dtype == torch.float32 and (library := active_library()):
        require(bool(((labels >= 0) & (labels < width)).all()), f"A label lies outside the {width} classes")
        losses, dtype = logits.new_empty(rows), logits.dtype if grad is None else grad.dtype
        tensors = (logits.contiguous(), labels.contiguous(), losses, grad)
        library.call("cross_entropy", *tensors, dtype, rows, width, cap, grad_scale)
        return losses
    capped = soft_cap(logits, cap)
    log_probabilities = capped.log_softmax(-1)
    losses = F.nll_loss(log_probabilities, labels, reduction="none")
    if grad is not None:
        slope = log_probabilities.exp_()
        slope[torch.arange(rows, device=labels.device), labels] -= 1
        grad.copy_(slope.mul_((1 - (capped / cap).square()) * grad_scale if cap else grad_scale))
    return losses
