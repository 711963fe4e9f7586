"""The byte layouts of GGUF's Q8_0, Q4_0 and IQ4_NL: an fp16 scale, then 32 codes that index the format's levels."""

import functools

import torch
from torch import Tensor

from lowprec.kernels import gpu
from lowprec.kernels.cpu.library import FORMAT_CODES
from lowprec.kernels.dispatch import library_for, require

BLOCK = 32
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18, "iq4_nl": 18}
IQ4_NL_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@functools.cache
def _iq4_nl_levels(device: torch.device) -> Tensor:
    return torch.tensor(IQ4_NL_LEVELS, dtype=torch.float32, device=device)


def levels(codes: Tensor, format: str) -> Tensor:
    """The fp32 values that int8 `codes` stand for, before scaling."""
    if format == "iq4_nl":
        return _iq4_nl_levels(codes.device)[codes.int()]
    return (codes - 8 if format == "q4_0" else codes).float()


def encode(scales: Tensor, codes: Tensor, format: str) -> Tensor:
    """Pack scales [rows, blocks, 1] and int8 codes [rows, blocks, 32] into uint8 [rows, row_bytes]."""
    body = codes.view(torch.uint8)
    if format != "q8_0":
        body = body[..., : BLOCK // 2] | (body[..., BLOCK // 2 :] << 4)
    head = scales.half().flatten().view(torch.uint8).view(*codes.shape[:-1], 2)
    return torch.cat([head, body], dim=-1).flatten(-2)


def _split(data: Tensor, format: str) -> Tensor:
    return data.unflatten(-1, (data.shape[-1] // BLOCK_BYTES[format], BLOCK_BYTES[format]))


def block_scales(data: Tensor, format: str) -> Tensor:
    """The fp16 scales [rows, blocks, 1] of uint8 [rows, row_bytes]."""
    return _split(data, format)[..., :2].contiguous().view(torch.float16)


def with_scales(data: Tensor, scales: Tensor, format: str) -> Tensor:
    """`data`, after rounding `scales` [rows, blocks] into it in place."""
    _split(data, format).view(torch.float16)[..., 0] = scales
    return data


def block_dots(data: Tensor, x: Tensor, format: str) -> Tensor:
    """Each block's dot product with the same place of `x` [rows, columns], as fp32 [rows, blocks]."""
    rows, blocks, _ = _split(data, format).shape
    require(x.shape == (rows, blocks * BLOCK) and x.device == data.device, "x must have the matrix's shape")
    if library := library_for(x):
        out = x.new_empty(rows, blocks, dtype=torch.float32)
        library.call("block_dots", data.contiguous(), FORMAT_CODES[format], x.contiguous(), x.dtype, out.numel(), out)
        return out
    return decode(data, format).mul_(x).unflatten(1, (blocks, BLOCK)).sum(-1)


def decode(data: Tensor, format: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values [rows, columns] of uint8 [rows, row_bytes]: exact in fp32, then rounded once to `dtype`."""
    if gpu.serves(data.new_empty(0, dtype=dtype)):
        from lowprec.kernels.gpu.blocks import decode as launch

        return launch(data, format, dtype)
    scales, body = block_scales(data, format).float(), _split(data, format)[..., 2:]
    if format != "q8_0":
        body = torch.cat([body & 15, body >> 4], dim=-1)
    return levels(body.view(torch.int8), format).mul_(scales).flatten(-2).to(dtype)
