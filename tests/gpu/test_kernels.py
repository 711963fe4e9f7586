"""Conversion, AdamW and the block formats on every backend, Triton's among them, against independent results."""

import gguf
import pytest
import torch
from torch.nn import Parameter

from lowprec import convert
from lowprec.formats import FORMATS
from lowprec.kernels import gpu
from lowprec.kernels.blocks import decode
from lowprec.kernels.convert import accumulate, convert_into
from lowprec.kernels.matmul import matmul
from lowprec.kernels.random import bits_like, make_key
from lowprec.kernels.rounding import ROUNDINGS, round_to
from lowprec.optim import AdamW
from lowprec.quant import quantize
from tests.kernels.test_convert import hard_floats
from tests.numbers import DTYPES, HALVES, assert_rounded_once, error, randn, same_bits

SHAPES = [(), (0,), (37,), (5, 131), (20, 144), (4096,)]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_convert_gives_the_references_bits(device, dtype, rounding):
    x = hard_floats()[::13].T  # not contiguous
    expected = round_to(x.contiguous(), dtype, rounding, bits_like(x, make_key(5, 2), 0))
    assert same_bits(convert(x.to(device), dtype, rounding=rounding, seed=5, step=2).cpu(), expected)
    assert same_bits(convert(expected.to(device), torch.float32).cpu(), expected.float())
    assert convert(x[:0].to(device), dtype, rounding=rounding).shape == x[:0].shape


@pytest.mark.parametrize(("key", "offset"), [(1, 1), (-(2**63), 2**31 - 21), (make_key(7), 2**32 - 21), (16, 2**40)])
def test_random_bits_follow_the_place_in_the_whole(device, key, offset):
    x, total = randn(100), randn(100, dtype=torch.bfloat16, seed=1)
    bits = bits_like(x, key, offset)
    convert_into(out := total.to(device, copy=True), x.to(device), "stochastic", key, offset)
    assert same_bits(out.cpu(), round_to(x, out.dtype, "stochastic", bits))
    expected = round_to(out.float().cpu() + total, out.dtype, "stochastic", bits)
    accumulate(out, total.to(device), key, offset)
    assert same_bits(out.cpu(), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_more_than_two_billion_elements_on_a_side_stream():
    if torch.cuda.mem_get_info()[0] < 10e9:
        pytest.skip("needs 10 GB on the GPU")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.full((2**31 + 1000,), 1.001, dtype=torch.float16, device="cuda")
        tail = convert(x, torch.bfloat16, rounding="stochastic", seed=0)[-2000:].cpu()
        last = x[-2000:].float().cpu()
    assert same_bits(tail, round_to(last, tail.dtype, "stochastic", bits_like(last, make_key(0), 2**31 - 1000)))


def stepped(kind, starts, steps, **settings):
    parameters = [Parameter(start.clone()) for start in starts]
    optimizer = kind(parameters, 1e-2, weight_decay=0.5, **settings)
    for step in range(steps):
        for p in parameters:
            p.grad = ((randn(*p.shape, seed=999) + randn(*p.shape, seed=step)) * 8).round().div(64).to(p)
        optimizer.step()
    return torch.cat(
        [(p.detach().double() - start).flatten().cpu() for p, start in zip(parameters, starts, strict=True)]
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", [8, 16, 32])
@pytest.mark.parametrize("rounding", ["stochastic", "kahan", "nearest"])
def test_adamw_follows_float64_and_the_cpus_roundings(device, monkeypatch, dtype, bits, rounding):
    starts = [(randn(*shape) / 20).to(dtype) for shape in SHAPES]
    settings = {"rounding": rounding, "state_bits": bits, "seed": 0}
    ours = stepped(AdamW, [start.to(device) for start in starts], 3, **settings)
    exact = stepped(torch.optim.AdamW, [start.double() for start in starts], 3)
    assert error(ours, exact) < (1e-5 if (dtype, bits) == (torch.float32, 32) else 0.02)
    monkeypatch.setattr(gpu, "serves", lambda _: False)
    # With other random bits, most elements would differ.
    assert ((ours - stepped(AdamW, starts, 3, **settings)).abs() > 1e-6).double().mean() < 0.01


def test_adamw_takes_more_tensors_than_one_launch_does(device):
    starts = [randn(16, seed=seed) for seed in range(130)]
    ours = stepped(AdamW, [start.to(device) for start in starts], 1)
    assert error(ours, stepped(torch.optim.AdamW, [start.double() for start in starts], 1)) < 1e-4


def blocks_and_values(format, rows, columns):
    data = quantize(randn(rows, columns), format).data
    return data, torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[format.upper()]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_blocks_decode_as_gguf_does(device, dtype, format):
    data, values = blocks_and_values(format, 23, width := 3 * FORMATS[format].block)
    assert same_bits(decode(data.to(device), format, dtype).cpu(), values.to(dtype))
    assert decode(data[:0].to(device), format, dtype).shape == (0, width)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("dtype", "bias_shape"), list(zip(DTYPES, [None, (21,), (3, 21)], strict=True)))
def test_a_few_tokens_multiply_straight_from_blocks(device, dtype, format, bias_shape):
    width = 512 + FORMATS[format].block
    (data, values), x = blocks_and_values(format, 21, width), randn(3, width, dtype=dtype)
    bias = bias_shape and randn(*bias_shape, dtype=dtype)
    ours = matmul(x.to(device), data.to(device), bias if bias is None else bias.to(device), format, None, 0.5)
    assert_rounded_once(ours.cpu(), x.double() @ values.double().T * 0.5 + (0 if bias is None else bias.double()))
