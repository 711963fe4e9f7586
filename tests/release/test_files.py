"""What the release wrote still opens and resumes, and its recipes still give its results. Public names only.

torch's own fp32 operations differ in their last bits from one CPU to another, and a few roundings then go the other
way. So most values must be the release's exactly, and the rest close.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import load_file

import lowprec
from tests.release import commands

HERE = Path(__file__).parent
RESULTS = json.loads((HERE / "files" / "results.json").read_bytes())
both_recipes = pytest.mark.parametrize("copied", [False, True], ids=["built-in", "released copy"])


@pytest.fixture(autouse=True)
def among_the_files(tmp_path, monkeypatch, use_kernels):
    use_kernels("portable")
    monkeypatch.chdir(shutil.copytree(HERE / "files", tmp_path / "files"))


def recipe(name, copied):
    return HERE / "recipes" / f"{name}.py" if copied else name


def flat(path):
    return torch.cat([tensor.float().flatten() for _, tensor in sorted(load_file(path).items())])


@both_recipes
@pytest.mark.parametrize("config", commands.FINETUNES)
def test_a_checkpoint_resumes_to_the_released_weights(config, copied):
    resume = f"resume_from_checkpoint=checkpoints/{config}"
    report = commands.finetune(config, "out", resume, recipe=recipe("finetune", copied))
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


def test_the_released_evaluate_recipe_applies_an_adapter():
    loss = commands.loss("model", "adapter=adapter", "reference=model", recipe=recipe("evaluate", copied=True))
    assert loss == pytest.approx(RESULTS["held_out_loss"]["adapter"], rel=1e-4)


@both_recipes
@pytest.mark.parametrize("name", commands.QUANTIZERS)
def test_a_quantizer_writes_the_released_tensors(name, copied):
    report = commands.quantize(name, "out", recipe=recipe("quantize", copied))
    ours, released = GGUFReader("out/model.gguf").tensors, GGUFReader(f"gguf/{name}.gguf").tensors
    assert {(t.name, t.tensor_type, *t.shape) for t in ours} == {(t.name, t.tensor_type, *t.shape) for t in released}
    data = {tensor.name: tensor.data for tensor in ours}
    equal = np.concatenate([(data[tensor.name] == tensor.data).ravel() for tensor in released])
    # gptq passes each rounding on to later ones, so one that goes the other way changes many.
    assert equal.mean() >= (1 if name.startswith("rtn") else 0.6)
    assert report["kl_divergence"] == pytest.approx(RESULTS["kl_divergence"][name], rel=0.2)


@both_recipes
@pytest.mark.parametrize("model", RESULTS["answer"])
def test_a_seed_samples_the_released_answer(model, copied):
    assert commands.sample(model, recipe=recipe("generate", copied)) == RESULTS["answer"][model]
