"""The usual pre-norm decoder layer, with its residual adds done by the norms' kernels."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.kernels.dispatch import library_for
from lowprec.nn import residual
from lowprec.patching.kinds import Forward, has_hooks, norm_settings
from lowprec.patching.patch import Patch
from lowprec.patching.probe import run_stock, same, sample

_CHILDREN = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}


@functools.cache
def _defaults(forward: Forward) -> dict[str, Any]:
    """Of the arguments after the hidden states."""
    _, _, *others = inspect.signature(forward).parameters.values()
    return {each.name: each.default for each in others if each.kind is each.POSITIONAL_OR_KEYWORD}


def is_pre_norm_layer(module: nn.Module) -> bool:
    """Whether it adds its two branches as they are, and hands all its arguments to its attention."""
    if module._modules.keys() != _CHILDREN or module._parameters or module._buffers:  # such as a gate that is 1 for now
        return False
    x, given = sample(1, 7, 8), {name: object() for name in (*_defaults(type(module).forward), "any_other")}

    def attend(*, hidden_states: Tensor, **received: Any) -> tuple[Tensor, None]:
        assert received == given
        return hidden_states.roll(1, -1), None

    parts = {"input_layernorm": lambda x: 2 * x, "post_attention_layernorm": lambda x: -3 * x}
    stock = run_stock(module, x, keywords=given, self_attn=attend, mlp=lambda x: x.flip(-1), **parts)
    middle = x + 2 * x.roll(1, -1)
    return same(stock, middle - 3 * middle.flip(-1))


def _layer(module: Any, *args: Any, **kwargs: Any) -> Any:
    # Only the class's decorators accept the cache under this older name.
    if torch.compiler.is_compiling() or len(args) != 1 or "past_key_values" in kwargs:
        return type(module).forward(module, *args, **kwargs)
    x, norms = args[0], (module.input_layernorm, module.post_attention_layernorm)
    first, second = (None if has_hooks(norm) else norm_settings(norm, x) for norm in norms)
    if not (first and second and library_for(x)) or torch.is_autocast_enabled("cpu"):
        return type(module).forward(module, x, **kwargs)
    x, normed = residual.add_and_norm(x, None, *first)
    attended = module.self_attn(hidden_states=normed, **_defaults(type(module).forward) | kwargs)[0]
    x, normed = residual.add_and_norm(x, attended, *second)
    return residual.add(x, module.mlp(normed))


def pre_norm_layer_forward(module: nn.Module) -> Forward:
    return Patch(_layer, module)
