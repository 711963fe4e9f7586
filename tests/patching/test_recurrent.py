"""Hybrids keep the examples of a row apart, and give the stock model's gradient."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from lowprec.kernels import matmul
from lowprec.models import open_model
from lowprec.nn.recurrent import causal_convolution
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.predictions import Batch
from tests import tiny_models

CPU = torch.device("cpu")
EXAMPLES = [torch.randint(250, (n,), generator=torch.Generator().manual_seed(n)) for n in (9, 70, 2, 64, 131, 30)]


def summed_loss(model):
    return model(Batch.pack([(ids, ids) for ids in EXAMPLES], CPU), lambda predictions: -predictions.log_probs().sum())


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(1, 4))
def test_a_convolution_is_each_examples_own(lengths, length):
    generator = torch.Generator().manual_seed(length)
    x, taps, bias = (torch.randn(shape, generator=generator) for shape in ((sum(lengths), 5), (5, length), (5,)))
    expected = [
        bias + sum(taps[:, -1 - age].double() * example[place - age] for age in range(min(length, place + 1)))
        for example in x.split(lengths)
        for place in range(len(example))
    ]
    torch.testing.assert_close(causal_convolution(x, taps, bias, lengths), torch.stack(expected).float())


@pytest.mark.parametrize(("arch", "recompute"), [("qwen3_5", False), ("qwen3_5_moe", True), ("lfm2", False)])
def test_a_packed_row_gives_the_gradient_of_its_examples_alone(arch, recompute, tmp_path):
    folder = tiny_models.build(arch, tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = sum(stock(ids[None], labels=ids[None]).loss * (len(ids) - 1) for ids in EXAMPLES)
    expected.backward()
    model = Blueprint(open_model(folder)).build(CPU, torch.float32).train()
    assert model.packs
    if recompute:
        model.recompute_activations()
    loss = summed_loss(model)
    loss.backward()
    torch.testing.assert_close(loss, expected)
    for (name, ours), theirs in zip(model.model.named_parameters(), stock.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm(), name


@pytest.mark.parametrize("arch", ["qwen3_5_moe", "lfm2_moe"])
def test_no_product_takes_torchs_16_bit_path(arch, tmp_path):
    slow = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            is_product = any(word in function.__name__ for word in ("conv", "mm", "triangular"))
            if function.namespace == "aten" and is_product and args[0].dtype == torch.bfloat16:
                slow.append(function.__name__)
            return function(*args, **kwargs or {})

    model = Blueprint(open_model(tiny_models.build(arch, tmp_path))).build(CPU, torch.bfloat16).train()
    with Watch():
        summed_loss(model).backward()
    assert model.packs and (slow == [] or matmul.onednn_is_faster(torch.bfloat16))
