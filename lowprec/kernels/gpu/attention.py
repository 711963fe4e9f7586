"""Attention of each sequence's newest token to its cache, reading only the positions that it sees."""

import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.gpu.dtypes import LOWEST, narrow, run, soft_cap, widen

_TILE = 8192  # values of keys that a program takes at once
_WARPS = 8


@triton.jit
def newest_attention_kernel(  # type: ignore[no-untyped-def]
    out, query, keys, values, positions, heads, group, capacity, width, window, scale, cap,
    CAPPED: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program is one head of one sequence. Each of a tile's rows keeps a softmax of its own until the end."""
    head, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    asked = widen(tl.load(query + head * width + column, column < width, 0))
    end = tl.load(positions + head // heads).to(tl.int32) + 1
    peak, mass = tl.full((KEYS, 1), LOWEST, tl.float32), tl.zeros((KEYS, 1), tl.float32)  # mass is over exp(peak)
    total = tl.zeros((KEYS, COLUMNS), tl.float32)
    for start in range(tl.maximum(end - window, 0), end, KEYS):
        position = (start + tl.arange(0, KEYS))[:, None]
        index, live = (head // group * capacity + position) * width + column, (position < end) & (column < width)
        key, value = widen(tl.load(keys + index, live, 0)), widen(tl.load(values + index, live, 0))
        score = tl.where(position < end, soft_cap(tl.sum(key * asked, 1)[:, None] * scale, cap, CAPPED), LOWEST)
        higher = tl.maximum(peak, score)
        kept, weight = tl.exp(peak - higher), tl.exp(score - higher)
        peak, mass, total = higher, mass * kept + weight, total * kept + value * weight
    share = tl.exp(peak - tl.max(peak))  # 0 for a row that saw no key
    result = tl.sum(total * share, 0)[None, :] / tl.sum(mass * share)
    tl.store(out + head * width + column, narrow(result, out, 0, 0), column < width)


def newest_attention(
    query: Tensor, keys: Tensor, values: Tensor, positions: Tensor, window: int, scale: float, cap: float
) -> Tensor:
    """`query` is [sequences, heads, width], and the cache [sequences, key heads, capacity, width].

    Each query sees its own position and those before it, or with a `window` only that many.
    """
    (sequences, heads, width), (_, key_heads, capacity, _) = query.shape, keys.shape
    out, columns = query.new_empty(query.shape), triton.next_power_of_2(width)
    tensors = (each.contiguous() for each in (query, keys, values, positions))
    numbers = heads, heads // key_heads, capacity, width, window or capacity, scale, cap
    constants = {"CAPPED": bool(cap), "KEYS": _TILE // columns, "COLUMNS": columns, "num_warps": _WARPS}
    run(newest_attention_kernel, (sequences * heads,), out, *tensors, *numbers, **constants)
    return out
