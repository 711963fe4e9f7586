"""What the second release wrote still opens, whole, and resumes."""

import json
import shutil
from pathlib import Path

import pytest

import lowprec
from lowprec.models import open_model
from tests.release.second import commands

HERE = Path(__file__).parent
RESULTS = json.loads((HERE / "files" / "results.json").read_bytes())


@pytest.fixture(autouse=True)
def among_the_files(tmp_path, monkeypatch, use_kernels):
    use_kernels("portable")
    folder = shutil.copytree(HERE / "files", tmp_path / "files")
    shutil.copytree(HERE.parent / "files" / "model", folder / "model")
    for name in ("train.jsonl", "held_out.jsonl"):
        shutil.copyfile(HERE.parent / "files" / name, folder / name)
    commands.relocate(folder, commands.PLACE, folder.as_posix())
    monkeypatch.chdir(folder)


@pytest.mark.parametrize("model", RESULTS["held_out_loss"])
def test_a_stored_model_has_the_released_loss(model):
    assert commands.loss(model) == pytest.approx(RESULTS["held_out_loss"][model], rel=1e-4)


@pytest.mark.parametrize("name", ["task", "task-dataset-val", "dpo", "gptq-base"])
def test_a_checkpoint_resumes_to_the_released_loss(name):
    report = commands.finetune(name, "out", f"resume_from_checkpoint=checkpoints/{name}")
    assert report["steps"] == commands.STEPS
    assert report["loss"] == pytest.approx(RESULTS["final_loss"][name], rel=5e-3)


@pytest.mark.parametrize("model", ["run", "task.gguf", "checkpoints/task", "checkpoints/task-dataset-val"])
def test_a_model_remembers_its_training(model):
    info = open_model(model).training_info
    assert info.system == commands.SYSTEM
    assert info.template == {"input": "Ticket: {text}"}
    assert info.column_map == {"output": "team"}
    assert sorted(info.labels) == commands.LABELS
    assert info.metric == ["exact_match"]


def test_a_finished_run_is_scored_on_the_rows_that_it_held_out():
    def rows(folder):
        lines = Path(folder, "predictions.jsonl").read_text(encoding="utf-8").splitlines()
        return sorted(json.dumps([row["prompt"], row["expected"]]) for row in map(json.loads, lines))

    lowprec.run("quantize", "quantization", ["model=run", "quantizer.format=q8_0", "device=cpu", "output_dir=out"])
    assert len(rows("out")) == 12 and rows("out") == rows("run")


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_finished_run_counts_as_having_learned_its_training_rows(is_edited):
    def prompts(folder):
        lines = Path(folder, "predictions.jsonl").read_text(encoding="utf-8").splitlines()
        return {json.loads(line)["prompt"] for line in lines}

    if is_edited:
        data = Path("tickets.jsonl")
        data.write_text("\n".join(reversed(data.read_text(encoding="utf-8").splitlines())), encoding="utf-8")
    commands.finetune("task", "out", "model=run", "seed=7")
    assert prompts("out") <= prompts("run")
