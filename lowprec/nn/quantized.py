"""Layers that compute with a weight on a block format's grid: frozen (QLoRA) or trained through it (QAT)."""

import torch
from torch import Tensor, nn

from lowprec.nn.matrix import Matrix
from lowprec.quant import quantize


class OnGrid(nn.Module):
    """`weight` is either frozen uint8 blocks, a row for each output, or trained values that are rounded for use.

    Blocks are a parameter because FSDP does not shard buffers.
    """

    def __init__(self, weight: nn.Parameter, format: str, transposed: bool = False) -> None:
        super().__init__()
        self.weight, self.format, self.transposed = weight, format, transposed
        self.rounded: Tensor | None = None  # whoever changes `weight` resets it

    def matrix(self) -> Matrix:
        if self.weight.dtype == torch.uint8:
            return Matrix(self.weight, self.format)
        values = self.weight.T if self.transposed else self.weight
        if self.rounded is None:
            self.rounded = quantize(values.detach(), self.format).data
        return Matrix(self.rounded, self.format, values)


class QuantizedLinear(OnGrid):
    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, format: str, transposed: bool) -> None:
        super().__init__(weight, format, transposed)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix().project(x, self.bias)


class QuantizedEmbedding(OnGrid):
    def __init__(
        self, weight: nn.Parameter, format: str, dtype: torch.dtype, scale: float, padding: int | None
    ) -> None:
        super().__init__(weight, format)
        self.dtype, self.scale, self.padding = dtype, scale, padding

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.matrix().lookup(ids, self.dtype, self.padding)
        return rows if self.scale == 1 else rows * self.scale
