"""Encoders on an accelerator, against transformers on the CPU."""

import pytest
import torch

from lowprec.encoders.batch import PackedTexts
from lowprec.encoders.packed import PackedEncoder
from lowprec.encoders.pooling import Pooling
from lowprec.optim import AdamW
from tests.encoders.test_packed import assert_matches_transformers
from tests.encoders.tiny import random_texts, tiny_encoder

TEXTS = random_texts((3, 14))


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_without_triton(accelerator, family):
    assert_matches_transformers(family, torch.bfloat16, accelerator, TEXTS)


@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
def test_with_triton(card, triton, family):
    assert_matches_transformers(family, torch.float16, card, TEXTS)


def test_a_step_with_dropout_moves_only_the_rows_used(either):
    encoder = PackedEncoder(tiny_encoder("bert").to(either, torch.bfloat16), Pooling()).train()
    optimizer, before = AdamW(encoder.parameters(), 0.01), encoder.token_table.detach().cpu().clone()
    optimizer.lazy.add(encoder.token_table)
    encoder(PackedTexts.of(TEXTS)).square().sum().backward()
    optimizer.step()
    moved = (encoder.token_table.detach().cpu() != before).any(1).nonzero().flatten()
    assert set(moved.tolist()) == {token for text in TEXTS for token in text}
