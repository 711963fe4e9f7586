"""Counter-based random bits: a pure function of a key and an element's index, the same on every backend.

`Counter` in cpu/src/dtypes.h computes the same bits. Resumed runs depend on them, so they never change.
"""

import enum
import operator

import torch
from torch import Tensor

_MASK32, _MASK64 = 2**32 - 1, 2**64 - 1


class Stream(enum.IntEnum):
    """What the bits round. Bits used for two of these would leave some elements stuck."""

    WEIGHT = 0  # from which kernels/adamw.py derives a stream for each moment
    GRADIENT = 3


def draw_seed() -> int:
    """A seed from torch's CPU generator, so that `torch.manual_seed` governs it."""
    return int(torch.randint(2**62, (), device="cpu"))


def make_key(seed: int, step: int = 0, tensor: int = 0, stream: int = Stream.WEIGHT) -> int:
    """A signed 64-bit key. Each part is absorbed by a round of SplitMix64."""
    key = 0
    for part in (seed, step, tensor, stream):
        key = ((key ^ operator.index(part)) + 0x9E3779B97F4A7C15) & _MASK64
        key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _MASK64
        key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _MASK64
        key ^= key >> 31
    return key - 2**64 if key >> 63 else key


def random_bits(key: int, index: Tensor) -> Tensor:
    """32 bits for each int64 element index, as int64."""
    x = (index + (key & _MASK32)) & _MASK32
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _MASK32
    x = (x + (index >> 32) * 0x9E3779B9 + ((key >> 32) & _MASK32)) & _MASK32
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _MASK32
    return x ^ (x >> 15)


def bits_like(x: Tensor, key: int, offset: int) -> Tensor:
    """The bits for `x`, whose first element has index `offset` in its whole tensor."""
    return random_bits(key, torch.arange(offset, offset + x.numel(), device=x.device)).view(x.shape)


def uniform(bits: Tensor) -> Tensor:
    return (bits >> 8).float() * 2.0**-24
