"""A QLoRA base that GPTQ rounded, and full fine-tunes that start from a GGUF."""

import json
import shutil

import pytest
import torch

import lowprec
from lowprec import ConfigError
from lowprec.cli.runner import prepare
from lowprec.compression.budget import Budget
from lowprec.compression.quality import compare
from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.models import open_model
from lowprec.models.weights import read_weights
from lowprec.quant import dequantize, quantize
from lowprec.quant.rtn import unbiased
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.transforms import LoraConfig
from tests import llama_cpp

GPTQ = "lora.base_method=gptq", "dtype=fp32"


def weights(name):
    return dict(read_weights(open_model(name)))


def same(first, second):
    return all(torch.equal(weight, second[name]) for name, weight in first.items())


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["gpt2", "qwen3_moe"])
def test_the_base_is_nearer_the_original_and_the_adapter_opens_on_it(arch, finetune, models, data, tmp_path):
    original, lost = open_model(models(arch)), {}
    ids = load_examples(DatasetConfig(str(data)), original.tokenizer, 256)[4].input_ids.long()[None]
    for method in ("rtn", "auto"):
        settings = f"lora.base_method={method}", "dtype=fp32", "max_steps=1", "optimizer.lr=0"
        folder = finetune(method, *settings, config="qlora", arch=arch)
        lost[method] = compare(original, open_model(folder), ids, torch.device("cpu"))["kl_divergence"]
    assert lost["auto"] < 0.6 * lost["rtn"]
    moved = shutil.move(folder / "adapter", tmp_path / "moved")
    assert same(dict(read_weights(open_model(models(arch), moved))), weights(folder))
    (moved / "adapter_base.safetensors").unlink()
    with pytest.raises(ConfigError, match="lacks adapter_base.safetensors"):
        open_model(models(arch), moved)


def test_a_run_resumes_and_an_adapter_trains_on_without_rounding_again(finetune, monkeypatch):
    settings = *GPTQ, "lr_scheduler.name=constant"
    whole = finetune("whole", *settings, "max_steps=2", config="qlora")
    finetune("parts", *settings, "max_steps=1", config="qlora")
    monkeypatch.setattr("lowprec.training.qlora_base.round_layers", lambda *_: pytest.fail("it was rounded again"))
    parts = finetune("parts", *settings, "max_steps=2", "resume_from_checkpoint=true", config="qlora")
    assert same(weights(parts / "adapter"), weights(whole))
    more = finetune("more", f"model={whole / 'adapter'}", "dtype=fp32", "max_steps=1", "optimizer.lr=0", config="lora")
    assert same(weights(more / "adapter"), weights(whole))


def test_a_method_that_cannot_apply_is_refused_or_named(finetune, models, tmp_path, capsys):
    with pytest.raises(ConfigError, match="set lora.base_format"):
        finetune("out", *GPTQ, config="lora")
    with pytest.raises(ConfigError, match="rtn or gptq"):
        finetune("out", "lora.base_method=awq", config="qlora")
    base = llama_cpp.export(models("llama"), tmp_path / "base.gguf", "q4_0")
    folder = finetune("out", f"model={base}", *GPTQ, "lora.base_format=q8_0", "max_steps=1", config="qlora")
    said = capsys.readouterr().err
    assert "lora.base_method is not used" in said and "lora.base_format=q8_0 is not used" in said
    assert json.loads((folder / "adapter/lowprec.json").read_text())["format_version"] == 1


@pytest.mark.parametrize("format", ["q4_0", "q8_0"])
def test_a_full_fine_tune_of_a_gguf_records_its_formats_and_keeps_its_update(format, finetune, models, tmp_path):
    base = llama_cpp.export(models("llama"), tmp_path / "base.gguf", format)
    folder = finetune("out", f"model={base}", "dtype=fp32", "optimizer.lr=5e-5", "max_steps=2")
    assert json.loads((folder / "lowprec.json").read_text())["grids"] == open_model(base).stored_formats
    if format == "q4_0":
        with pytest.raises(ConfigError, match="would erase what it learned"):
            lowprec.run("quantize", None, [f"model={folder}", "quantizer.format=q4_0", "quantizer.method=rtn"])
        return
    lowprec.run("quantize", None, [f"model={folder}", f"output_dir={tmp_path / 'gguf'}"])
    before, after, written = weights(base), weights(folder), weights(tmp_path / "gguf")
    for name in ("lm_head.weight", "model.layers.0.mlp.up_proj.weight"):
        learned, kept = ((each[name] - before[name]).flatten() for each in (after, written))
        assert kept @ learned / (learned @ learned) == pytest.approx(1, abs=0.3)


def test_the_default_is_gptq_where_the_family_allows(finetune, models, tmp_path, capsys):
    base = llama_cpp.export(models("llama"), tmp_path / "base.gguf", "q4_0")
    runs = {"known": [], "unknown": [f"model={models('gpt_neox')}"], "gguf": [f"model={base}"]}
    runs["as the release saved it"] = ["lora.base_method=null"]
    folders = {name: finetune(name, *settings, "max_steps=1", config="qlora") for name, settings in runs.items()}
    assert [name for name, each in folders.items() if (each / "adapter/adapter_base.safetensors").exists()] == ["known"]
    assert "is not used" not in capsys.readouterr().err


@pytest.mark.parametrize("method", ["rtn", "gptq"])
@pytest.mark.parametrize(("base", "format"), [("iq4_nl", "iq4_xs"), ("q4_k_m", "q5_0"), ("q4_0", "q5_0")])
def test_the_levels_of_the_base_are_refused_under_any_name(base, format, method, finetune):
    folder = finetune("out", f"lora.base_format={base}", "lora.base_method=rtn", "max_steps=1", config="qlora")
    with pytest.raises(ConfigError, match="would erase what it learned"):
        prepare(
            "quantize", None, [f"model={folder}", f"quantizer.format={format}", f"quantizer.method={method}"]
        ).check()


def test_max_size_never_chooses_the_levels_of_the_base(finetune):
    candidates = Budget(open_model(finetune("out", "max_steps=1", config="qlora")), "1GB").candidates
    assert candidates["model.layers.0.mlp.up_proj.weight"] == ["q4_0", "q5_0", "q5_1", "q8_0"]


@pytest.mark.parametrize("format", ["iq4_nl", "q4_0", "q5_k", "q6_k"])
def test_stochastic_rounding_keeps_a_small_update_on_the_same_levels(format):
    generator = torch.Generator().manual_seed(0)
    base = dequantize(quantize(torch.randn(512, 512, generator=generator), format))
    update = 0.01 * torch.randn(512, 512, generator=generator)
    kept = dequantize(unbiased(base + update, format, generator)) - base
    assert (kept * update).sum() / update.square().sum() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("format", "method"), [("q6_k", "rtn"), ("q6_k", "gptq"), ("q5_1", "rtn"), ("q5_0", "gptq")])
def test_the_update_survives_in_other_formats(format, method, finetune, data, tmp_path):
    before, after = (
        finetune(f"out-{lr}", "dtype=fp32", f"optimizer.lr={lr}", "max_steps=2", config="qlora") for lr in (1e-12, 1e-3)
    )
    settings = [f"model={after}", f"quantizer.format={format}", f"quantizer.method={method}"]
    settings += [f"calibration.source={data}", f"output_dir={tmp_path / 'gguf'}"]
    lowprec.run("quantize", None, settings)
    base, tuned, written = (
        torch.cat([weight.flatten() for name, weight in sorted(weights(each).items()) if "_proj.weight" in name])
        for each in (before, after, tmp_path / "gguf")
    )
    learned = tuned - base
    assert (written - base) @ learned / (learned @ learned) == pytest.approx(1, abs=0.2)


def test_experts_are_adapted_under_their_checkpoints_names(models):
    blueprint = Blueprint(open_model(models("lfm2_moe")), LoraConfig(targets=["w1", "w2"]))
    stacks = {name.rpartition(".")[2] for name, target in blueprint.targets.items() if target.experts}
    assert stacks == {"gate_up_proj", "down_proj"}
