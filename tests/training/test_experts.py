"""Experts are adapted, rounded and shipped as any other matrix is."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import lowprec
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.nn.experts import STACKS
from lowprec.quant import dequantize, quantize
from lowprec.trainable.blueprint import Blueprint, stored_tensors
from lowprec.trainable.transforms import LoraConfig
from tests import tiny_models

peft = pytest.importorskip("peft")
CPU, IDS = torch.device("cpu"), torch.arange(100, 140)[None]
MODELS = {"qwen3_moe": {}, "qwen3_5_moe": {}, "lfm2_moe": {}, "gemma4": tiny_models.GEMMA4_MOE}


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def ours(name):
    return load_model(open_model(name), CPU, torch.float32)(IDS).logits


def train(model, output, config, *more):
    settings = [f"model={model}", f"output_dir={output}", "device=cpu", "dtype=fp32", "optimizer.lr=1e-2"]
    lowprec.run("finetune", config, [*settings, "max_steps=2", "batch_size=2", "dataset.max_examples=8", *more])
    return output


@pytest.mark.parametrize("format", [None, "q4_0"])
def test_the_gradient_is_that_of_the_merged_stock_model(format, tmp_path):
    folder = tiny_models.build("qwen3_moe", tmp_path)
    blueprint = Blueprint(open_model(folder), LoraConfig(rank=3, targets=["up_proj", "down_proj"], base_format=format))
    model, reference = blueprint.build(CPU, torch.float32).model, stock(folder)
    trained = {name: tensor for name, tensor in stored_tensors(model).items() if tensor.requires_grad}
    assert len(trained) == 2 * 2 * len(STACKS) and (format is None or blueprint.adapted <= blueprint.formats.keys())
    for tensor in trained.values():
        tensor.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    weights = {name: tensor.detach() for name, tensor in reference.named_parameters()}
    for name, its in blueprint.formats.items():
        weights[name] = dequantize(quantize(weights[name].flatten(0, -2), its)).view(weights[name].shape)
    for name in blueprint.targets:
        down, up = (trained[f"{name}.{part}"].unflatten(0, (6, -1)) for part in ("down", "up"))
        weights[name] = weights[name] + 2 * up @ down
    expected = torch.func.functional_call(reference, weights, (IDS,), {"labels": IDS}).loss
    slopes = [torch.autograd.grad(loss, list(trained.values())) for loss in (model(IDS, labels=IDS).loss, expected)]
    torch.testing.assert_close(*slopes, atol=1e-5, rtol=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("arch", MODELS)
def test_peft_loads_our_adapter_and_agrees_with_the_merged_model(arch, tmp_path):
    base = tiny_models.build(arch, tmp_path / "base", **MODELS[arch])
    result = train(base, tmp_path / "run", "lora", "lora.dropout=0.1")
    saved = load_file(result / "adapter" / "adapter_model.safetensors")
    assert all(tensor.any() for name, tensor in saved.items() if ".experts." in name) and "experts" in str(list(saved))
    theirs = peft.PeftModel.from_pretrained(stock(base), result / "adapter")(IDS).logits
    for logits in (ours(result / "adapter"), stock(result)(IDS).logits):
        torch.testing.assert_close(logits, theirs, atol=1e-3, rtol=0)
    assert (theirs - ours(base)).abs().max() > 0.1


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]},
        {"target_modules": [], "target_parameters": ["down_proj", "gate_up_proj", "gate.weight"], "use_rslora": True},
    ],
)
def test_pefts_adapters_of_experts_load(settings, tmp_path):
    base = tiny_models.build("qwen3_moe", tmp_path / "base")
    torch.manual_seed(0)
    theirs = peft.get_peft_model(stock(base), peft.LoraConfig(r=2, init_lora_weights=False, **settings)).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(ours(tmp_path / "adapter"), theirs(IDS).logits, atol=1e-3, rtol=0)


@pytest.mark.sweep
@pytest.mark.parametrize("config", ["qlora", "qat"])
def test_rounded_experts_resume_to_the_same_bits(config, tmp_path):
    base = tiny_models.build("lfm2_moe", tmp_path / "base")
    whole = train(base, tmp_path / "whole", config, "save_every_n_steps=1", "keep_last_n_checkpoints=2")
    first = min((whole / "checkpoints").iterdir())
    resumed = train(base, tmp_path / "resumed", config, f"resume_from_checkpoint={first}")
    assert (whole / "model.safetensors").read_bytes() == (resumed / "model.safetensors").read_bytes()
    if config == "qlora":
        rounded = json.loads((whole / "adapter" / "lowprec.json").read_bytes())["grids"]
        assert sum(name.endswith(STACKS) for name in rounded) == 4
        torch.testing.assert_close(ours(whole / "adapter"), ours(whole), atol=1e-3, rtol=0)


def test_an_adapter_without_experts_is_trained_further_as_it_is(tmp_path):
    base = tiny_models.build("qwen3_moe", tmp_path / "base")
    first = train(base, tmp_path / "first", "lora", "lora.targets=[q_proj,k_proj,v_proj,o_proj]")
    second = train(first / "adapter", tmp_path / "second", "lora")
    names = [load_file(run / "adapter" / "adapter_model.safetensors").keys() for run in (first, second)]
    assert names[0] == names[1]
