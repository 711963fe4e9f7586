import json

import pytest

import lowprec
from tests import tiny_models


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return lambda arch: root / arch if (root / arch).exists() else tiny_models.build(arch, root / arch)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Eleven examples of unequal length, which no batch size here divides."""
    path = tmp_path_factory.mktemp("data") / "train.jsonl"
    rows = ({"input": f"what is {n}?", "output": "it is a number. " * (1 + n * 5 % 7)} for n in range(11))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def finetune(models, data, tmp_path):
    """Run the recipe on a tiny model, and return its output folder."""

    def run(name, *overrides, arch="llama", config=None):
        common = [f"model={models(arch)}", f"dataset.source={data}", f"output_dir={tmp_path / name}", "device=cpu"]
        lowprec.run("finetune", config, [*common, "optimizer.lr=3e-3", *overrides])
        return tmp_path / name

    return run
