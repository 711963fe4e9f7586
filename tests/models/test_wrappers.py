"""A model with vision comes back whole, and its adapters pass to and from PEFT."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lowprec
from lowprec.models import open_model
from lowprec.models.load import load_model
from tests.numbers import error
from tests.sweep import tiny

peft = pytest.importorskip("peft")
IDS = torch.arange(5, 45)[None]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("wrappers")
    return lambda kind: root / kind if (root / kind).exists() else tiny.build(kind, root / kind)


def finetune(model, folder, *overrides, config="full"):
    settings = ["dtype=fp32", "device=cpu", "max_steps=1", "dataset.max_examples=2", "dataset.max_seq_len=200"]
    lowprec.run("finetune", config, [f"model={model}", f"output_dir={folder}", *settings, *overrides])
    return folder


def whole(folder):
    model, info = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not (info["missing_keys"] or info["unexpected_keys"])
    return model


def logits(name, adapter=None):
    return load_model(open_model(name, adapter), "cpu", torch.float32)(IDS).logits


@pytest.mark.slow
def test_a_resumed_run_keeps_all_that_is_not_text(bases, tmp_path, capsys):
    base = shutil.copytree(bases("qwen3_5"), tmp_path / "base")
    stored = load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.ones(3, 3).bfloat16()}
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    (base / "preprocessor_config.json").write_text('{"size": 7}')
    finetune(base, tmp_path / "out")
    out = finetune(base, tmp_path / "out", "max_steps=2", "resume_from_checkpoint=true")
    assert "model.visual (" in (said := capsys.readouterr().err) and "mtp (1 tensor)" in said
    for folder in (out, out / "checkpoints/step-000002"):
        saved = load_file(folder / "model.safetensors")
        unchanged = {key for key in stored if torch.equal(saved[key], stored[key])}
        assert saved.keys() == stored.keys() and unchanged == {k for k in stored if "visual" in k or "mtp" in k}
        assert (folder / "preprocessor_config.json").read_text() == '{"size": 7}'
    for model in (whole(out), transformers.AutoModelForCausalLM.from_pretrained(out)):
        assert error(model(IDS).logits, logits(out)) < 1e-5


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "qwen3_vl"])
def test_adapters_pass_to_and_from_peft(bases, tmp_path, kind, capsys):
    base = bases(kind)
    ours = finetune(base, tmp_path / "out", "optimizer.lr=1e-2", config="lora") / "adapter"
    assert error(logits(ours), logits(base)) > 0.01
    models = [whole(base)] + ([] if kind == "qwen3_vl" else [transformers.AutoModelForCausalLM.from_pretrained(base)])
    for model in models:
        assert error(peft.PeftModel.from_pretrained(model, ours)(IDS).logits, logits(ours)) < 1e-4
    theirs = peft.get_peft_model(whole(base), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    theirs.save_pretrained(tmp_path / "peft")
    assert error(logits(base, tmp_path / "peft"), theirs(IDS).logits) < 1e-4
    assert "outside the language model" in capsys.readouterr().err


def test_a_wrappers_config_over_text_names_opens_and_is_saved_as_text(bases, tmp_path):
    """That is how the first release saved Qwen3.5."""
    old = shutil.copytree(bases("qwen3_5"), tmp_path / "old")
    stored = load_file(old / "model.safetensors")
    text = {key.replace("language_model.", ""): value for key, value in stored.items() if "visual" not in key}
    save_file(text, old / "model.safetensors")
    assert torch.equal(logits(old), logits(bases("qwen3_5")))
    out = finetune(old, tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["model_type"] == "qwen3_5_text"
    assert error(transformers.AutoModelForCausalLM.from_pretrained(out)(IDS).logits, logits(out)) < 1e-5


def test_an_export_names_what_it_leaves_out(bases, tmp_path, capsys):
    lowprec.run("quantize", None, [f"model={bases('mistral3')}", f"output_dir={tmp_path}", "quantizer.format=f16"])
    assert "vision_tower (" in (said := capsys.readouterr().err) and "a GGUF leaves them out" in said
    assert error(logits(tmp_path), whole(bases("mistral3"))(IDS).logits) < 0.01
