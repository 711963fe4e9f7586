"""Counter-based random bits: a pure function of a key and an element's index, the same on every backend.

`Counter` in cpu/src/dtypes.h computes the same bits. Resumed runs depend on them, so they never change.
"""

import enum
import operator

import torch
from torch import Tensor

_MASK32, _MASK64 = 2**32 - 1, 2**64 - 1


class Stream(enum.IntEnum):
    """What the bits are for. Bits used for two of these would leave some elements stuck."""

    WEIGHT = 0  # from which kernels/adamw.py derives a stream for each moment
    GRADIENT = 3
    DROPOUT = 4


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


def _signed(number: int) -> int:
    """The int32 with the same low 32 bits."""
    return (number + 2**31) % 2**32 - 2**31


def _mixed(x: Tensor, shift: int) -> Tensor:
    """`x ^= x >> shift`, as for an unsigned `x`."""
    return x.bitwise_xor_((x >> shift).bitwise_and_(_MASK32 >> shift))


def _hash(key: int, low: Tensor, high: Tensor | int) -> Tensor:
    """From the halves of each index. It computes in int32, which wraps as the kernels' uint32 does."""
    from_high = high * _signed(0x9E3779B9) + _signed(key >> 32)
    x = _mixed(low + _signed(key), 16).mul_(0x21F0AAAD)
    x += _signed(from_high) if isinstance(from_high, int) else from_high
    return _mixed(_mixed(x, 15).mul_(0x735A2D97), 15)


def random_bits(key: int, index: Tensor) -> Tensor:
    """32 bits for each int64 element index, as int64."""
    return _hash(key, index.int(), (index >> 32).int()).long() & _MASK32


def bits_like(x: Tensor, key: int, offset: int) -> Tensor:
    """The same bits as int32 for `x`, whose first element has index `offset` in its whole tensor."""
    count = x.numel()
    if count < 2**31 and offset >> 32 == (offset + count) >> 32:  # as nearly always, so nothing needs int64
        low = torch.arange(count, dtype=torch.int32, device=x.device).add_(_signed(offset))
        return _hash(key, low, offset >> 32).view(x.shape)
    return random_bits(key, torch.arange(offset, offset + count, device=x.device)).int().view(x.shape)


def uniform(bits: Tensor) -> Tensor:
    """From 0 up to 1, by the top 24 of 32 bits."""
    return (bits >> 8).bitwise_and_(2**24 - 1).float().mul_(2.0**-24)
