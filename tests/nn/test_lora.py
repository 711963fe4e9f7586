"""The kernels that compute a LoRA update with its base, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowprec.kernels import matmul
from lowprec.kernels.blocks import decode
from lowprec.nn.lora import adapted
from lowprec.nn.matrix import Matrix
from lowprec.quant import quantize
from tests.numbers import error, threads


def results(rows, depth, columns, rank, dtype, format=None, flipped=False, has_bias=False):
    """Ours and the exact ones: the output, and the gradients of the input and both factors."""
    torch.manual_seed(rows + depth)
    shapes = (1, rows, depth), (rank, depth), (columns, rank)
    x, down, up = ((torch.randn(shape) * 0.3).to(dtype).requires_grad_() for shape in shapes)
    weight, upstream = (torch.randn(shape).to(dtype) for shape in [(columns, depth), (1, rows, columns)])
    bias = torch.randn(columns).to(dtype) if has_bias else None
    base = Matrix(weight.T.contiguous().T if flipped else weight)
    if format:
        base = Matrix(quantize(weight, format).data, format)
        weight = decode(base.data, format, torch.float32)
    ours = adapted(base, Matrix(down), Matrix(up), x, bias, scale=1.5, dropout=0)
    wide = [each.detach().double().requires_grad_() for each in (x, down, up)]
    exact = wide[0] @ (weight.double() + 1.5 * wide[2] @ wide[1]).T + (bias.double() if has_bias else 0)
    return (
        [ours, *torch.autograd.grad(ours, (x, down, up), upstream)],
        [exact, *torch.autograd.grad(exact, wide, upstream.double())],
    )


def assert_rounded_once(ours, exact):
    for got, wanted in zip(ours, exact, strict=True):
        assert got.shape == wanted.shape and error(got, wanted) <= 0.6 * torch.finfo(got.dtype).eps


@pytest.mark.parametrize("case", [(70, 64, 101, 8, torch.bfloat16, "q4_0"), (3, 211, 37, 5, torch.float16)])
def test_every_kernel_set_rounds_once(kernels, case):
    if kernels == "reference":
        pytest.skip("The reference path rounds each product of an update")
    assert_rounded_once(*results(*case, has_bias=True))


@given(st.integers(1, 150), st.integers(8, 230), st.integers(8, 230), st.integers(1, 32), st.booleans(), st.booleans())
def test_any_shape_rounds_once(rows, depth, columns, rank, flipped, has_bias):
    assert_rounded_once(*results(rows, depth, columns, rank, torch.float16, None, flipped, has_bias))


def test_bf16_hardware_takes_the_base_and_keeps_the_update(monkeypatch):
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: True)
    for got, wanted in zip(*results(50, 64, 40, 8, torch.bfloat16, has_bias=True), strict=True):
        assert error(got, wanted) < 0.004


def test_the_bits_do_not_depend_on_the_thread_count(use_kernels):
    use_kernels("portable")
    with threads(1):
        alone, _ = results(300, 400, 250, 8, torch.bfloat16)
    with threads(3):
        assert all(map(torch.equal, results(300, 400, 250, 8, torch.bfloat16)[0], alone))
