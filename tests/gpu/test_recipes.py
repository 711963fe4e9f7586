"""Every recipe, objective, format and exported architecture on an accelerator, against the CPU."""

import json

import pytest
import torch

import lowprec
from lowprec.chat.prompts import Prompt
from lowprec.cli import main
from lowprec.compression.gptq.model import round_layers
from lowprec.compression.quality import compare
from lowprec.decoding.backends import as_backend, load_for_decoding
from lowprec.decoding.engine import Engine
from lowprec.decoding.generation import Generation
from lowprec.formats import FORMATS
from lowprec.models import open_model
from lowprec.quant import dequantize, quantize
from lowprec.quant.gptq import gptq
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.predictions import Batch
from lowprec.training.objectives.sft import Sft
from tests import tiny_models
from tests.decoding.test_cpu_backend import CPU, IDS, source_of
from tests.numbers import error, randn
from tests.serving.conftest import serving
from tests.training.outputs import metrics, report
from tests.training.test_dpo import ROWS
from tests.training.test_grpo import write_task

LEAN = ["optimizer.state_bits=8", "enable_activation_checkpointing=true"]


def on_both(accelerator, run):
    return run(accelerator, "ours"), run(CPU, "cpu")


def test_the_doctors_check_passes(either, capsys):
    assert main(["doctor", "--check", str(either)]) == 0, capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("full", ["dtype=bf16", "optimizer_in_bwd=true", "~clip_grad_norm"]),
        ("full", ["dtype=fp16", *LEAN]),
        (
            "lora",
            ["dtype=bf16", "max_tokens_per_pass=150", "keep_best=true", "metric=f1", "generation.max_new_tokens=3"],
        ),
        ("qlora", ["dtype=fp16"]),
        ("qat", ["dtype=bf16"]),
    ],
)
def test_each_config_learns_as_it_does_in_fp32_on_a_cpu(card, finetune, data, config, settings):
    common = [f"dataset_val.source={data}", "dataset_val.max_examples=1", "batch_size=3", "max_steps=2", *settings]
    ours = report(finetune("ours", *common, f"device={card}", config=config))
    exact = report(finetune("exact", *common, "dtype=fp32", config=config))
    gain = exact["initial_val_loss"] - exact["val_loss"]
    assert gain > 0 and ours["val_loss"] == pytest.approx(exact["val_loss"], abs=0.15 * gain)


@pytest.mark.parametrize("objective", ["dpo", "distillation", "grpo"])
def test_each_objective_takes_the_cpus_steps_and_resumes(either, finetune, models, tmp_path, objective):
    (pairs := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    settings = {
        "dpo": [f"dataset.source={pairs}", "dpo.beta=0.1"],
        "distillation": [f"distillation.teacher={tiny_models.build('llama', tmp_path / 'teacher', hidden_size=32)}"],
        "grpo": [*write_task(tmp_path), "grpo.beta=0.1", "batch_size=3"],
    }[objective] + ["dtype=fp32", "lr_scheduler.name=constant"]

    def run(device, name):
        finetune(name, *settings, f"device={device}", "max_steps=1")
        folder = finetune(name, *settings, f"device={device}", "max_steps=2", "resume_from_checkpoint=true")
        return metrics(folder, "loss") + metrics(folder, "grad_norm")

    ours, cpus = on_both(either, run)
    assert ours == pytest.approx(cpus, rel=2e-3, abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        ["quantizer.format=q4_0", "quantizer.method=rtn"],
        ["quantizer.format=iq4_nl", "quantizer.method=distill", "quantizer.distill_tokens=1024"],
        ["quantizer.max_size=85KB", "quantizer.method=gptq"],
    ],
    ids=["rtn", "distill", "max_size"],
)
def test_quantizing_loses_what_it_does_on_a_cpu(either, models, data, tmp_path, settings):
    (text := tmp_path / "text.txt").write_text(" ".join(f"it is {number * 37}" for number in range(300)))
    settings = [*settings, f"model={models('qwen2')}", f"calibration.source={text}", f"dataset_val.source={data}"]

    def run(device, name):
        return lowprec.run("quantize", None, [*settings, f"device={device}", f"output_dir={tmp_path / name}"])

    ours, cpus = on_both(either, run)
    assert ours["kl_divergence"] == pytest.approx(cpus["kl_divergence"], rel=0.15)
    assert ours["bytes"] == pytest.approx(cpus["bytes"], rel=0.02)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_rounds_as_well_as_on_a_cpu(either, format):
    weight, inputs = randn(16, 256), randn(300, 256)

    def lost(device, _):
        own, hessian = weight.to(device), (inputs.T @ inputs).to(device)
        rounded = quantize(own, format), gptq(own, hessian, format)
        assert all(blocks.data.device == own.device for blocks in rounded)
        return [error(dequantize(blocks).cpu() @ inputs.T, weight @ inputs.T) for blocks in rounded]

    ours, cpus = on_both(either, lost)
    assert ours == pytest.approx(cpus, rel=0.03)


@pytest.mark.parametrize("arch", tiny_models.ARCHITECTURES)
def test_each_architecture_has_the_cpus_gradient(either, models, arch):
    source, examples = open_model(models(arch)), [(ids, ids) for ids in torch.tensor(IDS[:40]).split([27, 13])]

    def gradient(device, _):
        model = Blueprint(source).build(device, torch.float32)
        assert model.packs
        model(Batch.pack(examples, device), Sft().loss).backward()
        return torch.cat([each.grad.flatten().cpu() for each in model.parameters() if each.grad is not None])

    assert error(*on_both(either, gradient)) < 1e-3


@pytest.mark.parametrize("arch", tiny_models.ARCHITECTURES)
def test_each_architecture_is_calibrated_and_measured_as_on_a_cpu(either, tmp_path, arch):
    source, rounded = source_of(arch, tmp_path), source_of(arch, tmp_path, "q4_0")
    windows, plan = torch.tensor(IDS).view(-1, 150), source.layout.plan("q4_0")
    last = {name: plan[name] for name in [name for name in plan if plan[name] == "q4_0"][-1:]}

    def run(device, _):
        [(_, blocks)] = round_layers(source, last, windows, device)
        return dequantize(blocks).cpu(), compare(source, rounded, windows[:1], device)["kl_divergence"]

    (ours, our_loss), (cpus, cpus_loss) = on_both(either, run)
    assert error(ours, cpus) < 0.05 and our_loss == pytest.approx(cpus_loss, rel=0.01)


def test_evaluate_and_generate_give_the_cpus_results(accelerator, models, data, tmp_path):
    def run(device, name):
        common = [f"model={models('llama')}", f"device={device}", "dtype=fp32"]
        scoring = [f"dataset.source={data}", "dataset.max_examples=3", "metric=f1", "generation.max_new_tokens=4"]
        measured = lowprec.run("evaluate", None, [*common, *scoring, f"output_dir={tmp_path / name}"])
        written = lowprec.run("generate", None, [*common, "max_new_tokens=8", "temperature=0.8", "n=2", "batch_size=2"])
        return measured["loss"], measured["scores"], written["completions"]

    (our_loss, *ours), (cpus_loss, *cpus) = on_both(accelerator, run)
    assert ours == cpus and our_loss == pytest.approx(cpus_loss, rel=1e-4)


def test_every_way_to_choose_a_token_gives_the_cpus(accelerator, models):
    source = open_model(models("llama"))
    ways = [
        {"repetition_penalty": 1.5, "min_new_tokens": 6},
        {"temperature": 1.0, "top_p": 0.8, "presence_penalty": 1.0, "frequency_penalty": 0.5},
        {"temperature": 0.7, "top_k": 9, "min_p": 0.1},
        {"temperature": 2.0, "choices": ["it is the one", "what is it"]},
        {"temperature": 1e-60},
    ]

    def run(device, _):
        engine, requests = Engine(as_backend(load_for_decoding(source, device, torch.float32)), source.tokenizer, 5), []
        for seed, keys in enumerate(ways):
            generation = Generation(max_new_tokens=6, **keys)
            [request] = generation.form(source).requests(Prompt(IDS[:5]), generation.sampling(seed))
            request.top_log_probs = seed or None
            requests.append(engine.add(request))
        while engine.busy:
            engine.step()
        rated = [each for request in requests for each in request.log_probs]
        numbers = [value for each in rated for pair in [each[:2], *each.top_log_probs] for value in pair]
        return [request.tokens for request in requests], numbers

    (ours, our_numbers), (cpus, cpus_numbers) = on_both(accelerator, run)
    assert ours == cpus and our_numbers == pytest.approx(cpus_numbers, abs=1e-3)


def test_the_server_answers_as_on_a_cpu(card, models):
    source, question = open_model(models("llama")), {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}

    def run(device, _):
        with serving(source, load_for_decoding(source, device, torch.float32), max_new_tokens=5) as client:
            return client.chat.completions.create(**question, temperature=1, seed=3).choices[0].message.content

    ours, cpus = on_both(card, run)
    assert ours == cpus


def test_a_mac_trains_on_its_gpu_and_decodes_on_its_cpu(mac, models, capsys):
    assert (lowprec.get_device(), lowprec.get_device(decoding=True)) == (mac, CPU)
    for device, used in (("auto", CPU), (mac, mac)):
        lowprec.run("generate", None, [f"model={models('llama')}", "max_new_tokens=1", f"device={device}"])
        assert f"Device: {used}," in capsys.readouterr().err
