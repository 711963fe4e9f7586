"""A frozen matrix's product and its LoRA update together, on the CPU kernels.

The update is summed in fp32 and joins the product before its one rounding, so it never exists at full width.
"""

import math

import torch
from torch import Tensor

from lowprec.kernels.cpu.library import Argument, Library
from lowprec.kernels.dispatch import library_for, op, require, require_alike
from lowprec.kernels.matmul import check_operands, goes_to_onednn, method, operand, stored_shape
from lowprec.kernels.memory import empty

_HIGHEST_RANK = 32  # above it, the integer matmul repays its packing
RANK_UNIT = 8  # the kernels read whole multiples of it, of which the spare values are zeros


def has_kernel(x: Tensor, down: Tensor) -> bool:
    return x.element_size() == 2 and len(down) <= _HIGHEST_RANK and library_for(x) is not None


def _library(x: Tensor) -> Library:
    library = library_for(x)
    assert library
    return library


def _rows(x: Tensor) -> tuple[Argument, ...]:
    return x, x.dtype, math.prod(x.shape[:-1]), x.shape[-1]


def _lines(factor: Tensor, rank_axis: int) -> tuple[Argument, ...]:
    return factor, factor.shape[rank_axis], factor.stride(rank_axis), factor.stride(1 - rank_axis)


def _empty_low(x: Tensor, rank: int) -> Tensor:
    return x.new_empty(math.prod(x.shape[:-1]), rank + -rank % RANK_UNIT, dtype=torch.float32)


def narrow(x: Tensor, factor: Tensor, rank_axis: int, scale: float, out: Tensor | None = None) -> Tensor:
    """`scale` times the product of `x` and a factor, in fp32. `out` may be some columns of a wider matrix."""
    low = _empty_low(x, factor.shape[rank_axis]) if out is None else out
    _library(x).call("narrow", *_rows(x), *_lines(factor, rank_axis), low, low.stride(0), scale)
    return low


def outer(x: Tensor, low: Tensor, factor: Tensor, rank_axis: int) -> Tensor:
    """The gradient of a factor, in its own layout."""
    out = torch.empty_like(factor)
    _library(x).call("outer", *_rows(x), *_lines(out, rank_axis), low, low.stride(0))
    return out


def _updated(
    x: Tensor,
    weight: Tensor,
    format: str | None,
    bias: Tensor | None,
    low: Tensor,
    lines: tuple[Argument, ...],
    int8: bool,
    panels: Tensor | None,
) -> Tensor:
    """`x @ weight.T + low @ lines + bias`"""
    columns = stored_shape(weight, format)[0]
    out, by_onednn = empty(x, (*x.shape[:-1], columns)), goes_to_onednn(len(low), x.dtype, weight.dtype, int8=int8)
    base = (None, 0, 0, 0) if by_onednn else operand(weight, format)
    result = columns, out, bias, method(x.dtype, int8), panels
    _library(x).call("updated_matmul", *_rows(x), *base, *result, *lines, low, low.shape[1])
    if by_onednn:
        out.view(-1, columns).addmm_(x.view(len(low), -1), weight.T)
    return out


def _fake_forward(
    x: Tensor, weight: Tensor, format: str | None, down: Tensor, up: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return x.new_empty(*x.shape[:-1], len(up)), _empty_low(x, len(down))


@op(fake=_fake_forward)
def adapted_matmul(
    x: Tensor,
    weight: Tensor,
    format: str | None,
    down: Tensor,
    up: Tensor,
    bias: Tensor | None,
    scale: float,
    int8: bool,
    panels: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`x @ weight.T + low @ up.T + bias`, and that `low`: `scale * x @ down.T`."""
    check_operands(x, weight, format)
    require_alike("A LoRA update", x, down, up)
    columns, depth = stored_shape(weight, format)
    fits = down.shape[1] == depth and up.shape == (columns, len(down)) and (bias is None or bias.shape == (columns,))
    require(fits, "A LoRA update and a bias must fit the shape of their weight")
    x, bias = x.contiguous(), None if bias is None else bias.to(x).contiguous()
    low = narrow(x, down, 0, scale)
    return _updated(x, weight, format, bias, low, _lines(up, 1), int8, panels), low


def _fake_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, format: str | None, down: Tensor, up: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(0 if weight is None else x.shape), torch.empty_like(down), torch.empty_like(up)


@op(fake=_fake_backward)
def adapted_matmul_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    format: str | None,
    down: Tensor,
    up: Tensor,
    low: Tensor,
    scale: float,
    int8: bool,
    panels: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, `down` and `up`. With no `weight`, the first is left empty."""
    grad, x = grad.contiguous(), x.contiguous()
    for_low = narrow(grad, up, 1, scale)
    for_up = outer(grad, low, up, 1)
    for_x = (
        x.new_empty(0)
        if weight is None
        else _updated(grad, weight.T, format, None, for_low, _lines(down, 0), int8, panels)
    )
    return for_x, outer(x, for_low, down, 0), for_up
