"""Rows times one of several matrices, as typed edges and nodes need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowprec.graph.operands import alike
from lowprec.graph.structure import integers
from lowprec.kernels.dispatch import require
from lowprec.kernels.graph_mm import segment_products
from lowprec.kernels.sparse import check_range, offsets_of


def segment_mm(a: Tensor, b: Tensor, lengths: Tensor | Sequence[int]) -> Tensor:
    """Consecutive rows of `a`, `lengths[r]` at a time, times `b[r]`. `lengths` may stay on the CPU, as DGL's does."""
    a, b = _matrices("segment_mm", a, b)
    lengths = integers("lengths", lengths)
    require(len(lengths) == len(b), f"b has {len(b)} matrices, but there are {len(lengths)} lengths")
    return _Products.apply(a, b, offsets_of(lengths, len(a)).to(a.device))


def gather_mm(a: Tensor, b: Tensor, *, idx_b: Tensor | Sequence[int]) -> Tensor:
    """Row i of `a` times `b[idx_b[i]]`."""
    a, b = _matrices("gather_mm", a, b)
    index = integers("idx_b", idx_b, a.device)
    require(len(index) == len(a), f"a has {len(a)} rows, but idx_b has {len(index)}")
    check_range("idx_b", index, len(b))
    order = index.argsort(stable=True)
    back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    offsets = offsets_of(index.bincount(minlength=len(b)), len(a))
    return _Permute.apply(_Products.apply(_Permute.apply(a, order, back), b, offsets), back, order)


def _matrices(what: str, a: Tensor, b: Tensor) -> list[Tensor]:
    both = alike(what, a, b)
    fits = a.ndim == 2 and b.ndim == 3 and a.shape[1] == b.shape[1]
    require(fits, f"{what} takes a of (rows, K) and b of (matrices, K, N), not {tuple(a.shape)} and {tuple(b.shape)}")
    return both


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, offsets)
        return segment_products(a, b, offsets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, offsets = ctx.saved_tensors
        for_a = segment_products(grad, b.mT, offsets) if ctx.needs_input_grad[0] else None
        return for_a, segment_products(a, grad, offsets) if ctx.needs_input_grad[1] else None, None


class _Permute(torch.autograd.Function):
    """Its gradient is a gather too, where `index_select`'s would be a scatter with 16-bit atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        return x.index_select(0, order)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.saved_tensors[0]), None, None
