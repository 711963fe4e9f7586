"""Hold the block types that our kernels lack in the smallest of our formats that keeps their values.

Most are a scale for each group times small whole levels, which a format with more bits holds exactly, unless fp16 must
round a tiny scale. The others have offsets or levels that none of ours can state. Q8_0 rounds those about as little as
bf16 would.
"""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from lowprec.formats import FORMATS, Fit
from lowprec.formats.base import Field, read_fields
from lowprec.formats.q5_k import Q5_K
from lowprec.formats.q6_k import Q6_K
from lowprec.quant.blocks import row_chunks

_Q5_K_MIDDLE = 16  # the code that is to stand for 0. As a power of two, it makes an offset that fp16 holds exactly.


def _fp16(blocks: Tensor, start: int) -> Tensor:
    return blocks[..., start : start + 2].contiguous().view(torch.float16).float()


def _as_q6_k(factor: Tensor, multiples: Tensor) -> Fit:
    """For levels from -32 to 31. `multiples` has one for each group of 16 or of 32."""
    multiples = multiples.repeat_interleave(Q6_K().groups // multiples.shape[-1], dim=-1)
    return Q6_K().fit_of(multiples.unsqueeze(-2), factor.half().float())


def _as_q5_k(factor: Tensor, multiples: Tensor) -> Fit:
    """For levels from -16 to 15."""
    factor = factor.half().float()
    return Q5_K().fit_of(torch.stack([multiples, multiples], dim=-2), torch.cat([factor, -_Q5_K_MIDDLE * factor], -1))


def _q3_k(blocks: Tensor) -> Fit:
    multiples = read_fields((Field(start=96, bits=4, run=8), Field(start=104, bits=2, run=4)), blocks, 16) - 32
    return _as_q6_k(_fp16(blocks, 108), multiples)


def _iq3_s(blocks: Tensor) -> Fit:
    """Its levels are the odd numbers up to 15."""
    return _as_q5_k(_fp16(blocks, 0), 2 * Field(start=106, bits=4, run=1).read(blocks, 8) + 1)


def _iq3_xxs(blocks: Tensor) -> Fit:
    """Its levels are even numbers up to 62, of a quarter of its factor."""
    return _as_q6_k(_fp16(blocks, 0) / 2, 2 * (blocks[..., 69::4] >> 4) + 1)


def _iq1_s(blocks: Tensor) -> Fit:
    """Its levels are -1, 0 and 1, moved by an eighth."""
    return _as_q5_k(_fp16(blocks, 0) / 8, 2 * ((blocks[..., 35::2] >> 4) & 7) + 1)


def _iq1_m(blocks: Tensor) -> Fit:
    """IQ1_S's levels. Four 16-bit words each hold four scales of three bits, and a quarter of the factor's bits."""
    words = blocks[..., 48::2].int() | (blocks[..., 49::2].int() << 8)
    bits = ((words >> 12) << torch.tensor([0, 4, 8, 12])).sum(-1, keepdim=True)
    scales = (words[..., None] >> torch.tensor([0, 3, 6, 9])) & 7
    return _as_q6_k(bits.to(torch.int16).view(torch.float16).float() / 8, 2 * scales.flatten(-2) + 1)


def _mxfp4(blocks: Tensor) -> Fit:
    """Its levels, doubled, are whole numbers up to 12."""
    return Fit(torch.exp2(blocks[..., :1].float() - 128).half().float())


def _ternary(blocks: Tensor) -> Fit:
    return Fit(_fp16(blocks, blocks.shape[-1] - 2).repeat_interleave(8, dim=-2))


class Repacking(NamedTuple):
    format: str
    fit: Callable[[Tensor], Fit] | None = None  # from the file's blocks [rows, blocks, bytes]; None rounds afresh


REPACKED = {
    "q3_k": Repacking("q6_k", _q3_k),
    "iq3_s": Repacking("q5_k", _iq3_s),
    "iq3_xxs": Repacking("q6_k", _iq3_xxs),
    "iq1_s": Repacking("q5_k", _iq1_s),
    "iq1_m": Repacking("q6_k", _iq1_m),
    "mxfp4": Repacking("q5_0", _mxfp4),
    "tq1_0": Repacking("q4_0", _ternary),
    "tq2_0": Repacking("q4_0", _ternary),
    **dict.fromkeys(("q2_k", "iq2_xxs", "iq2_xs", "iq2_s", "nvfp4"), Repacking("q8_0")),
}


def held_as(stored: str) -> str:
    """The format in memory of a matrix that a file has in the type `stored`."""
    return REPACKED[stored].format if stored in REPACKED else stored


def repack(data: np.ndarray, stored: gguf.GGMLQuantizationType) -> Tensor:
    """The bytes [rows, row_bytes] of a matrix in the format that it is `held_as`."""
    repacking = REPACKED[stored.name.lower()]
    format, (block, block_bytes) = FORMATS[repacking.format], gguf.GGML_QUANT_SIZES[stored]
    width = data.shape[1] // block_bytes * block
    out = torch.empty(len(data), format.row_bytes(width), dtype=torch.uint8)
    for rows in row_chunks((len(data), width), out.device):
        groups = torch.from_numpy(gguf.dequantize(data[rows], stored)).unflatten(1, (-1, format.group))
        blocks = torch.from_numpy(data[rows]).unflatten(1, (-1, block_bytes))
        fit = repacking.fit(blocks) if repacking.fit else format.fit(groups)
        out[rows] = format.pack(fit, format.nearest(groups, fit))
    return out
