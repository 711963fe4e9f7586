import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lowprec import ConfigError, RunError
from lowprec.formats import FORMATS
from lowprec.quant import Blocks, dequantize, parse_format, quantize
from lowprec.quant.gptq import gptq
from lowprec.quant.hessian import tamed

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
@settings(max_examples=60, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), exponent=st.floats(-9, 4), shift=st.floats(-3, 3))
def test_each_value_takes_its_nearest_level_and_stays_there(format, seed, exponent, shift):
    weight = (normal(64, 6, seed=seed).T + shift) * 10**exponent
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
    weight, inputs = normal(4, 96), normal(200, 96)
    weight[:, 32:64], inputs[:, 5] = 0, 0
    assert not dequantize(quantize(weight, format))[:, 32:64].any()
    for hessian in (inputs.T @ inputs, torch.zeros(96, 96)):
        assert (dequantize(gptq(weight, hessian, format)) - weight).abs().max() < 1


@each_format
def test_gptq_keeps_outputs_on_new_inputs_better_than_rounding_to_nearest(format):
    mixing = normal(160, 160, seed=1) * 0.97 ** torch.arange(160.0)[:, None]
    weight, seen, unseen = normal(48, 160), normal(2000, 160, seed=2) @ mixing, normal(500, 160, seed=3) @ mixing

    def error(blocks):
        return (unseen @ (dequantize(blocks) - weight).T).square().sum()

    assert error(gptq(weight, seen.T @ seen, format)) < 0.4 * error(quantize(weight, format))


@each_format
def test_one_huge_input_does_not_stop_gptq_from_compensating_the_rest(format):
    mixing = normal(160, 160, seed=1) * 0.97 ** torch.arange(160.0)[:, None]
    weight, seen, unseen = normal(48, 160), normal(2000, 160, seed=2) @ mixing, normal(500, 160, seed=3) @ mixing
    seen[0, 0] = 1e6  # as at a real model's first token
    seen = tamed(seen)
    errors = [
        (unseen @ (dequantize(blocks) - weight).T).square().sum()
        for blocks in (gptq(weight, seen.T @ seen, format), quantize(weight, format))
    ]
    assert errors[0] < 0.5 * errors[1]


def test_mistakes():
    assert [parse_format(text) for text in ("Q4_0", " IQ4_nl", "FP16", "f16")] == ["q4_0", "iq4_nl", "f16", "f16"]
    with pytest.raises(ConfigError, match="q4_0, iq4_nl, .*q8_0"):
        parse_format("q2_k")
    with pytest.raises(ValueError, match="multiple of 32"):
        quantize(torch.ones(2, 40), "q4_0")
    with pytest.raises(RunError, match="NaN"):
        quantize(torch.full((2, 32), torch.nan), "q8_0")
