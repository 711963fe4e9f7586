"""Many tokens times a matrix in panels, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowprec.formats import FORMATS
from lowprec.kernels.dispatch import active_library
from lowprec.kernels.panels import Panels
from lowprec.quant import dequantize, quantize
from tests.numbers import error, randn, threads


def project(blocks, x, bias=None):
    if (library := active_library()) is None:
        pytest.skip("The reference has no panels")
    return Panels.pack(library, blocks.data, blocks.format).project(library, x, bias)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(kernels, format):
    blocks, x, bias = quantize(randn(37, 512), format), randn(139, 512), randn(37)
    assert error(project(blocks, x, bias), x.double() @ dequantize(blocks).double().T + bias) < 0.01


@pytest.mark.parametrize("level", [-128, 127])
def test_the_largest_levels_and_inputs_do_not_overflow(kernels, level):
    blocks = quantize(torch.ones(3, 32), "q8_0")
    blocks.data[:, 2:] = level % 256
    x = torch.cat([torch.ones(32, 32).tril(), torch.eye(32), randn(200, 32).abs()])
    x = torch.cat([x, -x])
    expected = x.double() @ dequantize(blocks).double().T
    torch.testing.assert_close(project(blocks, x).double(), expected, rtol=0.02, atol=0)


def test_what_is_not_finite_reaches_only_its_own_token(kernels):
    x = randn(20, 64)
    x[3, 5], x[9, 40], x[11] = torch.nan, torch.inf, 0
    out = project(quantize(randn(8, 64), "q8_0"), x)
    assert (~out.isfinite()).any(1).nonzero().flatten().tolist() == [3, 9] and not out[11].any()


@given(st.integers(0, 700), st.integers(1, 70), st.integers(1, 5))
def test_it_is_batch_invariant(tokens, rows, thread_count):
    blocks, x = quantize(randn(rows, 64), "q8_0"), randn(tokens, 64)
    with threads(thread_count):
        together = project(blocks, x)
    assert torch.equal(together, torch.cat([project(blocks, part) for part in x.split(37)]))
