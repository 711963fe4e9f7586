import contextlib
import hashlib
import io
import json
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import lowprec
from lowprec import ConfigError, RunError
from lowprec.cli.runner import prepare
from lowprec.distributed.ddp import replicate
from lowprec.optim.shards import local
from lowprec.trainable import blueprint as assemble
from lowprec.training import loop
from lowprec.training.settings import OptimizerConfig, TrainingConfig
from lowprec.training.updater import Updater
from tests.training import test_dpo, test_grpo
from tests.training.outputs import metrics, report, same_weights, weights

pytestmark = pytest.mark.slow
STRATEGIES = ["ddp", "fsdp"]
RESUME = "resume_from_checkpoint=true"


def _finetune(overrides, event=None):
    """Run the recipe, and say what this rank saw. `event` is (step, rank, what happens to it then)."""
    seen = {"examples": [], "passes": [], "error": None}
    step_of, passes_of = loop.train_step, loop.Groups.training_passes

    def training_passes(*arguments):
        passes = passes_of(*arguments)
        seen["examples"] += [index for chosen, counts in passes if counts for index in chosen]
        seen["passes"].append(len(passes))
        return passes

    def train_step(model, updater, run, step):
        with contextlib.ExitStack() as stack:
            what = event[2] if event and event[:2] == (step, dist.get_rank()) else None
            if isinstance(what, signal.Signals):
                os.kill(os.getpid(), what)
            elif what == "overflow":
                layer = model.model.get_input_embeddings()
                stack.enter_context(layer.register_forward_hook(_overflowing))
            elif what == "nan":
                stack.enter_context(model.register_forward_hook(lambda *call: {"loss": call[2]["loss"] * torch.nan}))
            line = step_of(model, updater, run, step)
        parts = [local(parameter).detach() for parameter in model.parameters()]
        state = [value for each in updater.optimizers[0].state.values() for value in each.values()]
        seen["bits"] = hashlib.sha256(b"".join(x.flatten().view(torch.uint8).numpy().tobytes() for x in parts)).digest()
        seen["weights"] = sum(part.untyped_storage().nbytes() for part in parts)
        seen["state"] = sum(local(x).untyped_storage().nbytes() for x in state if isinstance(x, torch.Tensor))
        return line

    def finish(updater, plain=loop.Updater.finish):
        grads = [local(p.grad).untyped_storage() for p in updater.parameters.values() if p.grad is not None]
        seen["gradients"] = sum({storage.data_ptr(): storage.nbytes() for storage in grads}.values())
        return plain(updater)

    def shard_like(*arguments, plain=assemble.shard_like):
        kept = plain(*arguments)
        seen["loaded"] = seen.get("loaded", 0) + local(kept).untyped_storage().nbytes()
        return kept

    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as said:
        patch.setattr(loop.Groups, "training_passes", training_passes)
        patch.setattr(loop, "train_step", train_step)
        patch.setattr(loop.Updater, "finish", finish)
        patch.setattr(assemble, "shard_like", shard_like)
        try:
            seen["report"] = lowprec.run("finetune", None, [each.format(rank=os.getenv("RANK")) for each in overrides])
        except (ConfigError, RunError, KeyboardInterrupt) as error:
            seen["error"] = repr(error)
    return seen | {"said": said.getvalue()}


def _overflowing(module, inputs, output):
    output.register_hook(lambda grad: grad * torch.inf)


@pytest.fixture
def spread(ranks, models, data, tmp_path):
    """Run on `size` ranks with six examples a step. Returns the folder and what each rank saw."""

    def run(size, name, *overrides, arch="llama", event=None, fails=False):
        common = [f"model={models(arch)}", f"dataset.source={data}", f"output_dir={tmp_path / name}", "device=cpu"]
        settings = [*common, "optimizer.lr=3e-3", f"batch_size={6 // size}", *overrides]
        seen = ranks(size)(_finetune, settings, event) if size > 1 else [_finetune(settings)]
        assert fails or [rank["error"] for rank in seen] == [None] * size
        return tmp_path / name, seen

    return run


def files(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_follow_one_process_and_see_each_example_once(spread, data, size, strategy):
    """Seven examples: each epoch's second step has one, so the other ranks have none."""
    run = ["dtype=fp32", "epochs=2", "dataset.max_examples=7", "max_tokens_per_pass=90", "clip_grad_norm=1"]
    run += [f"dataset_val.source={data}", "dataset_val.max_examples=1"]
    alone, _ = spread(1, "alone", *run, arch="qwen2")  # which has biases and tied embeddings
    folder, seen = spread(size, "out", *run, f"distributed.strategy={strategy}", arch="qwen2")
    for key in ("loss", "grad_norm", "val_loss", "tokens"):
        assert metrics(folder, key) == pytest.approx(metrics(alone, key), rel=1e-4)
    assert sorted(index for rank in seen for index in rank["examples"]) == sorted([*range(7)] * 2)
    assert all(rank["passes"] == seen[0]["passes"] and rank["report"] == report(folder) for rank in seen)
    assert [bool(rank["said"]) for rank in seen] == [True] + [False] * (size - 1)
    assert files(folder) == files(alone)
    assert (folder / "config.json").read_text() == (alone / "config.json").read_text()
    torch.testing.assert_close(weights(folder), weights(alone), atol=1e-3, rtol=0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_that_share_prefixes_follow_one_process_that_does_not(spread, strategy):
    run = ["dtype=fp32", "dataset.system=" + "answer in few words. " * 8, "val_fraction=0.3"]
    alone, _ = spread(1, "alone", *run, "share_prefixes=false")
    folder, _ = spread(2, "out", *run, f"distributed.strategy={strategy}")
    for key in ("loss", "grad_norm", "val_loss", "tokens"):
        assert metrics(folder, key) == pytest.approx(metrics(alone, key), rel=1e-4)
    assert metrics(folder, "computed_tokens")[0] < 0.7 * metrics(folder, "tokens")[0]


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_objectives_follow_one_process(spread, tmp_path, objective):
    (pairs := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in test_dpo.ROWS))
    own = test_grpo.write_task(tmp_path) if objective == "grpo" else [f"dataset.source={pairs}", "dpo.beta=0.1"]
    run = [*own, "dtype=fp32", "max_steps=2", "val_fraction=0.25", "lora.rank=2"]
    alone, _ = spread(1, "alone", *run, "batch_size=2")
    for strategy in STRATEGIES:
        folder, _ = spread(2, strategy, *run, "batch_size=1", f"distributed.strategy={strategy}")
        for key in ("loss", "grad_norm", "val_loss"):
            assert metrics(folder, key) == pytest.approx(metrics(alone, key), rel=1e-3, abs=1e-5)


KINDS = {
    "lora": ["lora.rank=2", "enable_activation_checkpointing=true"],  # fewer rows than ranks
    "qlora": ["lora.base_format=q4_0", "max_tokens_per_pass=90"],
    "qat": ["qat.format=q8_0", "optimizer.state_bits=8"],
}


@pytest.mark.parametrize("kind", KINDS)
def test_adapters_and_grids_follow_one_process(spread, kind):
    alone, _ = spread(1, "alone", "max_steps=3", *KINDS[kind])
    for strategy in STRATEGIES:
        folder, _ = spread(3, strategy, "max_steps=3", *KINDS[kind], f"distributed.strategy={strategy}")
        assert metrics(folder, "loss") == pytest.approx(metrics(alone, "loss"), abs=0.02)
        assert files(folder) == files(alone)
        torch.testing.assert_close(weights(folder), weights(alone), atol=0.03, rtol=0.02)


def test_replicas_keep_the_same_bits_and_narrow_wires_keep_the_held_out_loss(spread):
    run = ["max_steps=50", "val_fraction=0.25", "optimizer.lr=3e-4", "batch_size=2"]
    exact = report(spread(2, "fp32", *run, "distributed.wire_dtype=fp32")[0])
    assert exact["val_loss"] < exact["initial_val_loss"] / 2
    for strategy, wire in [("ddp", "bf16"), ("ddp", "int8"), ("fsdp", "int8")]:
        options = [f"distributed.strategy={strategy}", f"distributed.wire_dtype={wire}"]
        folder, seen = spread(2, strategy + wire, *run, *options)
        print(strategy, wire, report(folder)["val_loss"], exact["val_loss"], exact["initial_val_loss"])
        assert report(folder)["val_loss"] == pytest.approx(exact["val_loss"], abs=0.005)
        assert (seen[0]["bits"] == seen[1]["bits"]) == (strategy == "ddp")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_ranks_overflow_or_nan_is_every_ranks(spread, strategy):
    run = ["max_steps=3", f"distributed.strategy={strategy}"]
    folder, seen = spread(2, "fp16", *run, "dtype=fp16", event=(2, 1, "overflow"))
    assert [norm is None for norm in metrics(folder, "grad_norm")] == [False, True, False]
    assert all(weight.isfinite().all() for weight in weights(folder).values())
    assert strategy == "fsdp" or seen[0]["bits"] == seen[1]["bits"]
    _, seen = spread(2, "nan", *run, event=(2, 1, "nan"), fails=True)
    assert all("loss is not finite at step 2" in rank["error"] for rank in seen)


@pytest.mark.parametrize("extra", ["optimizer.state_bits=8", "lora.base_format=q4_0"])
def test_fsdp_halves_what_a_rank_holds(spread, extra):
    _, (alone,) = spread(1, "alone", "max_steps=1", extra)
    for rank in spread(2, "out", "max_steps=1", extra, "distributed.strategy=fsdp")[1]:
        for what in ("loaded", "weights", "gradients", "state"):
            assert rank[what] == pytest.approx(alone[what] / 2, rel=0.01), what


@pytest.mark.parametrize(
    "run",
    [
        ["distributed.strategy=ddp", "max_tokens_per_pass=90"],
        ["distributed.strategy=fsdp", "optimizer.state_bits=8", "distributed.wire_dtype=int8", "optimizer_in_bwd=true"],
        ["distributed.strategy=fsdp", "lora.rank=2", "lora.dropout=0.1"],
    ],
    ids=["ddp", "fsdp", "fsdp-lora"],
)
def test_a_signal_to_one_rank_saves_and_the_resumed_run_ends_in_the_same_bits(spread, run):
    unbroken, _ = spread(3, "unbroken", "max_steps=4", *run, arch="gpt2")
    folder, seen = spread(3, "out", "max_steps=4", *run, arch="gpt2", event=(2, 1, signal.SIGTERM), fails=True)
    assert [rank["error"] for rank in seen] == ["KeyboardInterrupt()"] * 3
    assert {path.suffix for path in (folder / "checkpoints/step-000002").rglob("[!.]*.*")} <= {
        ".json",
        ".safetensors",
        ".jinja",
    }
    assert same_weights(spread(3, "out", "max_steps=4", *run, RESUME, arch="gpt2")[0], unbroken)


@pytest.mark.parametrize("optimizer", ["optimizer.state_bits=32", "optimizer._component_=torch.optim.AdamW"])
def test_a_checkpoint_resumes_on_any_number_of_ranks(spread, optimizer):
    run = ["dtype=fp32", "lr_scheduler.name=constant", optimizer]
    alone, _ = spread(1, "alone", *run, "max_steps=6")
    legs = [(3, "fsdp", 2), (2, "fsdp", 2), (1, "fsdp", 6), (3, "fsdp", 2), (2, "ddp", 3), (2, "fsdp", 3)]
    for step, (size, strategy, batch) in enumerate(legs, 1):
        settings = [f"max_steps={step}", f"distributed.strategy={strategy}", f"batch_size={batch}"]
        folder, seen = spread(size, "out", *run, *settings, RESUME)
        assert ("stays at the checkpoint's 6 examples" in seen[0]["said"]) == (size * batch != 6)
        state = json.loads((folder / f"checkpoints/step-{step:06}/state/state.json").read_text())
        assert sum("optimizer" in name for name in state["files"]) == (size if strategy == "fsdp" else 1)
    assert metrics(folder, "loss") == pytest.approx(metrics(alone, "loss"), rel=1e-4)
    torch.testing.assert_close(weights(folder), weights(alone), atol=1e-3, rtol=0)


def test_mistakes_come_before_training(spread):
    for override, message in [
        ("seed={rank}", "Rank 1 differs from rank 0 in: seed"),
        ("optimizer_in_bwd=true", "fsdp"),
    ]:
        folder, seen = spread(2, "out", override, fails=True)
        assert all("ConfigError" in rank["error"] and message in rank["error"] for rank in seen) and not folder.exists()
    with pytest.raises(ConfigError, match="distributed.wire_dtype must be one of bf16, fp16, int8, fp32"):
        prepare("finetune", None, ["distributed.wire_dtype=int4"])


def test_torchtunes_distributed_recipes_shard():
    assert prepare("lora_finetune_distributed", None, []).cfg.distributed.strategy == "fsdp"
    assert prepare("lora_finetune_distributed", None, ["distributed.strategy=ddp"]).cfg.distributed.strategy == "ddp"


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_when_a_rank_is_killed_the_other_stops_and_one_process_resumes(spread, strategy):
    run = ["dtype=fp32", "max_steps=4", "save_every_n_steps=2", f"distributed.strategy={strategy}"]
    began = time.monotonic()
    _, (survivor, victim) = spread(2, "out", *run, event=(3, 1, signal.SIGKILL), fails=True)
    assert time.monotonic() - began < 60  # which is when the group itself would time out
    assert victim == "killed" and "Lost contact with another rank" in survivor["error"]
    assert "To resume: tune run --nproc_per_node" in survivor["said"]
    resumed, alone = spread(1, "out", *run, "batch_size=3", RESUME)[0], spread(1, "alone", *run)[0]
    assert metrics(resumed, "loss") == pytest.approx(metrics(alone, "loss"), rel=1e-4)


def _sum_over_passes(seen_in_the_trial):
    """Two weights, of which each rank's last pass uses only the first."""
    model = _TwoWeights()
    replica = replicate(model, torch.float32, model([0, 1] if seen_in_the_trial else [0]))
    cfg = TrainingConfig(optimizer=OptimizerConfig(lr=1.0, _component_="torch.optim.SGD"))
    updater = Updater(cfg, dict(model.named_parameters()), torch.float32, replica)
    for step in (1, 2):
        updater.begin(step, 1.0)
        for used, last in (([0, 1], False), ([0], True)):
            updater.backward(updater.forward(model, used, last=last), last)
        updater.finish()
    return [weight.item() for weight in model.parameters()]


class _TwoWeights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(1) for _ in range(2))

    def forward(self, used):
        return sum(self.weights[index].sum() for index in used) * (1 + dist.get_rank())


@pytest.mark.parametrize("seen_in_the_trial", [False, True])
def test_a_weight_that_the_last_pass_leaves_out_gets_every_ranks_gradient(ranks, seen_in_the_trial):
    assert ranks(2)(_sum_over_passes, seen_in_the_trial) == [[-12, -6]] * 2
