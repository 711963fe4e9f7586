"""Encoders on an accelerator, against transformers on the CPU."""

import pytest
import torch

import lowprec
from lowprec import testing
from lowprec.encoders.batch import PackedTexts
from lowprec.encoders.packed import PackedEncoder
from lowprec.encoders.pooling import Pooling
from lowprec.optim import AdamW
from tests.encoders.test_packed import assert_matches_transformers
from tests.encoders.tiny import random_texts, tiny_encoder
from tests.labels.conftest import FILLERS, run_task, tickets, write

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


@pytest.mark.parametrize("more", [{"dtype": "fp16"}, {"lora.rank": 2}])
def test_a_classifier_learns_as_on_the_cpu(either, tmp_path, more):
    encoder = testing.tiny_encoder(tmp_path / "encoder")
    rows = [*tickets(FILLERS[:3]), {"text": "is zzz", "label": ""}]
    data, settings = write(tmp_path / "a.csv", rows), {"max_steps": 2, "folds": 2} | more
    here = run_task(encoder, data, tmp_path / "cpu", **settings)
    there = run_task(encoder, data, tmp_path / "gpu", **settings, device=str(either))
    assert there["device"] != "cpu" and there["loss"] == pytest.approx(here["loss"], abs=0.1)
    assert lowprec.load(tmp_path / "gpu").chat("the and qqq") == "delivery"
