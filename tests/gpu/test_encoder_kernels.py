"""An encoder's kernels on every backend, Triton's among them, against torch's autograd in float64."""

import pytest
import torch
import torch.nn.functional as F

from lowprec.kernels.bidirectional import within_texts
from lowprec.kernels.random import random_bits
from lowprec.nn.encoder_layers import Dropout, RelativeBias, attention, dropout, gelu, layer_norm
from tests.gpu.test_fused import on
from tests.nn.test_layers import compare
from tests.numbers import DTYPES, randn

KEY = -0x1234_5678_9ABC_DEF


def kept(index, rate):
    """What dropout multiplies the elements with these indices by."""
    return (random_bits(KEY, index) >> 8 >= torch.tensor(rate) * 2**24).double() / (1 - rate)


def indices(x):
    return torch.arange(x.numel()).view(x.shape)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gelu(device, dtype):
    for scale in (0.01, 3, 300):
        compare(on(device, gelu), F.gelu, randn(53, 91, dtype=dtype).T * scale)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dropout(device, dtype):
    x = randn(301, 131, dtype=dtype)
    drop = on(device, lambda x: dropout(x, Dropout(0.3, KEY)))
    compare(drop, lambda x: x * kept(indices(x), 0.3), x)
    assert float((drop(x) == 0).float().mean()) == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width", "rate"), [(150, 75, 0.25), (3, 384, 0.0), (0, 8, 0.1)])
def test_layer_norm(device, dtype, rows, width, rate):
    x, residual = randn(2, rows, width, dtype=dtype)
    gain, bias = randn(2, width, dtype=dtype)
    compare(
        on(device, lambda x, residual, gain, bias: layer_norm(x, gain, bias, 0.01, residual, Dropout(rate, KEY))),
        lambda x, residual, gain, bias: F.layer_norm(x * kept(indices(x), rate) + residual, [width], gain, bias, 0.01),
        *(x, residual + 5, gain, bias),
    )
    compare(
        on(device, lambda x, gain: layer_norm(x, gain, None, 1e-12)),
        lambda x, gain: F.layer_norm(x, [width], gain, eps=1e-12),
        *(x, gain),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("lengths", "width", "window", "biased", "rate"),
    [([5, 1, 70, 9], 20, None, True, 0.2), ([75, 3], 32, 4, False, 0.0), ([2, 50], 8, 7, True, 0.1)],
)
def test_attention(device, dtype, lengths, width, window, biased, rate):
    heads, lengths = 2, torch.tensor(lengths)
    text, token = torch.repeat_interleave(lengths), torch.arange(int(lengths.sum()))
    distance, reach = token - token[:, None], int(lengths.max()) - 1
    seen = (text == text[:, None]) & (distance.abs() <= (window or reach))
    buckets = torch.arange(2 * reach + 1, dtype=torch.int32) % 5

    def stock(q, k, v, bias=None):
        scores = torch.einsum("qhw,khw->hqk", q, k) / width**0.5
        if biased:
            scores = scores + bias[:, (distance + reach) % 5]
        index = (token[:, None] * heads + torch.arange(heads)[:, None, None]) * 2**32 + token
        return torch.einsum("hqk,khw->qhw", scores.masked_fill(~seen, -torch.inf).softmax(-1) * kept(index, rate), v)

    def ours(q, k, v, bias=None):
        relative = RelativeBias(bias.float(), buckets.to(device)) if biased else None
        return attention(q, k, v, within_texts(lengths, window), relative, Dropout(rate, KEY))

    inputs = [*randn(3, len(token), heads, width, dtype=dtype), *([randn(heads, 5, dtype=dtype)] if biased else [])]
    compare(on(device, ours), stock, *inputs, slack=1.1 if device.type == "cpu" else 4)  # a GPU multiplies in TF32
