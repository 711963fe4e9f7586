"""A classifier on several ranks."""

import shutil

import numpy as np
import pytest

import lowprec
from tests.labels.conftest import encoder, run_task, tickets, write  # noqa: F401

pytestmark = pytest.mark.slow


def _run(model, data, folder, settings):
    return run_task(model, data, folder, **settings)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_follow_one_process(ranks, encoder, tmp_path, strategy):  # noqa: F811
    config = encoder / "config.json"  # each rank has its own dropout
    quiet = tmp_path / "encoder"
    shutil.copytree(encoder, quiet)
    (quiet / "config.json").write_text(config.read_text().replace('_prob": 0.1', '_prob": 0.0'))
    data, settings = write(tmp_path / "a.csv", tickets()), {"dtype": "fp32", "folds": 3, "val_fraction": 0.2}
    alone = _run(quiet, data, tmp_path / "one", settings)
    spread = settings | {"batch_size": 4, "distributed.strategy": strategy}
    reports = ranks(2)(_run, quiet, data, tmp_path / "two", spread)
    assert reports[0] == reports[1] and reports[0]["ranks"] == 2
    assert reports[0]["threshold"] == pytest.approx(alone["threshold"], abs=5e-3)
    one, two = (lowprec.load(tmp_path / name).chat("is zzq").probabilities for name in ("one", "two"))
    assert np.allclose(list(one.values()), list(two.values()), atol=5e-3)
