"""The kinds of module that have a kernel. Each `*_forward` gives a module's new `forward`, or None if it differs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowprec.kernels.dispatch import has_kernels
from lowprec.kernels.layers import activate
from lowprec.nn import fused
from lowprec.nn.experts import DenseStack
from lowprec.nn.functional import linear, linear_of
from lowprec.nn.int8 import Int8
from lowprec.nn.joint import Projection, can_join, precomputed, project_jointly
from lowprec.nn.lora import LoraLinear
from lowprec.nn.matrix import Matrix, TiedLookup
from lowprec.nn.quantized import QuantizedLayer
from lowprec.patching.patch import Patch, patch_of
from lowprec.patching.probe import first_match, run_stock, same, sample

Forward = Callable[..., Any]


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer that stores a row for each input."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_linear(module: nn.Module) -> bool:
    if is_transposed(module) or type(module).forward is nn.Linear.forward:
        return True
    if not isinstance(module, nn.Linear) or next(module.children(), None) is not None:
        return False
    x, weight, bias = sample(1, 7, 8), sample(8, 8), sample(7, 8)[3]
    return same(run_stock(module, x, weight=weight, bias=bias), F.linear(x, weight, bias))


def matrix_of(module: Any) -> Matrix:
    """The weight of a linear layer of any kind."""
    if isinstance(module, QuantizedLayer | DenseStack):
        return module.matrix()
    return Matrix(module.weight.T if is_transposed(module) else module.weight, int8=Int8.of(module))


def _linear(module: Any, input: Tensor) -> Tensor:
    if (output := precomputed(module, input)) is not None:
        return output
    return linear_of(input, matrix_of(module), module.bias)


def linear_forward(module: nn.Module) -> Forward | None:
    return Patch(_linear, module) if is_linear(module) else None


def has_hooks(layer: nn.Module) -> bool:
    """A hook may read or change a layer's input or weight, so such a layer is always called by itself."""
    own = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return any(own) or bool(nn.modules.module._has_any_global_hook())


def _projection_of(layer: Any) -> Projection | None:
    """None if the layer may do more than multiply."""
    if has_hooks(layer):
        return None
    if isinstance(layer, LoraLinear):
        return layer.projection()
    patch = patch_of(layer)
    return Projection(matrix_of(layer), layer.bias) if patch and patch.function is _linear else None


def joint_outputs(layers: Sequence[nn.Module], x: Tensor) -> Sequence[Tensor] | None:
    """What each layer gives for `x`, from one product. None if they cannot share one."""
    if not x.is_cpu or torch.compiler.is_compiling():
        return None
    projections = [projection for projection in map(_projection_of, layers) if projection]
    return project_jointly(projections, x) if len(projections) == len(layers) and can_join(projections, x) else None


def apply_each(layers: Sequence[nn.Module], x: Tensor) -> Sequence[Tensor]:
    return joint_outputs(layers, x) or [layer(x) for layer in layers]


def embedding_scale(module: nn.Module) -> float | None:
    """The constant by which an embedding multiplies its rows, or None if it is no plain lookup."""
    if not isinstance(module, nn.Embedding) or module.max_norm or module.scale_grad_by_freq or module.sparse:
        return None
    table, ids = sample(7, 8), torch.tensor([[3, 1, 6, 1]], device="cpu")
    stock = run_stock(module, ids, weight=table, padding_idx=None)
    if stock is None or stock.shape != (1, 4, 8):
        return None
    scale = float(stock[0, 0, 0] / table[3, 0])
    return scale if same(stock, table[ids] * scale) else None


def _embedding(module: Any, scale: float, input: Tensor) -> Tensor:
    weight = module.weight
    if not (weight.is_cpu and weight.requires_grad and weight.element_size() == 2):
        return type(module).forward(module, input)
    if (aliases := getattr(module, "aliases_for_head", None)) is None:
        rows = Matrix(weight).lookup(input, weight.dtype, module.padding_idx)
    else:
        rows, alias = TiedLookup.apply(input, weight, module.padding_idx)
        aliases.append(alias)
    return rows if scale == 1 else rows * weight.new_tensor(scale)


def embedding_forward(module: nn.Module) -> Forward | None:
    scale = embedding_scale(module)
    return None if scale is None else Patch(_embedding, module, scale)


def is_rms_norm(module: nn.Module) -> bool:
    return "RMSNorm" in type(module).__name__


def _epsilon(norm: Any) -> Any:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else getattr(norm, "eps", None)


def _rms_norm(module: Any, offset: float, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or x.dtype != module.weight.dtype or not has_kernels(x):
        return type(module).forward(module, x, *args, **kwargs)
    return fused.rms_norm(x, module.weight, _epsilon(module), offset)


def norm_settings(module: Any, x: Tensor) -> tuple[Tensor, float, float] | None:
    """The weight, epsilon and offset of a norm that would run `x` through our kernel."""
    patch = patch_of(module)
    if patch is None or patch.function is not _rms_norm or x.dtype != module.weight.dtype:
        return None
    return module.weight, _epsilon(module), patch.settings[0]


def rms_norm_forward(module: Any) -> Forward | None:
    eps = _epsilon(module)
    if [(name, p.ndim) for name, p in module.named_parameters()] != [("weight", 1)] or not isinstance(eps, float):
        return None
    x = sample(1, 7, len(module.weight))
    weight = x[0, 3].flip(0)
    stock, normal = run_stock(module, x, weight=weight), F.rms_norm(x, weight.shape, eps=eps)
    offset = first_match(stock, (0.0, 1.0), lambda offset: normal * (offset + weight))  # Gemma stores weight - 1
    return None if offset is None else Patch(_rms_norm, module, offset)


def is_gated_mlp(module: nn.Module) -> bool:
    names = dict(module.named_children()).keys()
    return "down_proj" in names and ({"gate_proj", "up_proj"} <= names or "gate_up_proj" in names)


def _gate_and_up(module: Any, x: Tensor) -> Sequence[Tensor]:
    if hasattr(module, "gate_up_proj"):
        return module.gate_up_proj(x).chunk(2, -1)
    return apply_each((module.gate_proj, module.up_proj), x)


def _kind_of(step: Any) -> Any:
    return type(step) if isinstance(step, nn.Module) else step


def _gated_mlp(module: Any, gelu: bool, probed: tuple[tuple[str, Any], ...], *args: Any, **kwargs: Any) -> Tensor:
    """`probed` has the activation, and any other step between the projections, that the kernel stands for."""
    replaced = any(_kind_of(getattr(module, name)) is not kind for name, kind in probed)
    if replaced or len(args) != 1 or kwargs or not has_kernels(args[0]):
        return type(module).forward(module, *args, **kwargs)
    gate, up = _gate_and_up(module, args[0])
    return module.down_proj(fused.gated(gate, up, gelu) if gate.dtype == up.dtype else activate(gate, gelu) * up)


def gated_mlp_forward(module: nn.Module) -> Forward | None:
    projections: dict[str, Callable[[Tensor], Tensor]] = {
        "gate_proj": lambda x: x,
        "up_proj": lambda x: x.flip(-1),
        "gate_up_proj": lambda x: torch.cat([x, x.flip(-1)], -1),
        "down_proj": lambda x: x.roll(1, -1),
    }
    others = [child for name, child in module.named_children() if name not in projections]
    # Dropout among them would be idle now, and so unseen, if the model is in eval mode.
    if any(isinstance(child, nn.Dropout) and child.p or list(child.parameters()) for child in others):
        return None
    x = sample(1, 7, 16)
    stock = run_stock(module, x, **projections)
    gelu = first_match(stock, (False, True), lambda gelu: (activate(x, gelu) * x.flip(-1)).roll(1, -1))
    steps = {name: step for name, step in (vars(module) | dict(module.named_children())).items() if callable(step)}
    probed = tuple((name, _kind_of(step)) for name, step in steps.items() if name not in projections)
    return None if gelu is None else Patch(_gated_mlp, module, gelu, probed)


def _grouped_mm(x: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """Consecutive rows of `x`, up to each of `offs`, times one matrix each. Rows past the last give zeros."""
    *parts, rest = x.tensor_split(offs.tolist())
    products = [linear(part, weight) for part, weight in zip(parts, weights.mT.unbind(), strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), weights.shape[-1])])


class _Reroute(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {name: value for name, value in (kwargs or {}).items() if value is not None}
        if function is F.linear and given.keys() <= {"bias"}:
            return linear(*args, **given)
        grouped = function is torch._grouped_mm and given.keys() == {"offs"}
        if grouped and [x.ndim for x in args] == [2, 3] and args[0].is_cpu:
            return _grouped_mm(*args, **given)
        return function(*args, **(kwargs or {}))


def _rerouted(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _Reroute():
        return type(module).forward(module, *args, **kwargs)


def has_bare_matrices(module: nn.Module) -> bool:
    """Fused experts and their routers multiply by parameters of their own."""
    own = any(parameter.ndim >= 2 for parameter in module.parameters(recurse=False))
    return own and not isinstance(
        module,
        nn.Embedding | nn.EmbeddingBag | nn.modules.conv._ConvNd | nn.RNNBase | nn.MultiheadAttention | QuantizedLayer,
    )


def rerouted_forward(module: nn.Module) -> Forward:
    """The stock code, with its `F.linear` and grouped matmuls sent to ours."""
    return Patch(_rerouted, module)
