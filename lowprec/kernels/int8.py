"""The int8 matmul in plain torch, which defines it. docs/kernels.md gives its error."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.kernels.dispatch import wide

ROTATION = 64  # values along the depth that are mixed
BLOCK = 192  # values along the depth that share a scale


def rotation(like: Tensor) -> Tensor:
    """An orthogonal matrix that spreads an outlier evenly over 64 values.

    It is Hadamard's, with the signs of its rows changed so that it also spreads a constant, such as a channel's mean.
    """
    two = like.new_tensor([[1, 1], [1, -1]])
    eight = two.kron(two).kron(two)
    return eight.reshape(-1, 1) * eight.kron(eight) / 8


def rotated_and_rounded(x: Tensor) -> Tensor:
    """The values that an operand's int8 codes stand for. Both operands are rotated alike, which keeps their product."""
    padded = F.pad(wide(x), (0, -x.shape[1] % BLOCK))
    rotated = padded.unflatten(1, (padded.shape[1] // ROTATION, ROTATION)) @ rotation(padded)
    blocks = rotated.reshape(len(x), padded.shape[1] // BLOCK, BLOCK)
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    return (torch.where(scales > 0, blocks / scales, blocks).round() * scales).flatten(1)
