"""`compute_dtype=int8`: whether it gains anything here, and which layers take it."""

import torch
from torch import nn

from lowprec.kernels.dispatch import active_library
from lowprec.kernels.joint import panel_bytes
from lowprec.kernels.matmul import exact_requested
from lowprec.nn.experts import DenseStack
from lowprec.nn.int8 import Int8
from lowprec.nn.quantized import QuantizedLayer
from lowprec.notices import notice_once
from lowprec.patching.kinds import is_linear
from lowprec.precision import dtype_support


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if (support := dtype_support("int8", device)).level != "native":
        return support.reason
    if dtype.itemsize != 2:
        return "it needs weights in bf16 or fp16"
    if exact_requested():
        return "LOWPREC_MATMUL is exact"
    if not ((library := active_library()) and library.has_dot_products):
        return "the kernel set in use has no int8 instructions for this CPU"
    return None


def gains_from_int8(device: torch.device, dtype: torch.dtype) -> bool:
    """If not, a notice says why."""
    if obstacle := _obstacle(device, dtype):
        notice_once(f"compute_dtype=int8 is not used, since {obstacle}.")
    return obstacle is None


def _is_frozen_and_dense(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and not module.weight.requires_grad


def packed_bytes(model: nn.Module) -> int:
    """The most that `packs_once` keeps."""
    shapes = [module.get_parameter("weight").shape for module in model.modules() if _is_frozen_and_dense(module)]
    return sum(panel_bytes(rows, depth) + panel_bytes(depth, rows) for rows, depth in shapes)


def use_int8(model: nn.Module, packs_once: bool = False) -> None:
    """With `packs_once`, frozen dense weights are kept rounded, in two more bytes each."""
    values = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    if not values:
        return
    largest = max(values, key=torch.Tensor.numel)
    if gains_from_int8(largest.device, largest.dtype):
        for module in model.modules():
            if isinstance(module, QuantizedLayer | DenseStack) or is_linear(module):
                Int8.turn_on(module, packs_once and _is_frozen_and_dense(module))
