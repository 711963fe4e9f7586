import html.parser
import json
import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import lowprec
from lowprec import ConfigError, RunError
from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.models import open_model
from lowprec.trainable import saving as save
from lowprec.training import resources, run
from lowprec.training.passes import split_passes
from lowprec.training.plan import Plan
from lowprec.training.settings import SchedulerConfig, TrainingConfig
from lowprec.training.updater import Updater
from tests import tiny_models
from tests.numbers import error
from tests.training.outputs import metrics, report, same_weights, weights


def test_training_equals_a_plain_loop_on_one_large_batch(finetune, models, data):
    """With accumulation, several passes a step, unequal examples, a short last step, clipping and a schedule."""
    settings = "dtype=fp32 shuffle=false batch_size=2 gradient_accumulation_steps=2 max_tokens_per_pass=70 epochs=2"
    folder = finetune("out", *settings.split(), "clip_grad_norm=1.5", "lr_scheduler.name=linear", "optimizer.eps=1e-4")
    model = transformers.AutoModelForCausalLM.from_pretrained(models("llama"), dtype=torch.float32)
    examples = list(load_examples(DatasetConfig(str(data)), open_model(str(models("llama"))).tokenizer, None))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-4)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 6)
    losses, norms, tokens = [], [], []
    for batch in [examples[:4], examples[4:8], examples[8:]] * 2:
        ids = torch.nn.utils.rnn.pad_sequence([e.input_ids for e in batch], True)
        loss = model(ids, labels=torch.nn.utils.rnn.pad_sequence([e.labels for e in batch], True, -100)).loss
        loss.backward()
        losses.append(loss.item())
        tokens.append(sum(len(e.input_ids) for e in batch))
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.5)))
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    assert metrics(folder, "loss") == pytest.approx(losses, rel=1e-5) and metrics(folder, "tokens") == tokens
    assert metrics(folder, "grad_norm") == pytest.approx(norms, rel=1e-4) and max(norms) > 1.5
    tuned = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(tuned.state_dict(), model.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_16_bit_training_ends_at_fp32s_loss(finetune):
    common = ["max_steps=25", "optimizer.lr=1e-4", "val_fraction=0.2"]  # an update is a fifth of bf16's step
    exact = report(finetune("fp32", *common, "dtype=fp32", "optimizer._component_=torch.optim.AdamW"))
    gained = exact["initial_val_loss"] - exact["val_loss"]
    for setting in (
        "dtype=bf16",
        "dtype=fp16",
        "optimizer.state_bits=8",
        "optimizer.rounding=kahan",
        "max_tokens_per_pass=1",
    ):
        ours = report(finetune(setting, *common, setting))["val_loss"]
        assert ours == pytest.approx(exact["val_loss"], abs=0.05 * gained), setting
    lost = report(finetune("lost", *common, "optimizer.rounding=nearest"))["val_loss"]
    assert lost > exact["val_loss"] + 0.3 * gained


def test_many_small_passes_add_up_in_16_bits():
    weight = torch.nn.Parameter(torch.zeros(4096, dtype=torch.bfloat16))
    updater = Updater(TrainingConfig(), {"weight": weight}, torch.bfloat16)
    updater.begin(1, 1.0)
    for number in range(600):
        updater.backward(weight.sum(), last=number == 599)
    assert float(weight.grad.float().mean()) == pytest.approx(600, rel=0.005)  # autograd's own sum stops at 256


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["qwen2", "gpt2"], ids=["tied", "dropout"])
@pytest.mark.parametrize("lean", ["optimizer_in_bwd=true", "enable_activation_checkpointing=true"])
def test_lean_settings_change_no_bit(finetune, arch, lean):
    plain, other = finetune("plain", arch=arch), finetune("lean", lean, arch=arch)
    assert same_weights(plain, other)
    assert metrics(other, "grad_norm") == pytest.approx(metrics(plain, "grad_norm"))


@pytest.mark.sweep
@pytest.mark.parametrize("settings", [[], ["lora.base_format=q4_0"]], ids=["full", "qlora"])
def test_recomputed_logits_give_the_same_steps(finetune, monkeypatch, settings):
    monkeypatch.setattr("lowprec.nn.loss.CHUNK_LOGITS", 1000)
    monkeypatch.setattr("lowprec.nn.loss.SLICE_LOGITS", 1000)
    plain, lean = finetune("plain", *settings), finetune("lean", *settings, "enable_activation_checkpointing=true")
    for key in ("loss", "grad_norm"):
        assert metrics(lean, key) == pytest.approx(metrics(plain, key), rel=5e-3)


@pytest.mark.slow
def test_a_compiled_model_learns_the_same_and_saves_plain_names(finetune, monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", True)  # spares a trial build for each ISA
    compiled = finetune("compiled", "compile=true", "max_steps=2")
    plain = finetune("plain", "max_steps=2")
    assert weights(compiled).keys() == weights(plain).keys()
    assert metrics(compiled, "loss") == pytest.approx(metrics(plain, "loss"), rel=2e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["qwen2", "gemma3", "gpt2", "mixtral"])
def test_the_result_loads_in_transformers_still_tied_and_in_shards(finetune, models, data, monkeypatch, arch):
    monkeypatch.setattr(save, "_SHARD_BYTES", 40_000)
    folder = finetune("out", f"dataset_val.source={data}", arch=arch)
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()) and model.dtype == torch.bfloat16 and len(list(folder.glob("model-*"))) > 1
    assert weights(folder).keys() == weights(models(arch)).keys()
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (arch != "mixtral")
    again = lowprec.run("evaluate", overrides=[f"model={folder}", f"dataset.source={data}", "device=cpu"])
    assert again["loss"] == pytest.approx(report(folder)["val_loss"], abs=1e-3)
    assert again["loss"] < report(folder)["initial_val_loss"]


@given(st.lists(st.integers(1, 90), min_size=1, max_size=30), st.integers(1, 200))
def test_passes_hold_every_example_once_within_the_budget(lengths, budget):
    passes = split_passes(range(len(lengths)), np.array(lengths), budget)
    assert sorted(index for chosen in passes for index in chosen) == list(range(len(lengths)))
    assert all(len(chosen) == 1 or 0 < sum(lengths[i] for i in chosen) <= budget for chosen in passes)


@given(st.integers(20, 60), st.integers(1, 9))
def test_each_epoch_has_every_example_in_a_new_order(count, size):
    plan = Plan(TrainingConfig(epochs=2), count, size)
    first, second = np.concatenate([plan.indices(step + 1) for step in range(plan.steps)]).reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(count)) and first != second


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, 3), ({"max_steps": 7}, 7), ({"max_steps": 7, "epochs": 2}, 6), ({"epochs": 2, "max_steps_per_epoch": 1}, 2)],
)
def test_step_counts(settings, steps):
    assert Plan(TrainingConfig(**settings), 11, 4).steps == steps


def test_schedules():
    def factors(name):
        return [SchedulerConfig(name, 1).factor(step, 5) for step in range(1, 6)]

    assert factors("Constant") == [0.5, 1, 1, 1, 1] and factors("linear") == [0.5, 1, 0.75, 0.5, 0.25]
    assert factors("cosine") == pytest.approx([0.5, 1, 0.853553, 0.5, 0.146447], abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("optimizer_in_bwd=true gradient_accumulation_steps=2", "no gradient is kept"),
        ("optimizer_in_bwd=true clip_grad_norm=1", "norm is known only"),
        ("optimizer_in_bwd=true dtype=fp16", "skipped whole"),
        ("batch_size=0", "batch_size must be above 0"),
        ("optimizer.rounding=up", "rounding must be one of"),
        ("optimizer._component_=os.system", "not a torch optimizer"),
        ("optimizer._component_=torch.optim.SGD optimizer.momentom=1", "momentom"),
        ("lora.targets=[query]", "no linear layer 'query'.*q_proj"),
        ("lora.rank=4 qat.format=q4_0", "both set"),
        ("run_val_every_n_steps=2", "needs held-out data"),
        ("dataset_val.max_examples=3", "no source of its own"),
        ("dtype=int8", "Unsupported dtype"),
        ("dataset.source=./absent.jsonl", "absent.jsonl"),
        ("model=./absent", "does not exist"),
        ("device=cuda:99", "device"),
        ("epoch=2", "epochs"),
    ],
)
def test_mistakes_are_refused_before_any_weight_loads(finetune, monkeypatch, tmp_path, settings, message):
    monkeypatch.setattr(run.Run, "load_model", pytest.fail)
    with pytest.raises(ConfigError, match=message):
        finetune("out", *settings.split())
    assert not (tmp_path / "out").exists()


def test_results_and_the_input_model_are_never_overwritten(finetune, models):
    folder = finetune("out", "max_steps=1")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for settings in ([], [f"model={folder}", "overwrite=true"]):
        with pytest.raises(ConfigError, match="output_dir"):
            finetune("out", *settings)
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_that_will_not_fit_names_settings_that_do(finetune, monkeypatch):
    needs = []
    monkeypatch.setattr(run, "available_memory", lambda _: 2**60)
    monkeypatch.setattr(resources.Footprint, "disk_bytes", lambda self, _: needs.append(self) or 0)
    finetune("first", "max_steps=1")
    room = resources.PROCESS_BYTES + 6 * needs[0].weights
    monkeypatch.setattr(run, "available_memory", lambda _: room)
    with pytest.raises(ConfigError, match="needs about.*It would fit") as refusal:
        finetune("out", "max_steps=1")
    assert report(finetune("out", "max_steps=1", *str(refusal.value).rpartition("with: ")[2].split()))["steps"] == 1


@pytest.mark.parametrize("config", ["lora", "qlora"])
def test_the_prediction_covers_the_merged_model_of_a_short_run(finetune, monkeypatch, config):
    needs = []
    monkeypatch.setattr(resources.Footprint, "disk_bytes", lambda self, _: needs.append(self) or 0)
    folder = finetune("out", "max_steps=1", config=config)
    merged = sum(tensor.nbytes for name, tensor in weights(folder).items() if name.endswith("_proj.weight"))
    held = resources.PROCESS_BYTES + needs[0].weights + needs[0].gradients + needs[0].state
    assert needs[0].peak_memory(resources.Workload(1, 1, 1.0)) >= held + merged > held


def test_too_little_disk_is_refused_before_training(finetune, monkeypatch):
    monkeypatch.setattr(resources.Footprint, "disk_bytes", lambda *_: 2**60)
    with pytest.raises(ConfigError, match="Free some space"):
        finetune("out")


def overflowing(folder):
    """A model whose residual stream passes fp16's largest value, as Gemma 3's does."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_models.build("llama", folder))
    model.model.layers[0].mlp.down_proj.weight.data *= 5e4
    model.save_pretrained(folder)
    return folder


def test_a_forward_pass_that_overflows_fp16(finetune, tmp_path, monkeypatch, capsys):
    model = f"model={overflowing(tmp_path / 'model')}"
    with pytest.raises(RunError, match="overflows fp16. Use dtype=bf16"):
        finetune("out", model, "dtype=fp16")
    monkeypatch.setattr("lowprec.recipes.finetune.get_dtype", lambda *_: torch.float16)  # auto, on a T4
    assert report(finetune("out", model))["dtype"] == "bf16"
    assert "dtype=auto trains it in bf16" in capsys.readouterr().err
    assert report(finetune("out", model, "resume_from_checkpoint=true", "epochs=2"))["steps"] == 6


def test_overflowing_fp16_steps_are_skipped_and_counted(finetune, monkeypatch):
    monkeypatch.setattr(lowprec.optim.LossScaler.__init__, "__defaults__", (2.0**22, 200))
    folder = finetune("out", "dtype=fp16", "max_steps=14")
    assert 0 < report(folder)["skipped_steps"] == metrics(folder, "grad_norm").count(None) < 10
    assert all(tensor.isfinite().all() for tensor in weights(folder).values())


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags += [tag, *(name for name, _ in attributes)]

    def handle_data(self, data):
        self.text += data


def test_the_report_page_has_the_curves_and_shows_data_as_text(finetune, tmp_path):
    markup = "</pre><script>alert(1)</script><img src=x>"
    (tmp_path / "val.jsonl").write_text(json.dumps({"input": markup, "output": markup}))
    folder = finetune("out", f"dataset_val.source={tmp_path / 'val.jsonl'}", f"dataset.system={markup}")
    page = Page((folder / "report.html").read_text(encoding="utf-8"))
    assert page.tags.count("polyline") == 4 and page.text.count(markup) >= 3
    assert not {"script", "img", "src", "href"} & set(page.tags)


def test_tensorboard_gets_the_metrics(finetune):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    folder = finetune("out", "metric_logger=TensorBoard", "max_steps=4", "log_every_n_steps=2")
    logged = events.EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx(metrics(folder, "loss")[1::2])


def test_wandb_gets_the_metrics(finetune, monkeypatch):
    wandb = pytest.importorskip("wandb")
    runs, start = [], wandb.init
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(wandb, "init", lambda **settings: runs.append(start(**settings)) or runs[0])
    folder = finetune("out", "metric_logger=wandb")
    assert runs[0].summary["loss"] == metrics(folder, "loss")[-1] and runs[0].config["batch_size"] == 4


def test_evaluate_matches_float64(models, data, finetune):
    tuned, base = finetune("out", "dtype=fp32", arch="gemma2"), models("gemma2")
    settings = [f"model={tuned}", f"reference={base}", f"dataset.source={data}", "dtype=fp32", "device=cpu"]
    ours = lowprec.run("evaluate", overrides=settings)
    examples = list(load_examples(DatasetConfig(str(data)), open_model(str(base)).tokenizer, None))

    def predictions(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float64, attn_implementation="eager"
        )
        return torch.cat([model(e.input_ids[None]).logits[0, :-1][e.labels[1:] >= 0] for e in examples]).log_softmax(-1)

    with torch.no_grad():
        p, q, targets = predictions(base), predictions(tuned), torch.cat([e.labels[e.labels >= 0] for e in examples])
    loss = float(torch.nn.functional.nll_loss(q, targets))
    expected = {"loss": loss, "perplexity": math.exp(loss), "tokens": len(targets)}
    expected |= {"repeated_examples": len(examples), "repeated_loss": loss}
    expected["kl_divergence"] = float((p.exp() * (p - q)).sum(-1).mean())
    expected["top1_agreement"] = float((p.argmax(-1) == q.argmax(-1)).double().mean())
    assert ours == pytest.approx(expected, rel=1e-4) and error(q, p) > 0.01


@pytest.mark.parametrize("recipe", ["finetune", "evaluate"])
def test_the_resolved_device_reaches_get_dtype_before_any_kernel(models, data, tmp_path, monkeypatch, recipe):
    calls, module = [], __import__(f"lowprec.recipes.{recipe}", fromlist=["main"])

    def get_dtype(dtype, device):
        calls.append((dtype, device))
        return lowprec.get_dtype(dtype, device)

    monkeypatch.setattr(module, "get_dtype", get_dtype)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(lowprec.kernels.matmul, "library_for", lambda x: calls.append("kernel"))
    settings = [
        f"model={models('llama')}",
        f"dataset.source={data}",
        f"output_dir={tmp_path}",
        "device=cpu",
        "dtype=bf16",
    ]
    assert math.isfinite(lowprec.run(recipe, overrides=settings)["loss"])
    assert calls[:2] == [("bf16", torch.device("cpu")), "kernel"]
