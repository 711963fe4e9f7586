"""A weight matrix, dense or in blocks, and the two things that layers do with one: multiply and look up."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowprec.kernels.blocks import decode
from lowprec.kernels.dispatch import wide
from lowprec.kernels.joint import JointWeights
from lowprec.kernels.matmul import matmul
from lowprec.kernels.memory import empty
from lowprec.nn.int8 import Int8
from lowprec.optim.rows import sparse_rows


@dataclass(frozen=True)
class Matrix:
    data: Tensor  # a row for each output: values, or the bytes of `format`
    format: str | None = None
    latent: Tensor | None = None  # the values that the blocks were rounded from, which take their gradient
    int8: Int8 = Int8()

    @property
    def trained(self) -> Tensor | None:
        return self.latent if self.format else self.data

    def project(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ matrix.T + bias`. A `bias` of the result's whole shape is added before the one rounding."""
        if bias is not None and bias.ndim > 1:
            bias = _as_rows(bias)
        blocks = self.data if self.format else None
        out = _Project.apply(_as_rows(x), self.trained, bias, blocks, self.format, self.int8, *self.panels_for(x))
        return out if x.ndim == 2 else out.view(*x.shape[:-1], len(self.data))

    def panels(self, backward: bool) -> Tensor | None:
        """For `matmul`, if this matrix is packed once."""
        if self.int8.panels is None or torch.compiler.is_compiling():
            return None
        return self.int8.packed(JointWeights([self.data], [self.format]), backward)

    def panels_for(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Those of the forward product, and of the backward one if `x` will need it."""
        needs_backward = x.requires_grad and torch.is_grad_enabled()
        return self.panels(backward=False), self.panels(backward=True) if needs_backward else None

    def split(self, count: int) -> list["Matrix"]:
        """That many equal runs of rows."""
        latents = [None] * count if self.latent is None else self.latent.chunk(count)
        return [
            replace(self, data=data, latent=latent)
            for data, latent in zip(self.data.chunk(count), latents, strict=True)
        ]

    def lookup(self, ids: Tensor, dtype: torch.dtype, padding: int | None = None) -> Tensor:
        """Rows by index. Their gradient is summed in fp32; torch's CPU sum in 16 bits stalls on frequent tokens."""
        return _Lookup.apply(ids, self.trained, self, dtype, padding)


def _as_rows(x: Tensor) -> Tensor:
    """Unlike `reshape(-1, ...)`, this also takes empty tensors."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _product(a: Tensor, b: Tensor, int8: bool, format: str | None = None, panels: Tensor | None = None) -> Tensor:
    # Grad mode is on in a backward pass only when a gradient of the gradient is wanted.
    if torch.is_grad_enabled():
        return Matrix(b, format).project(a)
    return matmul(a, b, None, format, None, 1.0, int8, panels)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        values: Tensor,
        bias: Tensor | None,
        blocks: Tensor | None,
        format: str | None,
        int8: Int8,
        panels: Tensor | None,
        backward_panels: Tensor | None,
    ) -> Tensor:
        weight = values if blocks is None else blocks
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.format, ctx.whole_bias = format, bias is not None and bias.ndim == 2
        ctx.flipped = values is not None and values.stride(0) == 1
        ctx.int8, ctx.panels = int8.backward, backward_panels
        return matmul(x, weight, bias, format, None, 1.0, int8.forward, panels)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x = for_weight = for_bias = None
        if ctx.needs_input_grad[0]:
            for_x = _product(grad, weight.T, ctx.int8, ctx.format, ctx.panels)
        if ctx.needs_input_grad[1]:  # in the weight's own layout, which spares autograd a transposing copy
            for_weight = _product(x.T, grad.T, ctx.int8).T if ctx.flipped else _product(grad.T, x.T, ctx.int8)
        if ctx.needs_input_grad[2]:
            for_bias = grad if ctx.whole_bias else grad.sum(0)  # which torch accumulates in fp32
        return for_x, for_weight, for_bias, None, None, None, None, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, _: Tensor | None, matrix: Matrix, dtype: torch.dtype, padding: int | None
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.rows, ctx.padding = len(matrix.data), padding
        found = torch.nn.functional.embedding(ids, matrix.data)
        return decode(found, matrix.format, dtype) if matrix.format else found

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dense = empty(grad, (ctx.rows, grad.shape[-1])).zero_()
        return None, _add_rows(dense, ctx.saved_tensors[0], grad, ctx.padding), None, None, None


class TiedLookup(torch.autograd.Function):
    """Gives rows of `weight`, and an alias of it for the head, into whose gradient the rows' is added in place.

    A gradient for each would double the largest tensor of a step.
    """

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        ctx.padding = padding
        return torch.nn.functional.embedding(ids, weight), weight.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, from_head: Tensor) -> tuple[Tensor | None, ...]:
        return None, _add_rows(from_head, ctx.saved_tensors[0], grad, ctx.padding), None


class _SparseLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding = weight.shape, padding
        return torch.nn.functional.embedding(ids, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, sums = _row_sums(ctx.saved_tensors[0], grad, ctx.padding)
        return sparse_rows(rows, sums.to(grad.dtype), ctx.shape), None, None


def sparse_lookup(weight: Tensor, ids: Tensor, padding: int | None = None) -> Tensor:
    """As `Matrix.lookup`, with a sparse gradient."""
    return _SparseLookup.apply(weight, ids, padding)


def _row_sums(ids: Tensor, grad: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
    """The distinct ids, and the gradient of each in fp32."""
    rows, slots = ids.flatten().long().unique(return_inverse=True)
    parts = _as_rows(wide(grad))
    sums = parts.new_zeros(len(rows), parts.shape[1]).index_add_(0, slots, parts)
    if padding is not None:
        sums[rows == padding] = 0
    return rows, sums


def _add_rows(total: Tensor, ids: Tensor, grad: Tensor, padding: int | None) -> Tensor:
    rows, sums = _row_sums(ids, grad, padding)
    return total.index_copy_(0, rows, sums.add_(total[rows]).to(total.dtype))
