"""Scores, the best model, and what a result remembers, through the recipes as a user runs them."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import lowprec
from lowprec.chat.prompts import prompt_ids
from lowprec.models import open_model
from lowprec.scoring import report as page
from lowprec.training import loop
from tests import tiny_models

LABELS = {"a": "the", "b": "with", "c": "<i>"}
SYSTEM = "Sort it."
COLUMNS = {"dataset.template.input": "Is {note}?", "dataset.column_map.output": "kind", "dataset.system": SYSTEM}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("task")
    rows = [f"{letter * (1 + n % 4)} {n},{label}" for n in range(12) for letter, label in LABELS.items()]
    (root / "data.csv").write_text("\n".join(["Note,Kind", *rows]))
    model = tiny_models.build("llama", root / "model")
    return {"model": model, "dataset.source": root / "data.csv", "val_fraction": 0.25, "device": "cpu", **COLUMNS}


@pytest.fixture(scope="module")
def tuned(settings):
    folder = settings["model"].parent / "tuned"
    more = {"output_dir": folder, "optimizer.lr": 1e-2, "epochs": 6, "generation.choices": "labels"}
    return folder, lowprec.run("finetune", "task", settings | more)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_task_config_reports_the_score_before_and_after(tuned):
    folder, report = tuned
    scored = {line["step"]: line["val_exact_match"] for line in lines(folder / "metrics.jsonl") if "val_loss" in line}
    assert (
        report["initial_scores"]["exact_match"] == scored[0] < report["scores"]["exact_match"] == max(scored.values())
    )
    assert scored[report["best_step"]] == max(scored.values()) and report["invalid_labels"] == 0
    html = (folder / "report.html").read_text()
    assert "Untuned" in html and "&lt;i&gt;" in html and "<i>" not in html
    assert not list(folder.glob(".best*"))


def test_later_commands_need_only_the_model(tuned, settings, tmp_path, capsys):
    folder, trained = tuned
    quantized = lowprec.run("quantize", None, {"model": folder, "quantizer.format": "q4_0", "output_dir": "q"})
    assert "Calibrating on the data that the model was trained on" in capsys.readouterr().err
    assert quantized["initial_scores"] == trained["scores"] and quantized["scored_examples"] == 9
    assert SYSTEM in (tmp_path / "q" / "Modelfile").read_text()
    assert os.fsencode(settings["dataset.source"]) not in (tmp_path / "q" / "model.gguf").read_bytes()

    data = settings["dataset.source"]
    report = lowprec.run("evaluate", None, {"model": "q", "dataset.source": data, "reference": settings["model"]})
    predictions = lines(tmp_path / "runs" / "evaluate-1" / "predictions.jsonl")
    assert predictions[0].keys() == {
        *["prompt", "expected", "completion", "confidence", "needs_review", "exact_match"],
        *["trained_on", "Note", "Kind"],
    }
    right = sum(row["completion"] == row["expected"] for row in predictions if "trained_on" not in row) / 9
    low, high = report["intervals"]["exact_match"]
    assert low < report["scores"]["exact_match"] == right <= high and report["reference_scores"]["exact_match"] < right

    capsys.readouterr()
    lowprec.run("generate", None, {"model": "q", "prompts_file": data, "choices": "labels", "batch_size": 8})
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["completion"] for row in printed] == [row["completion"] for row in predictions]
    assert printed[0].keys() == {"Note", "Kind", "completion", "confidence", "needs_review"}

    model = lowprec.load("q", device="cpu")
    assert model.batch([row["Note"] for row in printed], choices="labels") == [row["completion"] for row in printed]
    assert "".join(model.stream("a 0", max_new_tokens=5)) == model.chat(
        [{"role": "user", "content": "Is a 0?"}], max_new_tokens=5
    )
    with pytest.raises(lowprec.ConfigError, match="Unknown key 'max_tokens'"):
        model.chat("a", max_tokens=3)


@pytest.mark.parametrize(
    ("overrides", "prompt", "system"),
    [
        ({}, "Is x?", SYSTEM),
        ({"system": "Mine"}, "Is x?", "Mine"),
        ({"system": ""}, "Is x?", None),
        ({"as_trained": False}, "x", None),
    ],
)
def test_what_the_user_sets_comes_first(overrides, prompt, system, tuned):
    report = lowprec.run("generate", None, {"model": tuned[0], "prompt": "x", "max_new_tokens": 1} | overrides)
    assert report["prompt_tokens"] == len(prompt_ids(open_model(tuned[0]).tokenizer, prompt, system))


def test_a_function_gets_the_completion_and_the_rows_own_columns(tuned, settings, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def same(completion, record):\n    return 0.5 * (completion == record['Kind'] == record['kind'])\n"
        "def broken(completion, record):\n    return record['absent']\n"
    )
    keys = {"model": tuned[0], "dataset.source": settings["dataset.source"], "dataset.max_examples": 6}
    scores = lowprec.run("evaluate", None, keys | {"metric": ["mine.py:same", "exact_match"]})["scores"]
    assert scores["same"] == scores["exact_match"] / 2 > 0
    with pytest.raises(lowprec.RunError, match="broken failed on .*line 2: KeyError"):
        lowprec.run("evaluate", None, keys | {"metric": "mine.py:broken"})


@pytest.mark.parametrize("change", ["code", "schema", "other file", "pipe", "type", "newer"])
def test_a_strangers_model_runs_nothing_and_reads_nothing_else(change, tuned, settings, tmp_path, capsys):
    folder = shutil.copytree(tuned[0], tmp_path / "theirs", ignore=shutil.ignore_patterns("checkpoints"))
    stored = json.loads((folder / "lowprec_training.json").read_text())
    (tmp_path / "code.py").write_text("open('ran', 'w')\nf = max")
    (tmp_path / "schema.json").write_text('{"const": "secret"}')
    (tmp_path / "other.csv").write_text(settings["dataset.source"].read_text().replace("a", "z"))
    os.mkfifo(tmp_path / "pipe.csv")
    stored |= {
        "code": {"metric": ["code.py:f"], "trust_remote_code": True},
        "schema": {"generation": {"json_schema": "schema.json"}},
        "type": {"labels": [["a"]]},
        "newer": {"format_version": 3},
    }.get(change, {})
    if name := {"other file": "other.csv", "pipe": "pipe.csv"}.get(change):
        record = json.loads((folder / "lowprec_run.json").read_text())
        record["training_data"]["files"][0]["path"] = str(tmp_path / name)
        (folder / "lowprec_run.json").write_text(json.dumps(record))
    (folder / "lowprec_training.json").write_text(json.dumps(stored))
    assert "scores" not in lowprec.run("quantize", None, {"model": folder})
    assert not (tmp_path / "ran").exists() and "Data: " not in capsys.readouterr().err


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


WORSENING = "import os\ndef f(completion, record):\n    return -abs(int(os.environ.get('STEP', 0)) - 2)\n"


@pytest.mark.parametrize(
    "kind", [{}, *map(slow, [{"lora.rank": 2}, {"dtype": "fp32"}, {"qat.format": "q4_0"}])], ids=str
)
def test_the_best_model_and_the_patience_survive_an_interrupt(kind, settings, tmp_path, monkeypatch):
    """The metric is best at step 2, so patience ends the run at step 5."""
    (tmp_path / "m.py").write_text(WORSENING)
    train_step, interrupts = loop.train_step, []

    def stepping(model, updater, run, step):
        monkeypatch.setenv("STEP", str(step))
        if step in interrupts:
            os.kill(os.getpid(), 2)
        return train_step(model, updater, run, step)

    monkeypatch.setattr(loop, "train_step", stepping)
    plain = settings | kind | {"optimizer.lr": 1e-2, "lr_scheduler.name": "constant", "val_fraction": 0.1}
    lowprec.run("finetune", None, plain | {"max_steps": 2, "output_dir": "two"})
    monkeypatch.delenv("STEP")
    chosen = {"metric": "m.py:f", "generation.max_new_tokens": 2, "keep_best": True, "patience": 3}
    chosen |= plain | {"max_steps": 9, "run_val_every_n_steps": 1, "output_dir": "best", "resume_from_checkpoint": True}
    interrupts.append(4)
    with pytest.raises(KeyboardInterrupt):
        lowprec.run("finetune", None, chosen)
    with pytest.raises(lowprec.ConfigError, match="metric was f and is now exact_match"):
        lowprec.run("finetune", None, chosen | {"metric": "exact_match"})
    for _ in range(2):  # the second finds the run finished
        report = lowprec.run("finetune", None, chosen)
        assert (report["steps"], report["best_step"], report["initial_scores"]) == (5, 2, {"f": -2})
        best, two = (load_file(tmp_path / name / "model.safetensors") for name in ("best", "two"))
        assert all(torch.equal(best[name], two[name]) for name in two)
    assert [line["val_f"] for line in lines(tmp_path / "best" / "metrics.jsonl") if "val_f" in line] == [
        -2,
        -1,
        0,
        -1,
        -2,
        -3,
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"val_fraction": 0}, "metric needs held-out data"),
        ({"val_fraction": 0, "metric": None}, "keep_best needs held-out data"),
        ({"metric": "accuracy"}, "Use exact_match, json"),
        ({"metric": "absent.py:f"}, "names no file"),
        ({"metric": "json"}, "finds no json in the expected answer"),
        ({"metric": None, "generation.n": 2}, "Set a metric"),
        ({"generation.temperature": -1}, "temperature"),
        ({"patience": 0}, "patience must be above 0"),
    ],
)
def test_mistakes_are_found_before_training(overrides, message, settings, tmp_path):
    with pytest.raises(lowprec.ConfigError, match=message):
        lowprec.run("finetune", "task", settings | overrides)
    assert not (tmp_path / "runs").exists()


def test_the_first_loss_does_not_flatten_the_curve():
    chart = page._chart("Validation loss", list(enumerate([4.0, 0.52, 0.5, 0.48, 0.49])), False)
    heights = [y for _, y, _ in chart["points"][1:]]
    assert max(heights) - min(heights) > 100 and "from 4" in chart["note"]
