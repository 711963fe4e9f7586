"""The fused update as a function."""

import torch
from torch import Tensor

from lowprec.kernels.random import draw_seed, make_key
from lowprec.kernels.sparse import check_settings, rowwise_adagrad, rowwise_adagrad_op


def rowwise_adagrad_(
    weight: Tensor,
    state: Tensor,
    grad: Tensor,
    indices: Tensor,
    lengths: Tensor,
    *,
    lr: float,
    eps: float,
    rounding: str = "stochastic",
    seed: int | None = None,
    step: int = 0,
) -> None:
    """For each bag's gradient g, and each of its indices i in order, repeats included:

        state[i] += mean(g²);  weight[i] -= lr · g / (sqrt(state[i]) + eps)

    `lengths` cuts `indices` into bags. With a fixed `seed`, give each call a new `step`.
    """
    check_settings(lr, eps, rounding)
    stochastic = rounding == "stochastic"
    key = make_key(draw_seed() if seed is None else seed, step) if stochastic else 0
    update = rowwise_adagrad_op if torch.compiler.is_compiling() else rowwise_adagrad
    update(weight, state, grad, indices, lengths, None, stochastic, key, 0, float(lr), float(eps), 1.0)
