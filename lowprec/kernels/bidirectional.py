"""An encoder's attention on texts that lie end to end: a token sees its whole text, or a window on either side.

Tensors are [tokens, heads, width]. A relative position bias is fp32 [heads, buckets], with int32 `buckets` that give
the bucket of each distance from query to key, from -reach to reach.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from lowprec.kernels import gpu
from lowprec.kernels.attention import Visibility
from lowprec.kernels.dispatch import library_for, op, require, require_alike, wide
from lowprec.kernels.encoder_layers import check_rate, dropped
from lowprec.kernels.memory import empty
from lowprec.kernels.random import random_bits


def _triton() -> Any:
    return importlib.import_module("lowprec.kernels.gpu.bidirectional")


def within_texts(lengths: Tensor, window: int | None = None) -> Visibility:
    """For texts of these lengths. With a `window`, a token sees only those at most that far away."""
    ends = lengths.cumsum(0)
    bounds = torch.stack([ends - lengths, ends], 1)
    spans = bounds.repeat_interleave(lengths, 0)
    if window is not None:
        own = torch.arange(len(spans), device="cpu")
        spans = torch.stack([spans[:, 0].maximum(own - window), spans[:, 1].minimum(own + window + 1)], 1)
    return Visibility(spans.int(), bounds.repeat(1, 2))


def reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    segments: Tensor,
    bias: Tensor | None,
    buckets: Tensor | None,
    rate: float,
    random_key: int,
) -> Tensor:
    """A text at a time, with torch's autograd."""
    (_, heads, width), parts = query.shape, []
    for start, end in segments[:, :2].tolist():
        q, k, v = (wide(x[start:end]).transpose(0, 1) for x in (query, key, value))
        index = torch.arange(start, end, device=query.device)
        scores = q @ k.mT * width**-0.5
        if bias is not None and buckets is not None:
            scores = scores + bias[:, buckets[len(buckets) // 2 + index - index[:, None]].long()]
        hidden = (index < spans[start:end, :1]) | (index >= spans[start:end, 1:])
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        if rate:
            rows = index * heads + torch.arange(heads, device=query.device)[:, None]
            weights = dropped(weights, random_bits(random_key, (rows[..., None] << 32) + index), rate)
        parts.append((weights @ v).transpose(0, 1))
    return torch.cat(parts).to(query.dtype)


def _checked(
    tensors: tuple[Tensor, ...], spans: Tensor, segments: Tensor, bias: Tensor | None, buckets: Tensor | None
) -> list[Tensor]:
    require_alike("attention", *tensors)
    tokens, heads, _ = shape = tensors[0].shape
    require(all(x.shape == shape for x in tensors), "The queries, keys and values must have one shape")
    require(spans.shape == (tokens, 2) and int(segments[-1, 1]) == tokens, "The mask was made for other texts")
    if bias is not None:
        longest = int((segments[:, 1] - segments[:, 0]).max())
        fits = bias.dtype == torch.float32 and bias.is_contiguous() and len(bias) == heads
        require(fits, "The position bias must be contiguous fp32, with a row for each head")
        reaches = buckets is not None and buckets.dtype == torch.int32 and len(buckets) >= 2 * longest - 1
        require(reaches, "The position bias needs an int32 bucket for each distance")
    return [x.contiguous() for x in tensors]


def _call(
    tensors: list[Tensor],
    spans: Tensor,
    segments: Tensor,
    bias: Tensor | None,
    buckets: Tensor | None,
    *rest: Tensor | float | None,
) -> None:
    query, library = tensors[0], library_for(tensors[0])
    if library is None:
        raise ValueError(f"No attention kernel for {query.dtype} on {query.device}; use the reference")
    _, heads, width = query.shape
    sizes = (0, 0) if bias is None or buckets is None else (bias.shape[1], len(buckets) // 2)
    problem: tuple[Any, ...] = *tensors, spans, segments, len(segments), query.dtype, heads, width, width**-0.5
    library.call("bidirectional_attention", *problem, bias, buckets, *sizes, *rest)


@op(fake=lambda query, *_: query.new_empty(query.shape))
def bidirectional_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    segments: Tensor,
    bias: Tensor | None,
    buckets: Tensor | None,
    rate: float,
    random_key: int,
) -> Tensor:
    """The compiled kernels. `spans` is on the queries' device, and `segments` on the CPU."""
    check_rate(rate)
    tensors = _checked((query, key, value), spans, segments, bias, buckets)
    if gpu.serves(query):
        return _triton().forward(*tensors, spans, bias, buckets, rate, random_key)
    _call(tensors, spans, segments, bias, buckets, rate, random_key, out := empty(query), None, None, None, None)
    return out


def _fake_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (grad, grad, grad, arguments[5]) if x is not None]


@op(fake=_fake_gradients)
def bidirectional_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    segments: Tensor,
    bias: Tensor | None,
    buckets: Tensor | None,
    rate: float,
    random_key: int,
) -> list[Tensor]:
    """The gradients of the query, key and value, and of the bias if there is one."""
    *tensors, grad = _checked((query, key, value, grad), spans, segments, bias, buckets)
    if gpu.serves(query):
        return _triton().backward(grad, *tensors, spans, bias, buckets, rate, random_key)
    grads = [empty(query) for _ in tensors]
    sums = None if bias is None else bias.new_zeros(len(segments), *bias.shape)
    _call(tensors, spans, segments, bias, buckets, rate, random_key, grads[0], grad, grads[1], grads[2], sums)
    return grads if sums is None else [*grads, sums.sum(0)]
