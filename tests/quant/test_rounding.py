import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lowprec import ConfigError, RunError
from lowprec.formats import FORMATS
from lowprec.quant import Blocks, dequantize, parse_format, quantize
from lowprec.quant.gptq import Compensation, gptq
from lowprec.quant.hessian import Hessian, clip_outliers

each_format = pytest.mark.parametrize("format", FORMATS)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@each_format
def test_any_bytes_decode_as_in_the_gguf_package(format):
    data = torch.randint(256, (50, 3, FORMATS[format].block_bytes), generator=torch.Generator().manual_seed(0)).byte()
    data[..., FORMATS[format].factors][..., 1::2] &= 0xBF  # finite scales
    expected = gguf.dequantize(data.flatten(1).numpy(), gguf.GGMLQuantizationType[format.upper()])
    assert torch.equal(dequantize(Blocks(format, data.flatten(1))), torch.from_numpy(expected))


@each_format
@settings(max_examples=20, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), exponent=st.floats(-9, 4), shift=st.floats(-3, 3))
def test_each_value_takes_its_nearest_level_and_stays_there(format, seed, exponent, shift):
    weight = (normal(2 * FORMATS[format].block, 6, seed=seed).T + shift) * 10**exponent
    blocks = quantize(weight, format)
    values = dequantize(blocks)
    row, kind = FORMATS[format], gguf.GGMLQuantizationType[format.upper()]
    fit, codes = row.unpack(blocks.data)
    every_code = (
        row.pack(fit, torch.full_like(codes, code)) for code in range(row.code_range[0], row.code_range[1] + 1)
    )
    levels = torch.stack([torch.from_numpy(gguf.dequantize(data.numpy(), kind)) for data in every_code], -1)
    least = (levels.double() - weight[..., None]).abs().amin(-1)
    assert ((values - weight).abs() <= least + 1e-6 * weight.abs().max()).all()
    if row.block == row.group and not row.has_offset:
        assert torch.equal(dequantize(quantize(values, format)), values)


@each_format
def test_a_row_agrees_with_the_gguf_package_and_packs_what_it_unpacks(format):
    row, kind = FORMATS[format], gguf.GGMLQuantizationType[format.upper()]
    assert (row.ggml_type, row.block, row.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])
    data = quantize(normal(5, 2 * row.block), format).data
    assert torch.equal(row.pack(*row.unpack(data)), data)


@pytest.mark.parametrize("format", [name for name, row in FORMATS.items() if row.block == 32 and not row.table])
def test_the_error_is_no_more_than_the_gguf_packages(format):
    weight, kind = normal(3000, 256) * 0.02, gguf.GGMLQuantizationType[format.upper()]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert (dequantize(quantize(weight, format)) - weight).norm() <= 1.001 * (theirs - weight).norm()


@each_format
def test_zero_blocks_and_silent_inputs_give_no_nan(format):
    block = FORMATS[format].block
    weight, inputs = normal(4, 3 * block), normal(200, 3 * block)
    weight[:, block : 2 * block], inputs[:, 5] = 0, 0
    assert not dequantize(quantize(weight, format))[:, block : 2 * block].any()
    for hessian in (inputs.T @ inputs, torch.zeros(3 * block, 3 * block)):
        assert (dequantize(gptq(weight, hessian, format)) - weight).abs().max() < 1


def correlated(width=256):
    """A weight, and two sets of its inputs."""
    mixing = normal(width, width, seed=1) * 0.97 ** torch.arange(float(width))[:, None]
    return normal(48, width), normal(2000, width, seed=2) @ mixing, normal(500, width, seed=3) @ mixing


@each_format
def test_gptq_keeps_outputs_on_new_inputs_better_than_rounding_to_nearest(format):
    weight, seen, unseen = correlated()
    seen[0, 0] = 1e6  # as at a real model's first token
    ours, nearest = (
        (unseen @ (dequantize(blocks) - weight).T).square().sum()
        for blocks in (gptq(weight, Hessian(seen).total(), format), quantize(weight, format))
    )
    assert ours < 0.4 * nearest


def test_few_tokens_for_each_input_are_trusted_less():
    weight, seen = normal(48, 512), normal(256, 512, seed=1)  # new inputs are independent, so any error costs alike
    told, untold = (
        (dequantize(Compensation(seen.T @ seen, tokens).round(weight, "q4_k")) - weight).square().sum()
        for tokens in (len(seen), None)
    )
    assert told < 0.9 * untold


def test_a_huge_first_token_keeps_its_outputs():
    weight, seen, _ = correlated()
    seen[0, 0] = 1e6
    errors = seen @ (dequantize(gptq(weight, Hessian(seen).total(), "q4_k")) - weight).T
    nearest = seen[0] @ (dequantize(quantize(weight, "q4_k")) - weight).T
    assert errors[0].norm() < 0.3 * nearest.norm()


def test_the_hessian_of_several_bands_and_batches_equals_float64():
    windows = normal(5, 500, 600) * normal(600, seed=1).exp()
    hessian = Hessian(windows[0])
    for inputs in windows[1:]:
        hessian.add(inputs)
    rows = torch.cat([clip_outliers(inputs) for inputs in windows]).double()
    norms = rows.norm(dim=0)
    assert ((hessian.total() - rows.T @ rows) / torch.outer(norms, norms)).abs().max() < 1e-4


def test_columns_are_rounded_as_the_published_method_does_in_float64():
    """That moves each error onto later columns through the inverse Hessian. The width spans several panels."""
    weight, row = normal(64, 640), FORMATS["q4_0"]
    inputs = normal(900, 640, seed=1) + normal(900, 8, seed=2) @ normal(8, 640, seed=3)
    ours = Compensation(inputs.T @ inputs)
    fit = row.fit(weight.unflatten(1, (-1, 32)))
    spread = torch.linalg.cholesky(ours.hessian.double()[ours.order][:, ours.order].inverse(), upper=True)
    left, expected = weight.double()[:, ours.order], torch.empty(64, 640)
    for index, place in enumerate(ours.order.tolist()):
        scale = fit.scales[:, place // 32, 0]
        expected[:, place] = level = (left[:, index] / scale).round().clamp(-8, 7)
        left[:, index:] -= torch.outer(left[:, index] - level * scale, spread[index, index:] / spread[index, index])
    codes, entries = ours._round_columns(weight, fit, row)
    same_rows = (row.levels(codes) == expected).all(1)
    assert same_rows.float().mean() > 0.9  # a near tie sends the rest of its row another way
    error = weight.double() - fit.values(row.levels(codes.unflatten(1, (-1, 32)))).flatten(1)
    slopes = error @ ours.hessian.double()
    assert (ours._slopes(entries) - slopes).norm() < 2e-3 * slopes.norm()


def test_mistakes():
    assert [parse_format(text) for text in ("Q4_0", " IQ4_nl", "FP16", "f16")] == ["q4_0", "iq4_nl", "f16", "f16"]
    with pytest.raises(ConfigError, match="q4_0, iq4_nl, .*q8_0"):
        parse_format("q2_k")
    with pytest.raises(ValueError, match="multiple of 32"):
        quantize(torch.ones(2, 40), "q4_0")
    with pytest.raises(RunError, match="NaN"):
        quantize(torch.full((2, 32), torch.nan), "q8_0")
