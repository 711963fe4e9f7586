"""An encoder's attention, as in kernels/bidirectional.py, without ever storing the scores.

A program takes one head of a block of consecutive tokens, which may be of several texts. Seeing is mutual, so a
token's span gives both the keys that it sees and the queries that see it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.gpu.dtypes import LOWEST, run
from lowprec.kernels.gpu.encoder_layers import drop
from lowprec.kernels.gpu.layers import _read, _write

_BLOCK = 32
_VARYING = ["tokens", "reach", "key"]


@triton.jit
def _block(spans, tokens, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's tokens, and the run of tokens that any of them sees."""
    first = tl.program_id(0) * BLOCK
    last = tl.minimum(first + BLOCK, tokens) - 1
    return first + tl.arange(0, BLOCK), tl.load(spans + 2 * first), tl.load(spans + 2 * last + 1)


@triton.jit
def _slots(token):  # type: ignore[no-untyped-def]
    """The places of this program's head of those tokens, in a tensor [tokens, heads]."""
    return token.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _get(x, token, tokens, width, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    column = tl.arange(0, COLUMNS)[None, :]
    return _read(x + _slots(token)[:, None] * width + column, (token[:, None] < tokens) & (column < width))


@triton.jit
def _put(x, rows, token, tokens, width, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    column = tl.arange(0, COLUMNS)[None, :]
    _write(x, _slots(token)[:, None] * width + column, rows, (token[:, None] < tokens) & (column < width))


@triton.jit
def _scores(q, k, asking, asked, spans, bias, buckets, tokens, bucket_count, reach, scale, PRECISION: tl.constexpr):  # type: ignore[no-untyped-def]
    """For queries `asking` and keys `asked`: the scores, which are seen, and the indices of their random bits."""
    low, high = tl.load(spans + 2 * asking, asking < tokens, 0), tl.load(spans + 2 * asking + 1, asking < tokens, 0)
    seen = (asked[None, :] >= low[:, None]) & (asked[None, :] < high[:, None])
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * scale
    if bias is not None:
        bucket = tl.load(buckets + reach + asked[None, :] - asking[:, None], seen, 0)
        scores += tl.load(bias + tl.program_id(1) * bucket_count + bucket)
    return tl.where(seen, scores, LOWEST), seen, (_slots(asking)[:, None] << 32) + asked[None, :]


@triton.jit(do_not_specialize=_VARYING)
def bidirectional_kernel(  # type: ignore[no-untyped-def]
    out, log_sums, means, grad, queries, keys, values, spans, bias, buckets,
    tokens, width, bucket_count, reach, scale, rate, key,
    DROPS: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With `grad`, it gives in place of the result each softmax's log sum, and the result's product with `grad`."""
    own, start, end = _block(spans, tokens, BLOCK)
    q = _get(queries, own, tokens, width, COLUMNS)
    peak, mass = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)  # mass is over exp(peak)
    total = tl.zeros((BLOCK, COLUMNS), tl.float32)
    for first in range(start, end, BLOCK):
        other = first + tl.arange(0, BLOCK)
        k, v = _get(keys, other, tokens, width, COLUMNS), _get(values, other, tokens, width, COLUMNS)
        scores, seen, index = _scores(
            q, k, own, other, spans, bias, buckets, tokens, bucket_count, reach, scale, PRECISION
        )
        higher = tl.maximum(peak, tl.max(scores, 1))
        kept, weights = tl.exp(peak - higher), tl.where(seen, tl.exp(scores - higher[:, None]), 0.0)
        peak, mass = higher, mass * kept + tl.sum(weights, 1)
        total = total * kept[:, None] + tl.dot(drop(weights, index, rate, key, DROPS), v, input_precision=PRECISION)
    mass = tl.where(own < tokens, mass, 1.0)
    result = total / mass[:, None]
    if grad is None:
        _put(out, result, own, tokens, width, COLUMNS)
    else:
        tl.store(log_sums + _slots(own), peak + tl.log(mass), own < tokens)
        tl.store(means + _slots(own), tl.sum(result * _get(grad, own, tokens, width, COLUMNS), 1), own < tokens)


@triton.jit(do_not_specialize=_VARYING)
def bidirectional_backward_kernel(  # type: ignore[no-untyped-def]
    out, for_values, bias_sums, log_sums, means, grad, queries, keys, values, spans, bias, buckets,
    tokens, width, bucket_count, reach, scale, rate, key,
    DROPS: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr, BUCKETS: tl.constexpr,
):  # fmt: skip
    """`out` takes the gradient of the block's queries, or with `for_values` that of its keys."""
    own, start, end = _block(spans, tokens, BLOCK)
    total, value_total = tl.zeros((BLOCK, COLUMNS), tl.float32), tl.zeros((BLOCK, COLUMNS), tl.float32)
    each_bucket, bias_total = tl.arange(0, BUCKETS), tl.zeros((BUCKETS,), tl.float32)
    for first in range(start, end, BLOCK):
        if for_values is None:
            asking, asked = own, first + tl.arange(0, BLOCK)
        else:
            asking, asked = first + tl.arange(0, BLOCK), own
        q, upstream = _get(queries, asking, tokens, width, COLUMNS), _get(grad, asking, tokens, width, COLUMNS)
        k, v = _get(keys, asked, tokens, width, COLUMNS), _get(values, asked, tokens, width, COLUMNS)
        scores, seen, index = _scores(
            q, k, asking, asked, spans, bias, buckets, tokens, bucket_count, reach, scale, PRECISION
        )
        weights = tl.where(seen, tl.exp(scores - tl.load(log_sums + _slots(asking), asking < tokens, 0)[:, None]), 0.0)
        for_weights = drop(tl.dot(upstream, tl.trans(v), input_precision=PRECISION), index, rate, key, DROPS)
        for_scores = weights * (for_weights - tl.load(means + _slots(asking), asking < tokens, 0)[:, None])
        if for_values is None:
            total += tl.dot(for_scores, k, input_precision=PRECISION)
        else:
            total += tl.dot(tl.trans(for_scores), q, input_precision=PRECISION)
            value_total += tl.dot(tl.trans(drop(weights, index, rate, key, DROPS)), upstream, input_precision=PRECISION)
        if bias_sums is not None:
            bucket = tl.load(buckets + reach + asked[None, :] - asking[:, None], seen, 0)
            for one in range(0, bucket_count):
                bias_total += tl.where(each_bucket == one, tl.sum(tl.where(bucket == one, for_scores, 0.0)), 0.0)
    _put(out, total * scale, own, tokens, width, COLUMNS)
    if for_values is not None:
        _put(for_values, value_total, own, tokens, width, COLUMNS)
    if bias_sums is not None:
        place = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * bucket_count
        tl.store(bias_sums + place + each_bucket, bias_total, each_bucket < bucket_count)


def _launch(kernel: Any, first: tuple[Tensor | None, ...], problem: tuple[Any, ...], **constants: int) -> None:
    query, key, value, spans, bias, buckets, rate, random_key = problem
    tokens, heads, width = query.shape
    sizes = (0, 0) if bias is None else (bias.shape[1], len(buckets) // 2)
    tensors = *first, query, key, value, spans, bias, buckets
    # Triton's default is TF32 where a GPU has it, which holds 16-bit values exactly.
    precision = "ieee" if query.dtype == torch.float32 else None
    settings = {"DROPS": rate > 0, "PRECISION": precision, "COLUMNS": max(16, triton.next_power_of_2(width))}
    grid = triton.cdiv(tokens, _BLOCK), heads
    run(
        kernel,
        grid,
        *tensors,
        tokens,
        width,
        *sizes,
        width**-0.5,
        rate,
        random_key,
        BLOCK=_BLOCK,
        **settings,
        **constants,
    )


def forward(*problem: Any) -> Tensor:
    """Of the query, key, value, spans, bias, buckets, dropout rate and random key."""
    out = problem[0].new_empty(problem[0].shape)
    _launch(bidirectional_kernel, (out, None, None, None), problem)
    return out


def backward(grad: Tensor, *problem: Any) -> list[Tensor]:
    for_query, for_key, for_value = grads = [grad.new_empty(grad.shape) for _ in range(3)]
    saved = *(grad.new_empty(grad.shape[:2], dtype=torch.float32) for _ in range(2)), grad
    bias, sums, buckets = problem[4], None, 1
    if bias is not None:
        sums, buckets = (
            bias.new_empty(triton.cdiv(len(grad), _BLOCK), *bias.shape),
            triton.next_power_of_2(bias.shape[1]),
        )
    _launch(bidirectional_kernel, (for_query, *saved), problem)
    _launch(bidirectional_backward_kernel, (for_query, None, sums, *saved), problem, BUCKETS=buckets)
    _launch(bidirectional_backward_kernel, (for_key, for_value, None, *saved), problem, BUCKETS=1)
    return grads if sums is None else [*grads, sums.sum(0)]
