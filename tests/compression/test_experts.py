"""GPTQ on experts, judged on tokens that it has not seen."""

import pytest
import torch
from torch import nn

from lowprec.compression.gptq import experts
from lowprec.quant import dequantize, quantize

WIDTH = 128


class Stock(nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.gate_up_proj = torch.randn(3, 64, WIDTH, generator=generator)

    def forward(self, x, choices):
        return x


def errors(few):
    """For an expert with most tokens, one with `few` and one with none: GPTQ's error over plain rounding's."""
    generator = torch.Generator().manual_seed(0)
    module, mixing = Stock(generator), torch.randn(WIDTH, WIDTH, generator=generator) * torch.logspace(0, -2, WIDTH)
    seen, unseen = (torch.randn(2, 1000, WIDTH, generator=generator) @ mixing.T).unbind()
    inputs = experts.RoutedInputs(module)
    module(seen, (torch.arange(1000) < few).long()[:, None])
    [(_, blocks)] = inputs.rounded({"gate_up_proj": "q4_0"})
    weights = module.gate_up_proj.flatten(0, 1)
    ours, plain = ((dequantize(each) - weights) @ unseen.T for each in (blocks, quantize(weights, "q4_0")))
    return ours.view(3, -1).norm(dim=1) / plain.view(3, -1).norm(dim=1)


@pytest.mark.parametrize("few", [1, 10])
def test_an_expert_that_saw_few_tokens_or_none_gains_nearly_as_much_as_a_busy_one(few):
    busy, *rare = errors(few)
    assert busy < 0.7 and max(rare) < 1.1 * busy
