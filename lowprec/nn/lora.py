"""A low-rank update beside any frozen linear layer."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lowprec.kernels import low_rank
from lowprec.kernels.blocks import decode
from lowprec.kernels.convert import convert
from lowprec.nn.int8 import Int8
from lowprec.nn.joint import Projection, precomputed
from lowprec.nn.matrix import Matrix


def adapted(
    base: Matrix, down: Matrix, up: Matrix, x: Tensor, bias: Tensor | None = None, *, scale: float, dropout: float
) -> Tensor:
    """`x @ base.T + bias + scale * dropout(x) @ down.T @ up.T`"""
    is_frozen = not any(part is not None and part.requires_grad for part in (base.trained, bias))
    if is_frozen and not dropout and low_rank.has_kernel(x, down.data):
        return _Adapted.apply(
            x, down.data, up.data, base.data, base.format, bias, scale, base.int8, *base.panels_for(x)
        )
    dropped = torch.nn.functional.dropout(x, dropout) if dropout else x
    update = up.project(down.project(dropped) * scale, bias)
    # Joined inside the matmul: added to a rounded output, a young adapter's update would be lost.
    return base.project(x, update)


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        down: Tensor,
        up: Tensor,
        weight: Tensor,
        format: str | None,
        bias: Tensor | None,
        scale: float,
        int8: Int8,
        panels: Tensor | None,
        backward_panels: Tensor | None,
    ) -> Tensor:
        out, low = low_rank.adapted_matmul(x, weight, format, down, up, bias, scale, int8.forward, panels)
        ctx.save_for_backward(x, weight if ctx.needs_input_grad[0] else None, down, up, low)
        ctx.format, ctx.scale, ctx.int8, ctx.panels = format, scale, int8.backward, backward_panels
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, low = ctx.saved_tensors
        for_x, for_down, for_up = low_rank.adapted_matmul_backward(
            grad, x, weight, ctx.format, down, up, low, ctx.scale, ctx.int8, ctx.panels
        )
        return None if weight is None else for_x, for_down, for_up, None, None, None, None, None, None, None


class LoraLinear(nn.Module):
    """A layer with an update beside it. `matrix_of` reads the base's weight, whatever its kind."""

    def __init__(
        self, base: Any, matrix_of: Callable[[Any], Matrix], down: Tensor, up: Tensor, scale: float, dropout: float
    ) -> None:
        super().__init__()
        self.base_layer, self.matrix_of, self.scale, self.dropout = base, matrix_of, scale, dropout
        self.down, self.up = nn.Parameter(down), nn.Parameter(up)
        self.merged: str | None = None  # the rounding, while it computes as if it were merged

    @property
    def weight(self) -> Tensor:
        """The base's values. A model that multiplies by them itself passes the update by, as it does under PEFT."""
        base = self.matrix_of(self.base_layer)
        return decode(base.data, base.format, self.up.dtype) if base.format else self.base_layer.weight

    def merged_weight(self) -> Tensor:
        base = self.matrix_of(self.base_layer)
        values = decode(base.data, base.format, torch.float32) if base.format else base.data.float()
        exact = torch.addmm(values, self.up.float(), self.down.float(), alpha=self.scale)
        return convert(exact, self.up.dtype, rounding=self.merged or "nearest", seed=0)

    @property
    def bias(self) -> Tensor | None:
        return self.base_layer.bias

    def projection(self) -> Projection | None:
        """This layer as a joint product takes it, unless it is merged or drops inputs."""
        if self.merged or (self.dropout and self.training):
            return None
        return Projection(self.matrix_of(self.base_layer), self.bias, self.down, self.up, self.scale)

    def forward(self, x: Tensor) -> Tensor:
        if (output := precomputed(self, x)) is not None:
            return output
        if self.merged:
            return Matrix(self.merged_weight()).project(x, self.bias)
        matrices = self.matrix_of(self.base_layer), Matrix(self.down), Matrix(self.up)
        dropout = self.dropout if self.training else 0.0
        return adapted(*matrices, x, self.base_layer.bias, scale=self.scale, dropout=dropout)


@contextlib.contextmanager
def as_merged(model: nn.Module, rounding: str) -> Iterator[None]:
    """Let the model compute as it will once each update is merged into its weight, and that is rounded."""
    layers = [module for module in model.modules() if isinstance(module, LoraLinear)]
    for layer in layers:
        layer.merged = rounding
    try:
        yield
    finally:
        for layer in layers:
            layer.merged = None
