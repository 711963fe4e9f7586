"""Fused rowwise sparse Adagrad, and the rules for indices and lengths."""

import math
import threading

import torch
from torch import Tensor

from lowprec.kernels import gpu
from lowprec.kernels.cpu.library import DTYPE_CODES
from lowprec.kernels.dispatch import library_for, op, require
from lowprec.kernels.random import random_bits
from lowprec.kernels.rounding import REFERENCE_CHUNK, round_to

_INTEGERS = (torch.int64, torch.int32)


class _Refusal(threading.local):
    """The compiled kernel's verdict. Making and reading a tensor for each call would slow a small batch."""

    def __init__(self) -> None:
        self.flag = torch.zeros(1, dtype=torch.bool, device="cpu")
        self.value = self.flag.numpy().data


_REFUSAL = _Refusal()


def check_settings(lr: float, eps: float, rounding: str) -> None:
    if not (0 <= lr < math.inf and 0 <= eps < math.inf):
        raise ValueError(f"lr and eps must be finite numbers, at least 0, not {lr} and {eps}")
    if rounding not in ("stochastic", "nearest"):
        raise ValueError(f"rounding must be stochastic or nearest, not {rounding!r}")


def as_indices(name: str, x: Tensor, device: torch.device) -> Tensor:
    """`x` as the contiguous int64 vector that kernels take."""
    if x.dtype not in _INTEGERS or x.ndim != 1 or x.device != device:
        raise ValueError(
            f"{name} must be a vector of int32 or int64 on {device}, not {tuple(x.shape)} {x.dtype} on {x.device}"
        )
    return (x if x.dtype == torch.int64 else x.long()).contiguous()


def check_range(name: str, indices: Tensor, count: int) -> None:
    for extreme in map(int, torch.aminmax(indices) if len(indices) else ()):
        if not 0 <= extreme < count:
            raise IndexError(f"{name} holds {extreme}, but must be at least 0 and below {count}")


def offsets_of(lengths: Tensor, total: int) -> Tensor:
    """Where each segment starts, and the last one ends."""
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    require(bool(((lengths >= 0) & (lengths <= total)).all()), f"Each of lengths must be from 0 to {total}")
    require(int(offsets[-1]) == total, f"lengths add up to {int(offsets[-1])}, not to {total}")
    return offsets


def rowwise_adagrad(
    weight: Tensor,
    state: Tensor,
    grad: Tensor,
    indices: Tensor | None,
    lengths: Tensor | None,
    scales: Tensor | None,
    stochastic: bool,
    key: int,
    first_row: int,
    lr: float,
    eps: float,
    grad_scale: float,
) -> None:
    """Apply row b of `grad`, times `grad_scale` and each lookup's fp32 `scales`, to each index of bag b in turn.

    With no `lengths` each bag has one index, and with no `indices` bag b's is b. The table starts at `first_row`
    of a sharded whole.
    """
    _check(weight, state, grad, indices, scales)
    device, (rows, width) = weight.device, weight.shape
    indices = None if indices is None else as_indices("indices", indices, device)
    lengths = None if lengths is None else as_indices("lengths", lengths, device)
    bags, count = grad.shape[0], rows if indices is None else indices.shape[0]
    if bags != (count if lengths is None else lengths.shape[0]):
        raise ValueError(f"grad needs a row for each bag, but has {bags}")
    grad, triton = grad.contiguous(), gpu.serves(weight)
    if not triton and (library := library_for(weight)):
        table, batch = (weight, weight.dtype, rows, width, state), (grad, grad.dtype, bags, indices, count, lengths)
        library.call(
            "rowwise_adagrad", *table, *batch, scales, stochastic, key, first_row, _REFUSAL.flag, lr, eps, grad_scale
        )
        if not _REFUSAL.value[0]:  # else the checks below name the cause
            torch.autograd.graph.increment_version((weight, state))
            return
    positions = torch.arange(count, device=device)
    indices = positions if indices is None else indices
    check_range("indices", indices, rows)
    bag = positions if lengths is None else torch.repeat_interleave(offsets_of(lengths, count).diff())
    if count == 0 or width == 0:
        return
    # One hash a lookup, times an odd number for each column: every element's bits are uniform, at a tenth of the cost.
    random = random_bits(key, indices + first_row + (0 if lengths is None else positions << 32))
    multipliers = random_bits(~key, torch.arange(width, device=device)) | 1
    ordered, order = indices.sort(stable=True)
    repeats = ordered.unique_consecutive(return_counts=True)[1]
    scales = state.new_ones(count) if scales is None else scales
    if triton:
        from lowprec.kernels.gpu.sparse import apply_in_order
    apply = apply_in_order if triton else _reference
    with torch.no_grad():
        lookups = (ordered, bag[order], scales[order], random[order])
        apply(weight, state, grad, lookups, offsets_of(repeats, count), multipliers, stochastic, lr, eps, grad_scale)


# Eager callers skip the dispatcher, which costs as much as a small batch does.
rowwise_adagrad_op = op(fake=lambda *_: None, mutates=("weight", "state"))(rowwise_adagrad)


def _check(weight: Tensor, state: Tensor, grad: Tensor, indices: Tensor | None, scales: Tensor | None) -> None:
    if weight.dtype not in DTYPE_CODES or weight.ndim != 2 or not weight.is_contiguous():
        raise ValueError("weight must be a contiguous matrix of float16, bfloat16 or float32")
    rows, width = weight.shape
    if state.dtype != torch.float32 or state.shape != (rows,) or not state.is_contiguous():
        raise ValueError(f"state must be {rows} contiguous float32 values, not {tuple(state.shape)} {state.dtype}")
    if grad.dtype not in (weight.dtype, torch.float32) or grad.shape[1:] != (width,):
        raise ValueError(
            f"grad must be {width} wide, in float32 or the table's dtype, not {tuple(grad.shape)} {grad.dtype}"
        )
    if not weight.device == state.device == grad.device:
        raise ValueError(f"weight, state and grad are on {weight.device}, {state.device} and {grad.device}")
    if scales is not None:
        fits = indices is not None and scales.shape == indices.shape and scales.is_contiguous()
        require(fits and (scales.dtype, scales.device) == (state.dtype, state.device), "Each index needs an fp32 scale")


def _reference(
    weight: Tensor,
    state: Tensor,
    grad: Tensor,
    lookups: tuple[Tensor, Tensor, Tensor, Tensor],
    runs: Tensor,
    multipliers: Tensor,
    stochastic: bool,
    lr: float,
    eps: float,
    grad_scale: float,
) -> None:
    """`lookups` are sorted by row, and `runs` bounds each row's. All rows take their first, then their second."""
    turn, ends = runs[:-1], runs[1:]
    while len(turn):
        for part in turn.split(max(1, REFERENCE_CHUNK // weight.shape[1])):
            row, bag, scale, random = (column[part] for column in lookups)
            g = grad[bag].float() * grad_scale
            state[row] += g.square().mean(1) * scale * scale
            root = state[row].sqrt() + eps
            exact = weight[row].float() + g * torch.where(root == 0, 0, -lr * scale / root)[:, None]
            bits = (random[:, None] * multipliers) & 0xFFFFFFFF
            weight[row] = round_to(exact, weight.dtype, "stochastic" if stochastic else "nearest", bits)
        more = turn + 1 < ends
        turn, ends = turn[more] + 1, ends[more]
