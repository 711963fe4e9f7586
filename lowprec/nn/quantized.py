"""Layers that compute with a quantized weight: frozen (QLoRA), or trained through its rounding (QAT)."""

from typing import Any

import torch
from torch import Tensor, nn

from lowprec.formats import block_format
from lowprec.kernels.blocks import block_dots
from lowprec.nn.int8 import Int8
from lowprec.nn.matrix import Matrix
from lowprec.quant.rtn import quantize_unchecked


class QuantizedLayer(nn.Module):
    """`weight` is either frozen uint8 blocks, a row for each output, or trained values that are rounded for use.

    Blocks are a parameter because FSDP does not shard buffers.
    """

    def __init__(self, weight: nn.Parameter, format: str, transposed: bool = False) -> None:
        super().__init__()
        self.weight, self.format, self.transposed = weight, format, transposed
        self.rounded: Tensor | None = None  # whoever changes `weight` resets it

    def matrix(self) -> Matrix:
        if self.weight.dtype == torch.uint8:
            return Matrix(self.weight, self.format, int8=Int8.of(self))
        values = self.weight.T if self.transposed else self.weight.flatten(0, -2)
        if self.rounded is None:
            self.rounded = quantize_unchecked(values.detach(), self.format).data  # a NaN shows in the loss
        return Matrix(self.rounded, self.format, values, Int8.of(self))


class QuantizedLinear(QuantizedLayer):
    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, format: str, transposed: bool) -> None:
        super().__init__(weight, format, transposed)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix().project(x, self.bias)


class RescaledLinear(QuantizedLinear):
    """Frozen codes whose scales are trained: each block is multiplied by `exp(gain)`."""

    def __init__(self, frozen: QuantizedLinear, dtype: torch.dtype) -> None:
        super().__init__(frozen.weight, frozen.bias, frozen.format, frozen.transposed)
        self.dtype, self._factors = dtype, block_format(self.format).read_factors(self.weight).clone()
        self.gain = nn.Parameter(torch.zeros_like(self._factors[..., 0], dtype=torch.float32))

    def matrix(self) -> Matrix:
        if self.rounded is None:
            self.rounded = self._rescale(self.weight.data, 1.0)
        return Matrix(self.rounded, self.format, _ThroughScales.apply(self.gain, self.rounded, self.format, self.dtype))

    def blocks_at(self, share: float) -> Tensor:
        """A copy of the blocks, with `share` of each gain applied."""
        return self._rescale(self.weight.data.clone(), share)

    def _rescale(self, blocks: Tensor, share: float) -> Tensor:
        gains = (share * self.gain.detach()).exp()
        block_format(self.format).write_factors(blocks, self._factors * gains[..., None])
        return blocks


class _ThroughScales(torch.autograd.Function):
    """Stands for the blocks' values without holding them, and passes their gradient on to the gains."""

    @staticmethod
    def forward(ctx: Any, gain: Tensor, blocks: Tensor, format: str, dtype: torch.dtype) -> Tensor:
        ctx.blocks, ctx.format = blocks, format
        return gain.new_zeros((), dtype=dtype).expand(len(gain), gain.shape[1] * block_format(format).block)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return block_dots(ctx.blocks, grad, ctx.format), None, None, None


class QuantizedEmbedding(QuantizedLayer):
    def __init__(
        self, weight: nn.Parameter, format: str, dtype: torch.dtype, scale: float, padding: int | None
    ) -> None:
        super().__init__(weight, format)
        self.dtype, self.scale, self.padding = dtype, scale, padding

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.matrix().lookup(ids, self.dtype, self.padding)
        return rows if self.scale == 1 else rows * self.scale
