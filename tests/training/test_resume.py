import errno
import json
import multiprocessing
import os
import random
import shlex
import shutil
import signal
import time

import pytest
import torch

import lowprec
from lowprec import ConfigError, RunError, cli
from lowprec.trainable.causal_lm import CausalLM
from lowprec.training import checkpoints, loop
from tests.training.outputs import metrics, report, same_weights

KINDS = {
    "full": [],
    "lora": ["lora.dropout=0.1"],
    "8-bit": ["optimizer.state_bits=8", "optimizer.rounding=kahan"],
    "fp16": ["dtype=fp16"],
    "qlora": ["lora.base_format=q4_0"],
    "qat": ["qat.format=q4_0"],
    "torch": ["dtype=fp32", "optimizer._component_=torch.optim.SGD", "optimizer.momentum=0.9"],
}
RUN = ["max_steps=7", "max_tokens_per_pass=90", "lr_scheduler.num_warmup_steps=2"]
RESUME = "resume_from_checkpoint=true"


def at_step(monkeypatch, number, action):
    plain = loop.train_step

    def step(model, updater, run, step):
        if step == number:
            action(model)
        return plain(model, updater, run, step)

    monkeypatch.setattr(loop, "train_step", step)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_signal_saves_and_the_printed_command_ends_in_the_same_bits(finetune, tmp_path, monkeypatch, capsys, kind):
    settings = [*RUN, *KINDS[kind], "val_fraction=0.1"]
    unbroken = finetune("unbroken", *settings, arch="gpt2")  # which has dropout and tied weights
    at_step(monkeypatch, 4, lambda _: signal.raise_signal(signal.SIGINT if kind == "full" else signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        finetune("it's out", *settings, arch="gpt2")
    folder = tmp_path / "it's out"
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-000004"]
    assert cli.main(shlex.split(capsys.readouterr().err.rpartition("To resume: tune")[2])) == 0
    assert same_weights(folder, unbroken)
    assert all(metrics(folder, key) == metrics(unbroken, key) for key in ("step", "loss", "lr", "val_loss"))


def _train(overrides, started):
    torch.set_num_threads(1)
    plain = loop.train_step
    loop.train_step = lambda *arguments: started.send(None) or plain(*arguments)
    lowprec.run("finetune", overrides=overrides)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL and fork")
@pytest.mark.parametrize("kind", ["full", "lora", "8-bit", "fp16"])
@pytest.mark.slow
def test_killed_at_20_random_moments(finetune, models, data, tmp_path, kind):
    """Most of each step's time is its save, so most kills land in one."""
    settings = [*KINDS[kind], "max_steps=100", "save_every_n_steps=1", "max_tokens_per_pass=90"]
    unbroken = finetune("unbroken", *settings, "~save_every_n_steps", arch="gpt2")
    settings += [f"model={models('gpt2')}", f"dataset.source={data}", "optimizer.lr=3e-3", "device=cpu"]
    context, chance = multiprocessing.get_context("forkserver"), random.Random(kind)
    context.set_forkserver_preload(["lowprec.recipes.finetune", "transformers.models.gpt2.modeling_gpt2", __name__])
    for _ in range(20):
        steps, started = context.Pipe(duplex=False)
        child = context.Process(target=_train, args=([*settings, f"output_dir={tmp_path / 'out'}", RESUME], started))
        child.start()
        started.close()
        steps.recv()
        began = time.monotonic()
        steps.recv()
        time.sleep(chance.uniform(0, time.monotonic() - began))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    folder = finetune("out", *settings, "~save_every_n_steps", RESUME, arch="gpt2")
    assert same_weights(folder, unbroken) and metrics(folder, "loss") == metrics(unbroken, "loss")


def test_a_full_disk_leaves_the_last_checkpoint(finetune, monkeypatch, tmp_path):
    def full(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(RunError, match="checkpoint of step 4.*No space left"):
        at_step(patch, 3, lambda _: patch.setattr(checkpoints, "save_file", full))
        finetune("out", *RUN, "save_every_n_steps=2")
    assert [path.name for path in (tmp_path / "out/checkpoints").iterdir()] == ["step-000002"]
    assert same_weights(finetune("out", *RUN, RESUME), finetune("unbroken", *RUN))


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("MPS backend out of memory")]
)
def test_running_out_of_gpu_memory_gives_advice_and_keeps_the_checkpoint(finetune, monkeypatch, error):
    def exhaust(_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(RunError, match="ran out of memory.*would fit.*checkpointing"):
        patch.setattr("lowprec.training.resources.PROCESS_BYTES", 0)  # as on a GPU
        at_step(patch, 3, exhaust)
        finetune("out", *RUN, "save_every_n_steps=2")
    assert same_weights(finetune("out", *RUN, RESUME), finetune("unbroken", *RUN))


@pytest.mark.sweep
@pytest.mark.parametrize(("what", "extra"), [("loss", []), ("gradient", []), ("gradient", ["optimizer_in_bwd=true"])])
def test_a_nan_is_never_applied_or_saved(finetune, monkeypatch, what, extra):
    def spoil(model):
        if what == "loss":
            model.register_forward_hook(lambda *call: {"loss": call[2]["loss"] * torch.nan})
        else:
            model.model.model.norm.weight.register_hook(lambda grad: grad * torch.nan)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=f"{what} is not finite at step 5"):
        at_step(patch, 5, spoil)
        finetune("out", *RUN, *extra, "save_every_n_steps=1")
    assert same_weights(finetune("out", *RUN, *extra, RESUME), finetune("unbroken", *RUN, *extra))


@pytest.mark.sweep
@pytest.mark.parametrize("file", ["model.safetensors", "state/optimizer.safetensors", "state/state.json"])
@pytest.mark.parametrize("zeroed", [False, True])
def test_a_damaged_checkpoint_is_named_and_passed_over(finetune, tmp_path, capsys, file, zeroed):
    folder = finetune("out", *RUN, "save_every_n_steps=2")
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-000006", "step-000007"]
    unbroken = shutil.copytree(folder, tmp_path / "unbroken")
    size = (path := folder / "checkpoints/step-000007" / file).stat().st_size
    os.truncate(path, size // 2)
    os.truncate(path, size if zeroed else size // 2)
    with pytest.raises(ConfigError, match=f"damaged: {file}"):
        finetune("other", *RUN, f"resume_from_checkpoint={folder / 'checkpoints/step-000007'}")
    assert same_weights(finetune("out", *RUN, RESUME), unbroken)
    assert "step-000006 instead" in capsys.readouterr().err


def test_moved_inputs_resume_and_changed_ones_are_named(finetune, models, data, tmp_path, monkeypatch):
    constant = "lr_scheduler.name=constant"
    finetune("first", constant).rename(tmp_path / "out")
    model, copy = shutil.copytree(models("llama"), tmp_path / "model"), shutil.copy(data, tmp_path / "moved.jsonl")
    moved = [constant, RESUME, f"model={model}", f"dataset.source={copy}", "epochs=2"]
    with monkeypatch.context() as patch:
        patch.setattr(CausalLM, "__init__", pytest.fail)
        for change, message in [
            ("dataset.max_examples=10", "training data .* has changed"),
            (f"model={tmp_path / 'out/checkpoints/step-000003'}", "holds this run's input"),
            (f"model={with_one_bit_changed(model, tmp_path)}", "The model .* has changed"),
            ("optimizer.eps=1e-3", "optimizer.eps was None and is now 0.001"),
            ("dtype=fp32", "dtype was bf16"),
            ("max_steps=2", "at step 3 of 2"),
        ]:
            with pytest.raises(ConfigError, match=message):
                finetune("out", *moved, change)
    assert same_weights(finetune("out", *moved), finetune("unbroken", constant, "epochs=2"))


def with_one_bit_changed(model, folder):
    changed = shutil.copytree(model, folder / "changed")
    content = bytearray((changed / "model.safetensors").read_bytes())
    content[-4] ^= 1
    (changed / "model.safetensors").write_bytes(content)
    return changed


@pytest.mark.parametrize("kind", ["full", "qlora"])
def test_a_checkpoint_is_a_model_and_holds_no_pickle(finetune, data, kind):
    folder = finetune("out", *KINDS[kind], f"dataset_val.source={data}")
    (checkpoint,) = (folder / "checkpoints").iterdir()
    assert {path.suffix for path in checkpoint.rglob("?*.*")} <= {".json", ".safetensors", ".jinja"}
    loss = lowprec.run("evaluate", overrides=[f"model={checkpoint}", f"dataset.source={data}", "device=cpu"])["loss"]
    assert loss == pytest.approx(report(folder)["val_loss"], abs=0.01)


def test_an_update_that_overflows_is_not_saved_and_a_lower_lr_resumes(finetune, tmp_path, capsys):
    finetune("out", "dtype=fp16", "max_steps=1")
    with pytest.raises(RunError, match="update is not finite at step 2"):
        finetune("out", "dtype=fp16", "max_steps=2", "optimizer.lr=1e6", RESUME)
    assert [path.name for path in (tmp_path / "out/checkpoints").iterdir()] == ["step-000001"]
    assert report(finetune("out", "dtype=fp16", "max_steps=2", "optimizer.lr=1e-4", RESUME))["steps"] == 2
    assert "optimizer.lr was 0.003 and is now 0.0001" in capsys.readouterr().err


def test_a_newer_format_is_refused(finetune):
    state = finetune("out") / "checkpoints/step-000003/state/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 2}))
    with pytest.raises(ConfigError, match="newer lowprec"):
        finetune("out", RESUME)


def test_checkpoints_by_time_or_not_at_all(finetune):
    timed = finetune("timed", "save_every_n_minutes=1e-9", "keep_last_n_checkpoints=5", RESUME)
    assert len(list((timed / "checkpoints").iterdir())) == 3
    assert not (finetune("none", "keep_last_n_checkpoints=0") / "checkpoints").exists()
