"""What a training step does differently on a GPU."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter

from lowprec.kernels import attention, matmul
from lowprec.kernels.attention import Visibility
from lowprec.models import open_model
from lowprec.patching.accelerate import compile_layer
from lowprec.trainable.base import decoder_layers
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.predictions import Batch
from lowprec.training.objectives.sft import Sft
from tests import tiny_models


def packed(lengths, window=10**6):
    example = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    age = torch.arange(len(example))[:, None] - torch.arange(len(example))
    return (example[:, None] == example) & (age >= 0) & (age < window)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(2, 12))
def test_examples_are_found_in_a_mask_unless_a_window_cuts_one(lengths, window):
    visible = Visibility.from_mask(packed(lengths, window)[None])
    assert visible.causal_lengths == (lengths if window >= max(lengths) else None)
    assert visible.boundaries(torch.device("cpu")).tolist() == [0, *itertools.accumulate(lengths)]


@pytest.mark.parametrize("width", [64, 20])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 2e-2), (torch.float16, 2e-3), (torch.float32, 1e-5)])
def test_attention_without_padding_equals_a_masked_square_in_float64(place, width, dtype, bound):
    mask, generator = packed([5, 1, 70, 33]), torch.Generator().manual_seed(0)
    *inputs, slope = (torch.randn(len(mask), heads, width, generator=generator).to(dtype) for heads in (4, 2, 2, 4))
    ours = [x.to(place, copy=True).requires_grad_() for x in inputs]
    out = attention.causal_attention(*ours, Visibility.from_mask(mask[None]), 0.2, 0.0)
    q, k, v = exact = [x.double().requires_grad_() for x in inputs]
    scores = 0.2 * torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1))
    wanted = torch.einsum("hqk,khd->qhd", scores.where(mask, -torch.inf).softmax(-1), v.repeat_interleave(2, 1))
    got = out, *torch.autograd.grad(out, ours, slope.to(place))
    for a, b in zip(got, (wanted, *torch.autograd.grad(wanted, exact, slope.double())), strict=True):
        assert (a.cpu().double() - b).norm() < bound * b.norm()


def test_torch_accepts_the_flash_call_and_can_differentiate_it(monkeypatch):
    monkeypatch.setattr(attention, "_flash_serves", lambda *_: True)
    inputs = [torch.empty(9, heads, 64, dtype=torch.bfloat16, device="meta", requires_grad=True) for heads in (4, 2, 2)]
    out = attention.causal_attention(*inputs, Visibility.from_mask(packed([4, 5])[None]), 0.1, 0.0)
    assert out.shape == inputs[0].shape and "FlashAttention" in out.grad_fn.name()
    assert [x.shape for x in torch.autograd.grad(out.sum(), inputs)] == [x.shape for x in inputs]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_fp32_product_is_never_rounded_to_16_bits(place, dtype):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(rows, 96, generator=generator).to(dtype) for rows in (24, 40))
    bias = torch.randn(24, 40, generator=generator)
    exact = 0.5 * a.double() @ b.double().T + bias
    out = matmul.matmul(a.to(place), b.to(place), bias.to(place), None, torch.float32, 0.5)
    assert (out.cpu() - exact).norm() < torch.finfo(dtype).eps / 16 * exact.norm()  # rounding costs about eps / 5
    assert (matmul._unrounded(a.to(place), b.to(place).T).cpu() * 0.5 + bias - exact).norm() < 1e-5 * exact.norm()


@pytest.mark.slow
def test_further_layers_and_new_lengths_compile_nothing_more(place, tmp_path):
    source = open_model(tiny_models.build("llama", tmp_path, num_hidden_layers=10))
    model, counter, counts = Blueprint(source).build(place, torch.float16).train(), CompileCounter(), []
    torch.compiler.reset()
    for block in decoder_layers(model.model):
        compile_layer(block, place, backend=counter)
        block.register_forward_hook(torch.compiler.disable(lambda *_: counts.append(counter.frame_count)))
    for lengths in ([9, 12], [23], [30, 7, 11], [41], [5, 6]):
        model(Batch.pack([(torch.arange(n), torch.arange(n)) for n in lengths], place), Sft().loss).backward()
    assert 0 < counts[1] == counts[9]
    assert counts[11] == counts[-1]  # one example has no mask, and several have one
