"""The int8 matmul against float64 and its plain-torch definition, and the int16 one with dot-product instructions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowprec.kernels import dispatch, int8
from lowprec.kernels.joint import JointWeights
from lowprec.kernels.matmul import matmul
from lowprec.precision.facts import cpu_features
from lowprec.quant import dequantize, quantize
from tests.numbers import HALVES, error, randn, threads

BF16 = torch.bfloat16
ROUNDING_ERROR = 0.012  # relative, of two operands with 127 levels up to about three standard deviations


def product(a, b, format=None, panels=None):
    return matmul(a, b, None, format, torch.float32, 1.0, True, panels)


def exact(a, b):
    return a.double() @ b.double().T


def test_the_rotation_is_orthogonal_and_flattens_a_spike_and_a_constant():
    rotation = int8.rotation(torch.zeros((), dtype=torch.float64))
    assert torch.equal(rotation @ rotation.T, torch.eye(64, dtype=torch.float64))
    assert set(rotation.abs().flatten().tolist()) == {1 / 8} and set(rotation.sum(0).abs().tolist()) == {1.0}


sizes = st.sampled_from([5, 16, 49, 100, 193, 390])


@given(sizes, sizes, sizes, st.booleans(), st.booleans(), st.sampled_from(HALVES))
def test_any_shape_and_layout_follows_the_definition(kernels, rows, columns, depth, flips_a, flips_b, dtype):
    a, b = randn(rows, depth, dtype=dtype), randn(columns, depth, dtype=dtype, seed=1)
    ours = product(a.T.contiguous().T if flips_a else a, b.T.contiguous().T if flips_b else b)
    # A value half way between two codes may take either.
    assert error(ours, exact(int8.rotated_and_rounded(a.double()), int8.rotated_and_rounded(b.double()))) < 2e-3
    assert 1e-3 < error(ours, exact(a, b)) < ROUNDING_ERROR


def test_an_outlier_or_a_mean_costs_no_accuracy(kernels):
    a, b = randn(30, 384), randn(40, 384, seed=1)
    a[:15, 7], a[15:] = 300, a[15:] + 50
    for rows in a.to(BF16).chunk(2):
        assert error(product(rows, b.to(BF16)), exact(rows, b.to(BF16))) < ROUNDING_ERROR


def test_rows_of_any_size_and_blocks_of_zeros(kernels):
    a, b = (randn(61, 400) * torch.logspace(-30, 30, 61)[:, None]).to(BF16), randn(200, 400, dtype=BF16)
    a[:, :192], b[3] = 0, 0
    for ours, expected in zip(product(a, b), exact(a, b), strict=True):
        assert error(ours, expected) < ROUNDING_ERROR


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
@pytest.mark.parametrize("side", [0, 1])
def test_a_value_that_is_not_finite_reaches_the_result(kernels, value, side):
    operands = [randn(20, 200, dtype=torch.float16), randn(40, 200, dtype=torch.float16)]
    operands[side][17, 150] = value
    assert torch.equal(product(*operands).isfinite(), exact(*operands).isfinite())


def test_blocks_forward_and_transposed(kernels):
    blocks, x, grad = quantize(randn(75, 224), "q4_0"), randn(50, 224, dtype=BF16), randn(50, 75, dtype=BF16)
    assert error(product(x, blocks.data, "q4_0"), exact(x, dequantize(blocks))) < ROUNDING_ERROR
    assert error(product(grad, blocks.data.T, "q4_0"), exact(grad, dequantize(blocks).T)) < ROUNDING_ERROR


def test_packing_beforehand_and_the_thread_count_change_no_bit(kernels):
    if kernels == "reference":
        pytest.skip("The reference path packs nothing")
    weight, x, grad = randn(301, 210, dtype=BF16), randn(70, 210, dtype=BF16), randn(70, 301, dtype=BF16)
    for backward, a, b in [(False, x, weight), (True, grad, weight.T)]:
        with threads(1):
            alone = product(a, b)
        with threads(3):
            assert torch.equal(product(a, b), alone)
            assert torch.equal(
                product(a, torch.zeros_like(b), None, JointWeights([weight], [None]).panels(backward)), alone
            )
    weight[5, 5] = float("nan")
    assert JointWeights([weight], [None]).panels(False) is None


EMULATED = [pytest.param(name, marks=pytest.mark.slow) for name in ("avx2-by-clang", "avx512-on-simde", "neon-on-qemu")]


@pytest.mark.parametrize("name", ["avx512", "avx2", *EMULATED])
def test_dot_product_instructions_change_no_bit(name, use_kernels):
    if name in dispatch.ISAS and dispatch._DOT_PRODUCTS[name] not in cpu_features():
        pytest.skip(f"needs {dispatch._DOT_PRODUCTS[name]}")
    use_kernels(name)
    library = dispatch.active_library()
    for rows, columns, depth in [(70, 101, 400), (7, 5, 30), (25, 17, 192)]:
        a, b, results = randn(rows, depth, dtype=BF16), randn(columns, depth, dtype=BF16, seed=1), []
        for dots in (True, False):
            library.call("init", None, None, dots)
            results.append(torch.stack([matmul(a, b, dtype=torch.float32), product(a, b)]))
        assert torch.equal(*results) and error(results[0][0], exact(a, b)) < 3e-4
