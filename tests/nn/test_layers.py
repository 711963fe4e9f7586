"""Each layer's value and gradients against torch's autograd in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lowprec.kernels.attention import Visibility
from lowprec.nn import fused, loss
from lowprec.nn.functional import linear
from lowprec.nn.matrix import Matrix, TiedLookup
from tests.numbers import DTYPES, HALVES, assert_rounded_once, error, randn, threads


def results(function, inputs, grad=None):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    grad = randn(*out.shape, dtype=out.dtype, seed=9) if grad is None else grad
    return grad, [out.detach(), *torch.autograd.grad(out, inputs, grad.to(out.dtype))]


def compare(ours, stock, *inputs, slack=1.1):
    grad, got = results(ours, inputs)
    for value, expected in zip(got, results(stock, [x.double() for x in inputs], grad)[1], strict=True):
        assert_rounded_once(value, expected, slack)


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear(kernels, dtype):
    compare(linear, F.linear, randn(3, 21, 200, dtype=dtype), randn(90, 200, dtype=dtype), randn(90, dtype=dtype))


@given(st.lists(st.integers(0, 4), max_size=3))
def test_linear_takes_any_leading_axes(leading):
    x, weight = randn(*leading, 8, dtype=torch.bfloat16), randn(5, 8, dtype=torch.bfloat16)
    for ours, stock in zip(results(linear, [x, weight])[1], results(F.linear, [x, weight])[1], strict=True):
        torch.testing.assert_close(ours, stock, rtol=0.02, atol=0.01)


def test_linear_under_autocast_in_place_and_twice_differentiated():
    x, weight = randn(2, 9, 40).requires_grad_(), randn(7, 40).requires_grad_()

    def penalty(function):
        with torch.autocast("cpu", torch.bfloat16):
            out = function(x, weight).relu_()
        assert out.dtype == torch.bfloat16
        (slope,) = torch.autograd.grad(out.float().square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)[0]

    assert error(penalty(linear), penalty(F.linear)) < 0.01


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm(kernels, dtype, offset):
    compare(
        lambda x, w: fused.rms_norm(x, w, 0.01, offset),
        lambda x, w: x * (x.square().mean(-1, keepdim=True) + 0.01).rsqrt() * (w + offset),
        randn(2, 70, 75, dtype=dtype),
        randn(75, dtype=dtype),
    )


def stock_gated(gelu):
    return lambda gate, up: (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gelu", [False, True])
def test_gated_activation(kernels, dtype, gelu):
    for scale in (0.01, 3, 300):
        compare(
            lambda *x: fused.gated(*x, gelu),
            stock_gated(gelu),
            randn(31, 53, dtype=dtype) * scale,
            randn(31, 53, dtype=dtype, seed=1),
        )
    assert fused.gated(torch.tensor([float("nan")], dtype=dtype), torch.ones(1, dtype=dtype), gelu).isnan()


@pytest.mark.parametrize("dtype", DTYPES)
def test_rotary(kernels, dtype):
    cos, sin = randn(1, 11, 44, dtype=dtype), randn(1, 11, 44, dtype=dtype, seed=1)

    def stock(x):
        return x * cos.double() + torch.cat([-x[..., 22:], x[..., :22]], -1) * sin.double()

    compare(lambda x: fused.rotary(x, cos, sin), stock, randn(2, 3, 11, 44, dtype=dtype))


def masks():
    index = torch.arange(75)
    causal, example = index[:, None] >= index, torch.bucketize(index, torch.tensor([1, 40]), right=True)
    return {
        "causal": causal[None],
        "packed": (causal & (example[:, None] == example))[None],
        "window": (causal & (index[:, None] - index < 9))[None],
        "padded": torch.stack([causal & (index >= 37), causal & (index < 50), causal & False]),
        "cached": causal[None, 70:].expand(2, -1, -1),
        "both ways": torch.ones(2, 33, 75, dtype=torch.bool),
    }


@pytest.mark.parametrize("name", masks())
@pytest.mark.parametrize(
    ("dtype", "width", "cap"), [(torch.bfloat16, 64, 0.0), (torch.float16, 8, 0.0), (torch.float32, 20, 1.5)]
)
def test_attention(kernels, name, dtype, width, cap):
    mask = masks()[name]
    batch, queries, keys = mask.shape

    def stock(q, k, v):
        q, k, v = (x.unflatten(0, (batch, -1)).transpose(1, 2) for x in (q, k, v))
        scores = q @ k.repeat_interleave(3, 1).mT * 0.3
        scores = cap * torch.tanh(scores / cap) if cap else scores
        weights = scores.masked_fill(~mask[:, None], -1e300).softmax(-1) * mask[:, None]
        return (weights @ v.repeat_interleave(3, 1)).transpose(1, 2).flatten(0, 1)

    q, k, v = (
        randn(batch * n, h, width, dtype=dtype, seed=s) for s, (n, h) in enumerate([(queries, 6), (keys, 2), (keys, 2)])
    )
    compare(lambda *x: fused.attention(*x, Visibility.from_mask(mask), 0.3, cap), stock, q, k, v)


def test_a_mask_with_a_gap_is_no_interval_and_packed_examples_are_segments():
    assert Visibility.from_mask(torch.tensor([[[True, False, True]]])) is None
    assert Visibility.from_mask(masks()["packed"]).segments.tolist() == [[0, 1, 0, 1], [1, 40, 1, 40], [40, 75, 40, 75]]


def test_thread_count_changes_no_bit():
    seen = Visibility.from_mask(masks()["packed"])

    def layer(x, gain):
        x = fused.rms_norm(x, gain, 1e-5)
        return fused.attention(x, x[:, :2], x[:, 2:4], seen, 0.1)

    with threads(1):
        alone = results(layer, [randn(75, 8, 64), randn(64)])[1]
    with threads(4):
        assert all(map(torch.equal, alone, results(layer, [randn(75, 8, 64), randn(64)])[1]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("scale", "cap"), [(1.0, 0.0), (0.5, 3.0)])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("summed", [True, False], ids=["summed", "a gradient for each row"])
def test_head_and_loss_in_chunks(kernels, monkeypatch, dtype, scale, cap, recompute, summed):
    monkeypatch.setattr(loss, "SLICE_LOGITS", 5000)
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 5000)
    labels = torch.arange(40) * 7

    def ours(hidden, weight, bias):
        losses = loss.Head(Matrix(weight), bias, scale, cap).cross_entropies(hidden, labels, recompute)
        return losses.sum() if summed else losses

    def stock(hidden, weight, bias):
        logits = F.linear(hidden, weight, bias) * scale
        capped = cap * torch.tanh(logits / cap) if cap else logits
        return F.cross_entropy(capped, labels, reduction="sum" if summed else "none")

    inputs = [randn(40, 48, dtype=dtype), randn(301, 48, dtype=dtype), randn(301, dtype=dtype)]
    grad, got = results(ours, inputs)
    expected = results(stock, [x.double() for x in inputs], grad)[1]
    assert error(got[0], expected[0]) < 5e-5
    for ours, exact in zip(got[1:], expected[1:], strict=True):
        assert_rounded_once(ours, exact, slack=2)  # the logits' gradient is itself kept in 16 bits


def test_a_label_outside_the_vocabulary_is_refused():
    with pytest.raises((ValueError, IndexError)):
        loss.Head(Matrix(randn(5, 8))).cross_entropies(randn(1, 8), torch.tensor([5]))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_frequent_tokens_gradient_is_summed_in_fp32(dtype):
    weight = torch.zeros(3, 4, dtype=dtype, requires_grad=True)
    Matrix(weight).lookup(torch.tensor([[1] * 4096 + [2]]), dtype, padding=2).sum().backward()
    assert weight.grad[:, 0].tolist() == [0, 4096, 0]


def test_a_tied_embedding_adds_its_gradient_into_the_heads():
    generator, ids = torch.Generator().manual_seed(0), torch.tensor([3, 1, 3, 0, 3])
    weight, slope, from_head = (torch.randn(rows, 8, generator=generator).bfloat16() for rows in (6, 5, 6))
    exact = from_head.double().index_add(0, ids, slope.double() * (ids != 0)[:, None])
    outputs = TiedLookup.apply(ids, weight.requires_grad_(), 0)
    (total,) = torch.autograd.grad(outputs, weight, (slope, from_head))
    assert torch.equal(total, exact.bfloat16()) and total.data_ptr() == from_head.data_ptr()
