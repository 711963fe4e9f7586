"""The fused layers on every backend, Triton's among them, against torch's autograd in float64."""

import pytest
import torch
import torch.nn.functional as F

from lowprec.kernels import gpu
from lowprec.kernels.attention import masked_attention
from lowprec.kernels.layers import cross_entropy
from lowprec.nn import fused
from tests.nn.test_layers import compare, stock_gated
from tests.numbers import DTYPES, assert_rounded_once, randn


def on(device, function):
    return lambda *inputs: function(*(x.to(device) for x in inputs)).cpu()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "offset", "eps"), [((2, 70, 75), 0.0, 0.01), ((3, 5000), 1.0, 0.0), ((0, 8), 0.0, 1.0)]
)
def test_rms_norm(device, monkeypatch, dtype, shape, offset, eps):
    if gpu.serves(torch.empty(0, device=device)):  # so that a program takes several tiles
        monkeypatch.setattr("lowprec.kernels.gpu.layers._MOST_PARTIAL_SUMS", 2)
    compare(
        on(device, lambda x, weight: fused.rms_norm(x, weight, eps, offset)),
        lambda x, weight: x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight + offset),
        randn(*shape, dtype=dtype),
        randn(shape[-1], dtype=dtype),
    )


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gelu", [False, True])
def test_gated_activation(device, dtype, gelu):
    for scale in (0.01, 3, 300):
        inputs = randn(53, 90, dtype=dtype).T * scale, randn(90, 53, dtype=dtype, seed=1)
        compare(on(device, lambda gate, up: fused.gated(gate, up, gelu)), stock_gated(gelu), *inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [20, 128])
def test_rotary(device, dtype, width):
    cos, sin = randn(2, 1, 23, width, dtype=dtype)  # with halves that differ, so that none can be mistaken for another

    def stock(x):
        first, second = x.chunk(2, -1)
        return x * cos.double() + torch.cat([-second, first], -1) * sin.double()

    ours = on(device, lambda x: fused.rotary(x, cos.to(device), sin.to(device)))
    compare(ours, stock, randn(2, 3, 23, width, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width", "cap"), [(70, 100, 0.0), (3, 17001, 0.0), (9, 1000, 4.0)])
def test_cross_entropy(device, dtype, rows, width, cap):
    logits, labels = randn(rows, width) * 6, torch.linspace(0, width - 1, rows).long()
    exact = logits.double().requires_grad_()
    expected = F.cross_entropy((exact / cap).tanh() * cap if cap else exact, labels, reduction="none")
    (expected.sum() * 1024).backward()
    for grad in (None, torch.empty_like(logits, dtype=dtype, device=device)):
        losses = cross_entropy(logits.to(device, copy=True), labels.to(device), cap, grad, 1024.0)
        torch.testing.assert_close(losses.cpu().double(), expected, atol=1e-5, rtol=1e-6)
    assert_rounded_once(grad.cpu(), exact.grad)


def test_a_label_outside_the_classes_never_gives_a_number(device):
    logits, labels = randn(3, 10).to(device), torch.tensor([10, 4, -1], device=device)
    if gpu.serves(logits):
        assert cross_entropy(logits, labels, 0.0, None, 1.0).isnan().tolist() == [True, False, True]
    else:
        with pytest.raises((ValueError, IndexError)):
            cross_entropy(logits, labels, 0.0, None, 1.0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "window", "cap"), [(64, 0, 0.0), (80, 70, 2.0)])
def test_the_newest_token_attends_to_what_it_sees_of_its_cache(device, dtype, width, window, cap):
    query, (keys, values) = randn(3, 4, width, dtype=dtype), randn(2, 3, 2, 300, width, dtype=dtype)
    if not gpu.serves(query.to(device)):
        pytest.skip("only Triton has this kernel")
    from lowprec.kernels.gpu.attention import newest_attention

    positions = torch.tensor([0, 299, 130])
    age = positions[:, None, None, None] - torch.arange(300)
    seen = (age >= 0) & (age < (window or 300))
    stale = (cache.where(seen.mT, torch.nan).to(device) for cache in (keys, values))
    ours = newest_attention(query.to(device), *stale, positions.to(device), window, 0.2, cap)
    exact = masked_attention(query.double()[:, :, None], keys.double(), values.double(), seen, 0.2, cap)
    assert_rounded_once(ours.cpu(), exact[:, :, 0])
