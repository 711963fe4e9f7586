"""Our convolution and packed delta rule behind the recurrent layers of hybrid models, whose own code still runs.

Where examples share a row, the model is given their bounds under transformers' name for them, `BOUNDS`.
"""

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.nn.recurrent import by_example, causal_convolution
from lowprec.patching.kinds import Forward
from lowprec.patching.patch import Patch, names_used, patch_of, stock_forward, with_names
from lowprec.patching.probe import same, sample

BOUNDS = "cu_seq_lens_q"
_CONVOLUTION, _DELTA_RULE = "causal_conv1d_forward", "torch_chunk_gated_delta_rule"
_ACTIVATIONS = {None: lambda x: x, "silu": torch.nn.functional.silu, "swish": torch.nn.functional.silu}


def _lengths(bounds: Tensor | None, rows: int, tokens: int) -> list[int]:
    return [tokens] * rows if bounds is None else [end - start for start, end in itertools.pairwise(bounds.tolist())]


def _convolution(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Takes the layer, its input [rows, channels, tokens], the cache and the layer's number."""
    if len(args) != 4 or args[2] is not None or kwargs.get("activation") not in _ACTIVATIONS:
        return stock(*args, **kwargs)
    layer, x = args[0], args[1].transpose(1, 2)
    lengths = _lengths(kwargs.get(BOUNDS), *x.shape[:2])
    out = causal_convolution(x.flatten(0, 1), layer.weight[:, 0], layer.bias, lengths)
    return _ACTIVATIONS[kwargs.get("activation")](out).to(x.dtype).view(x.shape).transpose(1, 2)


def _delta_rule(stock: Callable[..., Any], *args: Tensor, g: Tensor, beta: Tensor, **kwargs: Any) -> Any:
    """The stock rule computes in fp32, but takes a row for one example."""
    bounds = kwargs.pop("cu_seqlens", None)
    if bounds is None or kwargs.get("initial_state") is not None or kwargs.get("output_final_state"):
        return stock(*args, g=g, beta=beta, cu_seqlens=bounds, **kwargs)

    def rule(*batch: Tensor) -> Tensor:
        return stock(*batch[:-2], g=batch[-2], beta=batch[-1], **kwargs)[0]

    inputs = [each.flatten(0, 1) for each in (*args, g, beta)]
    return by_example(rule, inputs, _lengths(bounds, *g.shape[:2])).unflatten(0, g.shape[:2]), None


def is_recurrent(module: nn.Module) -> bool:
    return _CONVOLUTION in names_used(type(module))


def takes_bounds(model: nn.Module) -> bool:
    return any(patch.function is _recurrent for patch in map(patch_of, model.modules()) if patch)


@functools.cache
def _packed_forward(kind: Any) -> Forward | None:
    """A copy of the class's `forward` that finds our functions under the stock ones' names; None if they differ."""
    stock = stock_forward(kind).__globals__
    ours = {_CONVOLUTION: functools.partial(_convolution, stock[_CONVOLUTION])}
    if _DELTA_RULE in names_used(kind):
        ours[_DELTA_RULE] = functools.partial(_delta_rule, stock[_DELTA_RULE])
    layer = types.SimpleNamespace(weight=sample(7, 3).sin()[:, None], bias=sample(7, 7)[0], kernel_size=(3,))
    for activation in (None, "silu"):
        arguments = layer, sample(2, 7, 5), None, 0
        try:
            expected = stock[_CONVOLUTION](*arguments, activation=activation)
        except (TypeError, RuntimeError, AttributeError):  # another signature or layout
            return None
        if not same(expected, ours[_CONVOLUTION](*arguments, activation=activation)):
            return None
    return with_names(stock_forward(kind), ours)


def _recurrent(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # The copy lacks the class's decorators, which accept the cache under its older names.
    is_renamed = any(name in kwargs for name in ("past_key_values", "cache_params"))
    packed = None if is_renamed else _packed_forward(type(module))  # type: ignore[arg-type]
    return (packed or type(module).forward)(module, *args, **kwargs)


def recurrent_forward(module: nn.Module) -> Forward | None:
    convolutions = [child for child in module.children() if isinstance(child, nn.Conv1d)]
    plain = all(each.groups == each.in_channels and each.dilation == (1,) for each in convolutions)
    return Patch(_recurrent, module) if plain and _packed_forward(type(module)) else None  # type: ignore[arg-type]
