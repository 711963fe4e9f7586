"""Build the transformers model of a source."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.models.skeleton import Layout
from lowprec.models.source import ModelSource
from lowprec.models.weights import dense, read_weights
from lowprec.quant import Blocks, dequantize, quantize


def empty_model(source: ModelSource, dtype: torch.dtype) -> Any:
    """The model in eval mode, with its parameters on the meta device and its buffers real."""
    model = source.skeleton(dtype)
    model.generation_config = copy.deepcopy(source.generation_config)
    return model


def load_model(source: ModelSource, device: torch.device | str, dtype: torch.dtype) -> Any:
    """The stock transformers model in eval mode, with any adapter merged. Each weight is cast as it is read."""
    model = empty_model(source, dtype)
    empty = model.state_dict(keep_vars=True)
    for name, weight in read_weights(source):
        value: Tensor = dense(source, name, weight).to(device, empty[name].dtype)
        if isinstance(empty[name], nn.Parameter):
            value = nn.Parameter(value, empty[name].requires_grad)
        for alias in source.layout.aliases[name]:
            module, _, attribute = alias.rpartition(".")
            setattr(model.get_submodule(module), attribute, value)
    return model.to(device)


@torch.no_grad()
def replace_weights(model: Any, layout: Layout, read: Callable[[str], Tensor | Blocks]) -> None:
    """Overwrite a loaded model's tensors in place. Those that it holds as blocks are rounded to their formats."""
    held = model.state_dict(keep_vars=True)
    for name in layout.shapes:
        weight = read(name)
        rows = dequantize(weight) if isinstance(weight, Blocks) else layout.by_output(name, weight)
        if held[name].dtype == torch.uint8:
            format = model.get_submodule(name.removesuffix(".weight")).format
            held[name].copy_(quantize(rows.to(held[name].device), format).data)
        else:
            held[name].copy_(layout.as_stored(name, rows))
