"""Updating only the rows of a table that a step has used."""

import pytest
import torch

from lowprec.nn.matrix import sparse_lookup
from lowprec.optim import AdamW
from lowprec.training.settings import OptimizerConfig, TrainingConfig
from lowprec.training.updater import Updater
from tests.numbers import DTYPES, randn

STEPS = [[[1, 4, 4], [4, 7]], [[2], [1, 9, 1]], [[7, 7], [4]]]  # the ids of each pass


def loss(table, ids, sparse):
    ids = torch.tensor(ids)
    rows = sparse_lookup(table, ids) if sparse else torch.nn.functional.embedding(ids, table)
    return (rows.float() * randn(*rows.shape).sign()).sum() / 4  # whose gradients add up exactly in every dtype


def test_it_is_torchs_sparse_adam():
    ours, theirs = (torch.nn.Parameter(randn(10, 130)) for _ in range(2))
    optimizers = AdamW([ours], 0.1, weight_decay=0), torch.optim.SparseAdam([theirs], 0.1)
    for table, optimizer in zip((ours, theirs), optimizers, strict=True):
        for ids in ([1, 4], [2, 1], [4, 7]):
            loss(table, ids, True).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def trained(dtype, sparse, **optimizer):
    table = torch.nn.Parameter(randn(10, 130, dtype=dtype))
    cfg = TrainingConfig(model="none", optimizer=OptimizerConfig(lr=0.1, **optimizer), clip_grad_norm=1.0)
    updater, norms = Updater(cfg, {"table": table}, dtype, lazy=[table]), []
    for step, passes in enumerate(STEPS):
        updater.begin(step, 1.0)
        for ids in passes:
            updater.backward(loss(table, ids, sparse), ids is passes[-1])
        norms.append(updater.finish())
    return table.detach(), norms


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("optimizer", [{"weight_decay": 0.1}, {"state_bits": 8, "rounding": "kahan"}])
def test_sparse_and_dense_gradients_give_one_result_through_passes_clipping_and_scaling(dtype, optimizer):
    (sparse, sparse_norms), (dense, dense_norms) = (trained(dtype, each, **optimizer) for each in (True, False))
    assert torch.equal(sparse, dense) and sparse_norms == dense_norms and min(sparse_norms) > 1
    assert (sparse != randn(10, 130, dtype=dtype)).any(1).nonzero().flatten().tolist() == [1, 2, 4, 7, 9]


def test_another_optimizer_gets_a_dense_gradient():
    sparse, dense = (trained(torch.float32, each, _component_="torch.optim.AdamW")[0] for each in (True, False))
    assert torch.equal(sparse, dense)
