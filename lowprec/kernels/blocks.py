"""Decode a quantized matrix, or take its blocks' dot products, on whichever kernels serve its device."""

import torch
from torch import Tensor

from lowprec.formats import block_format
from lowprec.kernels import gpu
from lowprec.kernels.dispatch import library_for, require


def block_dots(data: Tensor, x: Tensor, format: str) -> Tensor:
    """Each block's dot product with the same place of `x` [rows, columns], as fp32 [rows, blocks]."""
    traits = block_format(format)
    rows, blocks, _ = traits.split(data).shape
    require(x.shape == (rows, blocks * traits.block) and x.device == data.device, "x must have the matrix's shape")
    if library := library_for(x):
        out = x.new_empty(rows, blocks, dtype=torch.float32)
        library.call("block_dots", data.contiguous(), traits.ggml_type, x.contiguous(), x.dtype, out.numel(), out)
        return out
    return decode(data, format).mul_(x).unflatten(1, (blocks, traits.block)).sum(-1)


def decode(data: Tensor, format: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values [rows, columns] of uint8 [rows, row_bytes]: in fp32, then rounded once to `dtype`."""
    if gpu.serves(data.new_empty(0, dtype=dtype)):
        from lowprec.kernels.gpu.blocks import decode as launch

        return launch(data, format, dtype)
    return block_format(format).decode(data).to(dtype)
