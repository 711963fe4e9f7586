"""The 16-bit linear layer."""

import torch
from torch import Tensor

from lowprec.nn.matrix import Matrix

__all__ = ["linear"]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, on lowprec's matmul for bf16 and fp16 on a CPU and on torch's otherwise."""
    return linear_of(x, Matrix(weight), bias)


def linear_of(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    weight = matrix.data
    if x.is_cpu and weight.ndim == 2 and x.dtype != torch.float64 and (bias is None or bias.shape == weight.shape[:1]):
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        if x.dtype in (torch.bfloat16, torch.float16):
            return Matrix(weight, int8=matrix.int8).project(x, bias)
    return torch.nn.functional.linear(x, weight, bias)
