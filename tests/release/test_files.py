"""What the release wrote still opens and resumes.

torch's own fp32 operations differ in their last bits from one CPU to another, and a few roundings then go the other
way. So most values must be the release's exactly, and the rest close.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lowprec
from tests.release import commands

HERE = Path(__file__).parent
RESULTS = json.loads((HERE / "files" / "results.json").read_bytes())


@pytest.fixture(autouse=True)
def among_the_files(tmp_path, monkeypatch, use_kernels):
    use_kernels("portable")
    monkeypatch.chdir(shutil.copytree(HERE / "files", tmp_path / "files"))


def flat(path):
    return torch.cat([tensor.float().flatten() for _, tensor in sorted(load_file(path).items())])


@pytest.mark.parametrize("config", commands.FINETUNES)
def test_a_checkpoint_resumes_to_the_released_weights(config):
    resume = f"resume_from_checkpoint=checkpoints/{config}"
    report = commands.finetune(config, "out", resume)
    assert report["steps"] == commands.STEPS
    assert report["loss"] == pytest.approx(RESULTS["final_loss"][config], rel=2e-3)

    file, folder = ("adapter_model", "out/adapter") if "lora" in config else ("model", "out")
    saved, ours = flat(f"checkpoints/{config}/{file}.safetensors"), flat(f"{folder}/{file}.safetensors")
    released = flat(f"resumed/{config}.safetensors")
    assert torch.dist(ours, released) < 0.25 * torch.dist(saved, released)
    # With other rounding bits, as from a new numbering of the parameters, about half would be equal.
    assert (ours == released).float().mean() > 0.8


def test_a_saved_config_repeats_its_run():
    report = lowprec.run("finetune", "recipe.yaml", ["output_dir=out"])
    assert report["loss"] == pytest.approx(RESULTS["final_loss"]["lora"], rel=2e-3)


@pytest.mark.parametrize("model", RESULTS["held_out_loss"])
def test_a_stored_model_has_the_released_loss(model):
    assert commands.loss(model) == pytest.approx(RESULTS["held_out_loss"][model], rel=1e-4)


def test_a_stored_adapter_applies_to_a_named_base():
    loss = commands.loss("model", "adapter=adapter", "reference=model")
    assert loss == pytest.approx(RESULTS["held_out_loss"]["adapter"], rel=1e-4)
