import csv
import itertools
import json

import pytest

import lowprec
from lowprec.testing import tiny_encoder

TOPICS = {"billing": "zzz", "delivery": "qqq", "login_trouble": "777"}  # a word that gives each label away
FILLERS = [" ".join(words) for words in itertools.permutations(["the", "and", "what", "you", "with", "this"], 2)]


def tickets(fillers=FILLERS[:12], topics=TOPICS):
    return [{"text": f"{filler} {word}", "label": label} for filler in fillers for label, word in topics.items()]


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return path


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("encoder"))


def run_task(model, data, folder, **more):
    settings = {"model": model, "dataset.source": data, "output_dir": folder, "device": "cpu"}
    return lowprec.run("finetune", "task", settings | {"epochs": 3, "batch_size": 8, "optimizer.lr": 1e-3} | more)


@pytest.fixture(scope="session")
def classifier(encoder, tmp_path_factory):
    """A run's folder and its report."""
    root = tmp_path_factory.mktemp("classifier")
    return root / "run", run_task(encoder, write(root / "tickets.csv", tickets()), root / "run", folds=3)


@pytest.fixture
def learn(encoder, tmp_path):
    """Train on rows, by default with no folds. Gives the folder and the report."""

    def run(rows, name="run", model=encoder, suffix="csv", **more):
        data = write(tmp_path / f"{name}.{suffix}", rows)
        return tmp_path / name, run_task(model, data, tmp_path / name, **{"folds": 0, "val_fraction": 0} | more)

    return run
