"""A layer's experts, where their matrices are blocks or have adapters."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lowprec.kernels.dispatch import wide
from lowprec.nn.int8 import Int8
from lowprec.nn.lora import adapted
from lowprec.nn.matrix import Matrix
from lowprec.nn.quantized import QuantizedLayer

STACKS = ("gate_up_proj", "down_proj")  # transformers' names for the two tensors [experts, outputs, inputs]
Projection = Callable[[Tensor], Tensor]


class DenseStack(nn.Module):
    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def matrix(self) -> Matrix:
        return Matrix(self.weight.flatten(0, 1), int8=Int8.of(self))


class Stack(nn.Module):
    """A matrix for each of `count` experts, which `stacked` holds one above another."""

    def __init__(self, stacked: DenseStack | QuantizedLayer, count: int) -> None:
        super().__init__()
        self.stacked, self.count = stacked, count

    def projections(self) -> Sequence[Projection]:
        return [matrix.project for matrix in self.stacked.matrix().split(self.count)]


class LoraStack(Stack):
    """Each expert has an update of its own. Their `down` lie one above another, and so do their `up`."""

    def __init__(self, base: Stack, down: Tensor, up: Tensor, scale: float, dropout: float) -> None:
        super().__init__(base.stacked, base.count)
        self.down, self.up, self.scale, self.dropout = nn.Parameter(down), nn.Parameter(up), scale, dropout

    def projections(self) -> Sequence[Projection]:
        parts = (matrix.split(self.count) for matrix in (self.stacked.matrix(), Matrix(self.down), Matrix(self.up)))
        dropout = self.dropout if self.training else 0.0
        return [functools.partial(adapted, *own, scale=self.scale, dropout=dropout) for own in zip(*parts, strict=True)]


class Experts(nn.Module):
    """Takes the place of transformers' module, and is called as that is."""

    def __init__(self, gate_up_proj: Stack, down_proj: Stack, act_fn: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj, self.act_fn = gate_up_proj, down_proj, act_fn

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Each row of `hidden_states` goes through the experts in its row of `top_k_index`, by those weights."""
        choices = top_k_index.flatten()
        order = choices.argsort(stable=True)
        counts = choices.bincount(minlength=self.down_proj.count).tolist()
        # Copies first and then a permutation, so that a token's gradient is summed in one fixed order.
        inputs = hidden_states.repeat_interleave(top_k_index.shape[1], dim=0).index_select(0, order)
        inner = _each(self.gate_up_proj.projections(), inputs, counts)
        gate, up = inner.chunk(2, dim=-1)
        outputs = _each(self.down_proj.projections(), self.act_fn(gate) * up, counts)
        by_token = outputs.index_select(0, order.argsort()).unflatten(0, top_k_index.shape)
        return (wide(by_token) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _each(projections: Sequence[Projection], rows: Tensor, counts: list[int]) -> Tensor:
    parts = zip(projections, rows.split(counts), strict=True)
    return torch.cat([project(part) for project, part in parts if len(part)])
