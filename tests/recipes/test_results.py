"""A folder has one current result, and exit 0 means that it was written."""

import concurrent.futures
import os
import shlex
import signal
import subprocess
import sys

import pytest
import torch
import transformers

import lowprec
from lowprec import ConfigError, cli
from lowprec.models import open_model
from lowprec.models.source import ModelSource
from lowprec.models.weights import read_weights
from lowprec.nn.lora import LoraLinear
from lowprec.testing import tiny_model
from lowprec.trainable import saving as save
from lowprec.training import loop
from tests.training.outputs import metrics, report, same_weights


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("recipe", ["finetune", "quantize", "generate", "evaluate"])
def test_a_failed_download_costs_no_earlier_result(recipe, model, tmp_path, monkeypatch):
    def fail(self):
        raise ConfigError("could not be fetched")

    (earlier := tmp_path / "report.json").write_text("{}")
    monkeypatch.setattr(ModelSource, "weight_files", fail)
    with pytest.raises(ConfigError, match="could not be fetched"):
        lowprec.run(recipe, overrides=[f"model={model}", f"output_dir={tmp_path}", "overwrite=true"])
    assert earlier.exists()


def settings(model, folder, *more):
    return [f"model={model}", f"output_dir={folder}", "dataset.max_examples=2", "device=cpu", *more]


def printed(said, label):
    return shlex.split(said.rpartition(f"{label}: tune")[2].splitlines()[0])


def test_going_back_to_an_earlier_checkpoint_sets_the_later_ones_aside(model, tmp_path, monkeypatch, capsys):
    def interrupted(model, updater, run, step, plain=loop.train_step):
        if step == 3:
            signal.raise_signal(signal.SIGINT)
        return plain(model, updater, run, step)

    out = tmp_path / "out"
    lowprec.run("finetune", None, settings(model, out, "max_steps=4", "save_every_n_steps=2"))
    again = ["max_steps=4", "optimizer.lr=1e-2", f"resume_from_checkpoint={out / 'checkpoints/step-000002'}"]
    lowprec.run("finetune", None, settings(model, tmp_path / "unbroken", *again))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "train_step", interrupted)
        lowprec.run("finetune", None, settings(model, out, *again))
    assert not (out / "model.safetensors").exists() and not (out / "report.json").exists()
    assert cli.main(printed(capsys.readouterr().err, "To resume")) == 0
    assert same_weights(out, tmp_path / "unbroken") and metrics(out, "lr") == metrics(tmp_path / "unbroken", "lr")
    aside = out / "superseded/1"
    assert same_weights(aside, aside / "checkpoints/step-000004") and not same_weights(aside, out)
    assert report(aside)["steps"] == 4 and "0.01" not in (aside / "recipe.yaml").read_text()


def test_no_earlier_weights_outlive_an_extended_run(model, tmp_path, monkeypatch):
    monkeypatch.setattr(save, "_SHARD_BYTES", 50_000)
    lowprec.run("finetune", None, settings(model, tmp_path, "max_steps=1"))
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path).save_pretrained(tmp_path)
    (tmp_path / "model.gguf").write_text("the user's own export")
    assert (tmp_path / "model.safetensors").exists()
    lowprec.run("finetune", None, settings(model, tmp_path, "max_steps=2", "resume_from_checkpoint=true"))
    assert same_weights(tmp_path, tmp_path / "checkpoints/step-000002")
    assert not (tmp_path / "model.safetensors").exists() and not (tmp_path / "model.gguf").exists()
    assert (tmp_path / "superseded/1/model.gguf").read_text() == "the user's own export"


@pytest.mark.slow
def test_a_run_finishes_when_the_reader_of_its_output_has_gone(model, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "lowprec", "run", "finetune", *settings(model, tmp_path)]
    code = subprocess.run(command, stdout=writing, stderr=writing).returncode
    os.close(writing)
    assert code in (0, 1) and report(tmp_path)["steps"] == 1


def test_a_log_has_plain_lines_and_the_next_command_runs_whatever_the_folders_name(model, tmp_path, capfd):
    assert cli.main(["run", "finetune", *settings(model, tmp_path / r"\${seed}", "max_steps=2")]) == 0
    said = capfd.readouterr().err
    assert "\r" not in said and "\nStep 2/2 " in said and "\n\n" not in said
    assert cli.main([*printed(said, "Next"), f"output_dir={tmp_path / 'gguf'}", "quantizer.format=f16"]) == 0


def test_runs_in_two_threads_take_turns_and_leave_no_trace(model, tmp_path):
    def run(name):
        return lowprec.run("finetune", "lora", settings(model, tmp_path / name, "max_steps=2", "lora.dropout=0.5"))

    transformers.logging.set_verbosity_warning()
    random_state = torch.get_rng_state()
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert len(list(threads.map(run, "ab"))) == 2
    assert same_weights(tmp_path / "a", tmp_path / "b") and torch.get_default_dtype() == torch.float32
    assert torch.equal(torch.get_rng_state(), random_state)
    assert transformers.logging.get_verbosity() == transformers.logging.WARNING


def test_an_optimizer_of_matrices_only_is_refused_unless_all_are(model, tmp_path):
    muon = settings(model, tmp_path / "out", "optimizer._component_=torch.optim.Muon", "dtype=fp32")
    assert cli.main(["validate", "full", *muon]) == 2
    assert lowprec.run("finetune", "lora", muon)["steps"] == 1


def test_a_merge_is_saved_in_fp32_only_when_16_bits_raise_the_loss(model, tmp_path, monkeypatch, capsys):
    result = lowprec.run("finetune", "lora", settings(model, tmp_path / "small", "optimizer.lr=1e-5", "dtype=bf16"))
    assert result["merge_drift"] > 0.25 and "saved in fp32" not in capsys.readouterr().err
    monkeypatch.setattr(LoraLinear, "merged_weight", lambda layer: layer.weight)  # it loses everything
    lowprec.run("finetune", "lora", settings(model, tmp_path / "lost", "optimizer.lr=1e-2", "max_steps=9"))
    assert "saved in fp32" in capsys.readouterr().err
    base, learned, merged = merge_of(model, tmp_path / "lost")
    torch.testing.assert_close(merged, base + learned, atol=1e-7, rtol=1e-6)


def merge_of(model, folder):
    """The adapted weights in bf16, their update, and the merged model's, each as one vector."""
    updates = open_model(folder / "adapter").adapter.updates
    base, merged = (dict(read_weights(open_model(each))) for each in (model, folder))
    parts = [
        (base[name].bfloat16().float(), update.scale * update.up.float() @ update.down.float(), merged[name])
        for name, update in updates.items()
    ]
    return [torch.cat([matrix.flatten() for matrix in each]) for each in zip(*parts, strict=True)]


def test_a_merge_that_loses_by_rounding_to_nearest_is_rounded_stochastically(model, tmp_path, monkeypatch):
    real, spoiled = LoraLinear.merged_weight, {"nearest": torch.nan, "stochastic": 1}
    monkeypatch.setattr(LoraLinear, "merged_weight", lambda layer: real(layer) * spoiled[layer.merged])
    lowprec.run("finetune", "lora", settings(model, tmp_path / "out", "optimizer.lr=3e-6", "dtype=bf16"))
    base, learned, merged = merge_of(model, tmp_path / "out")
    assert merged.dtype == torch.bfloat16
    assert (merged - base) @ learned / (learned @ learned) == pytest.approx(1, abs=0.2)
    assert ((base + learned).bfloat16() - base) @ learned / (learned @ learned) < 0.3
