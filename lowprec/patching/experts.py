"""Recognise a layer's experts, by running them."""

from typing import Any

import torch
from torch import nn

from lowprec.nn.experts import STACKS, DenseStack, Experts, Stack
from lowprec.patching.probe import run_stock, same, sample


def is_experts(module: Any) -> bool:
    """Whether a stock module computes what `Experts` does, from the same two tensors."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters(recurse=False)}
    if tuple(shapes) != STACKS or not callable(getattr(module, "act_fn", None)) or len(list(module.parameters())) != 2:
        return False
    up, down = shapes.values()
    if len(down) != 3 or up != (down[0], 2 * down[2], down[1]):
        return False
    stacks = {"gate_up_proj": sample(3, 16, 12).sin(), "down_proj": sample(3, 12, 8).cos()}
    x, weights = sample(7, 12), sample(7, 2).cos()
    choices = torch.tensor([[0, 1], [2, 0], [1, 2], [2, 1], [0, 2], [1, 0], [2, 0]], device="cpu")
    gate, lifted = torch.einsum("tkoi,ti->tko", stacks["gate_up_proj"][choices], x).chunk(2, dim=-1)
    try:
        inner = module.act_fn(gate) * lifted
    except TypeError:  # an activation that takes both halves
        return False
    expected = torch.einsum("tkoi,tki,tk->to", stacks["down_proj"][choices], inner, weights)
    return same(run_stock(module, x, choices, weights, **stacks, num_experts=3, hidden_dim=12), expected)


def our_experts(module: Any) -> Experts:
    """What `is_experts` admits, as a module whose matrices can be rounded and adapted."""
    weights: list[nn.Parameter] = [getattr(module, name) for name in STACKS]
    up, down = (Stack(DenseStack(weight), len(weight)) for weight in weights)
    return Experts(up, down, module.act_fn)
