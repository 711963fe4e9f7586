"""The plain-torch definition of each rounding. The compiled kernels match it bit for bit."""

import torch
from torch import Tensor

from lowprec.kernels.random import uniform
from lowprec.precision.kinds import kind_of

ROUNDINGS = ("nearest", "stochastic", "nearest_away")  # in the order of the enum in cpu/src/dtypes.h
REFERENCE_CHUNK = 1 << 20
_MOST_CHUNK_FACTOR = 8  # AdamW holds about 60 bytes for each element


def reference_chunk(device: torch.device) -> int:
    """References work on this many elements at a time, which bounds their temporaries."""
    return REFERENCE_CHUNK * min(_MOST_CHUNK_FACTOR, kind_of(device).chunk_factor)


def round_to(x: Tensor, dtype: torch.dtype, rounding: str, bits: Tensor | None = None) -> Tensor:
    """Round fp32 `x` to `dtype`. Stochastic rounding takes `bits`, from `random_bits`."""
    if rounding == "nearest" or dtype not in (torch.bfloat16, torch.float16):
        return x.to(dtype)
    if rounding != "stochastic":
        bits = None
    return _to_bf16(x, bits) if dtype == torch.bfloat16 else _to_fp16(x, bits)


def _to_bf16(x: Tensor, bits: Tensor | None) -> Tensor:
    increment: Tensor | int = 0x8000
    if bits is not None:
        increment = torch.where(x.abs() > torch.finfo(torch.bfloat16).max, 0x8000, (bits >> 16) & 0xFFFF).int()
    rounded = ((x.view(torch.int32) + increment) & -0x10000).view(torch.float32)
    return torch.where(x.isnan(), x, rounded).bfloat16()


def _to_fp16(x: Tensor, bits: Tensor | None) -> Tensor:
    # Count in units of fp16's last place, which is fixed below 2^-14, so subnormals round like the rest.
    largest = torch.finfo(torch.float16).max
    magnitude = x.abs()
    unit = ((magnitude.view(torch.int32) & 0x7F800000).clamp(min=113 << 23) - (10 << 23)).view(torch.float32)
    units = magnitude / unit
    below = units.floor()
    up = units - below >= 0.5 if bits is None else uniform(bits) < units - below
    return torch.where(magnitude < largest, ((below + up) * unit).copysign(x), x).half()
