"""An encoder's step on two ranks is that of one process with all the texts."""

import pytest
import torch
import torch.distributed as dist

from lowprec.distributed.ddp import replicate
from lowprec.distributed.fsdp import shard
from lowprec.encoders.batch import PackedTexts
from lowprec.encoders.packed import PackedEncoder
from lowprec.encoders.pooling import Pooling
from lowprec.optim.shards import whole
from lowprec.training.settings import OptimizerConfig, TrainingConfig
from lowprec.training.updater import Updater
from tests.encoders.tiny import random_texts, tiny_encoder


def _trained(family, strategy):
    encoder, replica = PackedEncoder(tiny_encoder(family), Pooling(), sparse_gradient=strategy is None), None
    if strategy == "ddp":
        replica = replicate(encoder, torch.float32, encoder(PackedTexts.of([[2]])).sum())
    elif strategy == "fsdp":
        shard(encoder, encoder.layers, torch.device("cpu"), torch.float32)
        encoder.recompute_activations()
    trained = {name: each for name, each in encoder.named_parameters() if each.requires_grad}
    cfg = TrainingConfig(model="none", optimizer=OptimizerConfig(lr=0.01, eps=1e-3, weight_decay=0.1))
    updater = Updater(cfg, trained, torch.float32, replica, lazy=[encoder.token_table])
    for step in range(2):
        texts = random_texts((5, 9, 3, 20 + step))
        passes = texts if strategy is None else texts[dist.get_rank() :: 2]
        updater.begin(step, 1.0)
        for text in passes:
            last = text is passes[-1]
            updater.backward(updater.forward(encoder, PackedTexts.of([text]), last=last)[0, :9].sum(), last)
        updater.finish()
    return {name: whole(each).numpy() for name, each in trained.items()}


@pytest.mark.parametrize(("family", "strategy"), [("bert", "ddp"), ("mpnet", "fsdp"), ("modernbert", "fsdp")])
def test_ranks_agree_with_one_process(ranks, family, strategy):
    expected = _trained(family, None)
    for got in ranks(2)(_trained, family, strategy):
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
