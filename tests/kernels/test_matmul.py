import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowprec.formats import FORMATS
from lowprec.kernels import dispatch
from lowprec.kernels import matmul as module
from lowprec.kernels.blocks import block_dots
from lowprec.kernels.matmul import matmul
from lowprec.quant import dequantize, quantize
from tests.numbers import HALVES, assert_rounded_once, error, randn, threads

BF16 = torch.bfloat16


def exact(a, b):
    return a.double() @ b.double().T


def laid_out(x, layout):
    if layout == "columns":
        return x.T.contiguous().T
    return torch.stack([x, x], -1)[..., 0] if layout == "scattered" else x


sizes = st.sampled_from([0, 1, 3, 5, 16, 25, 49, 100, 193, 390])
layouts = st.sampled_from(["rows", "columns", "scattered"])


@given(sizes, sizes, sizes, layouts, layouts, st.sampled_from(HALVES), st.sampled_from([None, 1, 2]))
def test_any_shape_and_layout(kernels, rows, columns, depth, left, right, dtype, bias_axes):
    a, b = randn(rows, depth, dtype=dtype), randn(columns, depth, dtype=dtype, seed=1)
    bias = bias_axes and randn(*(rows, columns)[-bias_axes:], dtype=dtype)
    expected = 0.5 * exact(a, b) + (0 if bias is None else bias)
    ours = matmul(laid_out(a, left), laid_out(b, right), bias, None, torch.float32, 0.5)
    torch.testing.assert_close(
        ours.double(), expected, rtol=0, atol=depth**0.5 * (6e-4 if dtype == BF16 else 1e-5) + 1e-6
    )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [2, 130])
def test_error_is_that_of_one_rounding(kernels, dtype, rows):
    a, b = randn(rows, 700, dtype=dtype), randn(300, 700, dtype=dtype)
    assert_rounded_once(matmul(a, b), exact(a, b))


@pytest.mark.parametrize(("left", "right"), [(1e30, 1e-30), (1e-30, 1), (1, 1e30), (1e-18, 1e-18), (1e36, 1e-36)])
def test_extreme_magnitudes_and_zero_blocks(kernels, left, right):
    a, b = (randn(30, 600) * left).to(BF16), (randn(40, 600) * right).to(BF16)
    a[:, 192:384], b[3] = 0, 0
    assert_rounded_once(matmul(a, b), exact(a, b))


def test_rows_of_very_different_sizes_are_each_accurate(kernels):
    a, b = (randn(61, 400) * torch.logspace(-30, 30, 61)[:, None]).to(BF16), randn(200, 400, dtype=BF16)
    for ours, expected in zip(matmul(a, b), exact(a, b), strict=True):
        assert_rounded_once(ours, expected, slack=1.15)


def test_the_largest_integer_sums_do_not_overflow(kernels):
    a = torch.ones(8, 384, dtype=BF16)
    a[1], a[2, 1:] = -1, 0
    assert torch.equal(matmul(a, a), exact(a, a).to(BF16))


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
@pytest.mark.parametrize("side", [0, 1])
def test_infinity_and_nan_reach_the_result(kernels, value, side):
    operands = [randn(70, 400, dtype=BF16), randn(90, 400, dtype=BF16)]
    operands[side][66, 250] = value
    ours, expected = matmul(*operands), exact(*operands)
    assert torch.equal(ours.isnan(), expected.isnan()) and torch.equal(ours.isinf(), expected.isinf())


def test_large_channels_that_meet_small_weights_take_the_exact_path(kernels):
    a, b = randn(64, 384), randn(96, 384)
    a[:, ::192] *= 1000
    b[:, ::192] /= 1000
    assert_rounded_once(matmul(a.to(BF16), b.to(BF16)), exact(a.to(BF16), b.to(BF16)))


def test_the_exact_path_can_be_chosen(monkeypatch, use_kernels):
    monkeypatch.setenv("LOWPREC_MATMUL", "exact")
    use_kernels("")
    monkeypatch.setattr(module, "onednn_is_faster", lambda: False)
    a, b = randn(64, 384, dtype=BF16), randn(96, 384, dtype=BF16)
    assert error(matmul(a, b, dtype=torch.float32), exact(a, b)) < 1e-6
    monkeypatch.undo()


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        pytest.param({"avx2", "sse4a"}, False, id="Zen 3"),
        pytest.param({"avx512_vnni", "avx512_bf16", "sse4a"}, True, id="Zen 4"),
        pytest.param({"avx512_vnni"}, False, id="Ice Lake"),
        pytest.param({"avx512_vnni", "avx512_bf16"}, False, id="Cooper Lake, or a virtual machine that hides AMX"),
        pytest.param({"avx512_vnni", "avx512_bf16", "amx_bf16"}, True, id="Sapphire Rapids"),
        pytest.param({"neon", "bf16"}, True, id="Graviton 3"),
    ],
)
def test_onednn_is_chosen_only_where_bf16_hardware_is_fast(monkeypatch, use_kernels, features, expected):
    use_kernels("")
    monkeypatch.setattr(module.facts, "cpu_features", lambda: frozenset(features))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    assert module.onednn_is_faster() is expected


def test_torchs_matmul_serves_a_cpu_with_bf16_hardware(monkeypatch):
    monkeypatch.setattr(module, "onednn_is_faster", lambda: True)
    a, b, bias = randn(20, 64, dtype=BF16), randn(30, 64, dtype=BF16), randn(30, dtype=BF16)
    assert torch.equal(matmul(a, b, bias), torch.nn.functional.linear(a, b, bias))


def test_bf16_hardware_does_not_round_an_fp32_result(monkeypatch):
    monkeypatch.setattr(module, "onednn_is_faster", lambda: True)
    a, b, bias = randn(20, 64, dtype=BF16), randn(30, 64, dtype=BF16), randn(20, 30)
    assert error(matmul(a, b, bias, None, torch.float32, 0.3), 0.3 * exact(a, b) + bias) < 3e-4


def several_blocks(format):
    return max(224, 2 * FORMATS[format].block)


@pytest.mark.parametrize("format", FORMATS)
def test_bf16_hardware_does_not_round_the_values_of_blocks(monkeypatch, format):
    monkeypatch.setattr(module, "onednn_is_faster", lambda: True)
    width = several_blocks(format)
    x, blocks = randn(50, width, dtype=BF16), quantize(randn(75, width), format)
    assert_rounded_once(matmul(x, blocks.data, None, format), exact(x, dequantize(blocks)))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [1, 50])
def test_block_formats_forward_and_transposed(kernels, format, rows):
    blocks = quantize(randn(75, width := several_blocks(format)), format)
    values = dequantize(blocks)
    for dtype in (BF16, torch.float32):
        x, grad = randn(rows, width, dtype=dtype), randn(rows, 75, dtype=dtype)
        assert_rounded_once(matmul(x, blocks.data, None, format), exact(x, values), slack=1.15)
        assert_rounded_once(matmul(grad, blocks.data.T, None, format), exact(grad, values.T), slack=1.15)


@pytest.mark.parametrize("shape", [(300, 20, 500), (70, 900, 200), (2000, 40, 9000)])
def test_thread_count_changes_no_bit(shape):
    a, b = randn(shape[0], shape[2], dtype=BF16), randn(shape[1], shape[2], dtype=BF16)
    with threads(1):
        alone = matmul(a, b)
    with threads(5):
        assert torch.equal(matmul(a, b), alone)
    assert_rounded_once(alone, exact(a, b))


def test_a_format_that_the_kernels_lack_is_an_error_and_not_read_as_another(kernels, monkeypatch):
    x, data = randn(8, 32, dtype=BF16), quantize(randn(4, 32), "q4_0").data
    with pytest.raises(ValueError, match="No kernel knows"):
        matmul(x, data, None, "q3_k")
    if kernels in dispatch.available_isas():
        monkeypatch.setattr(FORMATS["q4_0"], "ggml_type", 11)
        for call in (lambda: matmul(x, data, None, "q4_0"), lambda: block_dots(data, x[:4], "q4_0")):
            with pytest.raises(ValueError, match="does not know"):
                call()


def test_mismatched_arguments_are_refused():
    a = randn(4, 32, dtype=BF16)
    for arguments in [(a, a[:, :8]), (a, a.half()), (a, a, a[0]), (a, torch.zeros(4, 19).byte(), None, "q4_0")]:
        with pytest.raises(ValueError):
            matmul(*arguments)
