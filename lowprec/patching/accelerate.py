"""Put any torch module onto lowprec's kernels, in place."""

import functools
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from lowprec.nn.experts import DenseStack, Experts, Stack
from lowprec.nn.int8 import Int8
from lowprec.nn.lora import LoraLinear
from lowprec.notices import notice_once
from lowprec.patching import kinds, recurrent, residual
from lowprec.patching.int8 import use_int8
from lowprec.patching.patch import patch_of
from lowprec.precision import get_dtype
from lowprec.precision.dtype import parse_compute_dtype
from lowprec.precision.kinds import kind_of

Module = TypeVar("Module", bound=nn.Module)
Rule = tuple[Callable[[nn.Module], bool], Callable[[nn.Module], kinds.Forward | None]]

# How to recognise each kind, and how to get its new forward. The first kind that a module is of decides.
_RULES: list[Rule] = [
    (kinds.is_linear, kinds.linear_forward),
    (lambda module: kinds.embedding_scale(module) is not None, kinds.embedding_forward),
    (kinds.is_rms_norm, kinds.rms_norm_forward),
    (kinds.is_gated_mlp, kinds.gated_mlp_forward),
    (residual.is_pre_norm_layer, residual.pre_norm_layer_forward),
    (recurrent.is_recurrent, recurrent.recurrent_forward),
    (kinds.has_bare_matrices, kinds.rerouted_forward),
]


def accelerate(
    model: Module, dtype: str | torch.dtype | None = None, compute_dtype: str | torch.dtype = "auto"
) -> Module:
    """Cast `model`'s parameters to `dtype`, if one is given, and run its layers on lowprec's kernels.

    Parameters keep their identity, ties and names, and fp32 buffers stay fp32. Calling it again is harmless.
    With `compute_dtype="int8"`, linear layers train with 8-bit products where the device gains from them.
    """
    wants_int8 = parse_compute_dtype(compute_dtype) == "int8"
    if dtype is not None:
        devices = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
        _cast(model, get_dtype(dtype, next(devices, "cpu")))
    rules, changed = _RULES, False
    if transformers := sys.modules.get("transformers"):  # without it loaded, no module here is one of its models
        from lowprec.patching import attention

        rules = [*rules, (attention.has_rotary, attention.rotary_forward)]
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                changed |= attention.use_our_attention(module)
    for module in model.modules():
        changed |= _patch(module, rules)
        Int8.turn_off(module)
    if wants_int8:
        use_int8(model)
    if own := patch_of(model):  # for `accelerate(layer).forward`, where nothing else holds the layer
        own.hold()
    if not changed:
        warnings.warn(
            f"lowprec.accelerate changed nothing: no layer of {type(model).__name__} has a kernel", stacklevel=2
        )
    return model


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    for module in model.modules():
        # Batch norm computes with fp32 statistics, and torch wants its parameters to match them.
        if getattr(module, "running_mean", None) is not None:
            continue
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
                if parameter.grad is not None:
                    parameter.grad.data = parameter.grad.data.to(parameter.dtype)


@functools.cache
def _method(function: kinds.Forward, *settings: Any) -> kinds.Forward:
    return lambda module, *args, **kwargs: function(module, *settings, *args, **kwargs)


def compile_layer(block: nn.Module, device: torch.device, **options: Any) -> None:
    """Compile `block` for any length, so that all like it share one compilation.

    The compiler takes each Patch for different code. Off a CPU it fuses the stock code itself.
    """
    for module in block.modules():
        if patch := patch_of(module):
            del module.forward
            if kind_of(device).is_cpu:
                module.forward = types.MethodType(_method(patch.function, *patch.settings), module)
    block.compile(dynamic=True, **options)


def _patch(module: nn.Module, rules: list[Rule]) -> bool:
    """Whether the module now runs on our kernels."""
    if "forward" in module.__dict__:  # ours, or another library's that must stay
        return patch_of(module) is not None
    if isinstance(module, Experts | Stack | DenseStack | LoraLinear):  # ours already
        return True
    for recognises, new_forward in rules:
        if recognises(module):
            if forward := new_forward(module):
                module.forward = forward
                return True
            notice_once(
                f"{type(module).__name__} differs from lowprec's kernel for its kind, so that part stays stock."
            )
            break
    return False
