"""`compute_dtype=int8` from a config and from `accelerate`. The portable kernels stand in on a CPU without VNNI."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

import lowprec
from lowprec.cli.runner import prepare
from lowprec.kernels.joint import JointWeights
from lowprec.notices import notice_once
from lowprec.patching import int8
from lowprec.precision.facts import DeviceFacts
from lowprec.precision.support import support
from lowprec.training import run as run_module
from tests.numbers import error, randn

INT8 = "compute_dtype=int8"


@pytest.fixture
def on_any_cpu(monkeypatch, use_kernels):
    if int8._obstacle(torch.device("cpu"), torch.bfloat16):
        use_kernels("portable")
        monkeypatch.setattr(int8, "_obstacle", lambda *_: None)


def column(folder, name):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "keys",
    [
        ["lora.rank=8"],
        [],
        ["dtype=fp16"],
        ["lora.base_format=q4_0", "lora.base_method=rtn", "lora.rank=3"],
        ["qat.format=q8_0"],
        ["enable_activation_checkpointing=true", "optimizer_in_bwd=true"],
    ],
    ids=str,
)
def test_it_learns_as_16_bits_do_and_validates_in_16(on_any_cpu, finetune, keys):
    keys = [*keys, "max_steps=6", "val_fraction=0.2"]
    usual, eight = finetune("usual", *keys), finetune("eight", *keys, INT8)
    assert column(eight, "loss") != column(usual, "loss")
    assert column(eight, "loss") == pytest.approx(column(usual, "loss"), rel=0.02)
    assert column(eight, "val_loss")[0] == column(usual, "val_loss")[0] > column(eight, "val_loss")[-1]


def test_an_encoder_learns_as_in_16_bits(on_any_cpu, tmp_path):
    settings = {"model": lowprec.testing.tiny_encoder(tmp_path / "base"), "folds": 0, "max_steps": 4}
    for name in ("auto", "int8"):
        lowprec.run("finetune", "task", settings | {"compute_dtype": name, "output_dir": tmp_path / name})
    usual, eight = (column(tmp_path / name, "loss") for name in ("auto", "int8"))
    assert eight != usual and eight == pytest.approx(usual, rel=0.05)


def test_a_resumed_run_has_the_same_bits(on_any_cpu, finetune):
    keys = ["lora.rank=8", "lr_scheduler.name=constant", INT8]
    whole = finetune("whole", *keys, "max_steps=3")
    finetune("parts", *keys, "max_steps=1")
    parts = finetune("parts", *keys, "max_steps=3", "resume_from_checkpoint=true")
    ours, expected = (load_file(folder / "adapter" / "adapter_model.safetensors") for folder in (parts, whole))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_accelerate_rounds_the_forward_product_only_in_training(on_any_cpu):
    usual = lowprec.accelerate(torch.nn.Linear(200, 70), torch.bfloat16)
    eight = lowprec.accelerate(copy.deepcopy(usual), compute_dtype="int8")
    x = randn(50, 200, dtype=torch.bfloat16)
    assert 3e-3 < error(eight(x), usual(x)) < 0.012
    outputs = [layer.eval()(x) for layer in (eight, usual)]
    assert torch.equal(*outputs)
    torch.autograd.backward(outputs, [randn(50, 70, dtype=torch.bfloat16, seed=1)] * 2)
    assert 3e-3 < error(eight.weight.grad, usual.weight.grad) < 0.012


def test_accelerate_turns_it_off_again(on_any_cpu):
    usual, x = lowprec.accelerate(torch.nn.Linear(200, 70), torch.bfloat16), randn(50, 200, dtype=torch.bfloat16)
    assert torch.equal(lowprec.accelerate(lowprec.accelerate(copy.deepcopy(usual), None, "int8"))(x), usual(x))


@pytest.mark.sweep
@pytest.mark.parametrize("key", ["lora.rank=4", "lora.rank=8", "lora.rank=64", "train_layers=1"])
def test_packing_the_frozen_weights_once_changes_no_bit(on_any_cpu, finetune, monkeypatch, key):
    packed, panels = [], JointWeights.panels
    monkeypatch.setattr(JointWeights, "panels", lambda joint, back: packed.extend(joint.weights) or panels(joint, back))
    once = column(finetune("once", key, INT8), "loss")
    assert 7 < len({weight.data_ptr() for weight in packed}) >= len(packed) / 2
    monkeypatch.setattr(run_module, "packs_base_once", lambda *_: False)
    assert column(finetune("each time", key, INT8), "loss") == pytest.approx(once, rel=0, abs=0)


def test_where_it_gains_nothing_it_says_so_and_keeps_16_bits(finetune, use_kernels, capsys):
    use_kernels("portable")
    notice_once.cache_clear()
    assert column(finetune("eight", "max_steps=2", INT8), "loss") == column(finetune("usual", "max_steps=2"), "loss")
    assert capsys.readouterr().err.count("compute_dtype=int8 is not used, since ") == 1


@pytest.mark.parametrize(
    ("facts", "level"),
    [
        (DeviceFacts("cpu", "Zen 3", frozenset({"avx2"})), "unsupported"),
        (DeviceFacts("cpu", "Alder Lake", frozenset({"avx2", "avx_vnni"})), "native"),
        (DeviceFacts("cpu", "Zen 4", frozenset({"avx512_vnni", "avx512_bf16"})), "native"),
        (DeviceFacts("cpu", "Apple M1", frozenset({"neon", "dot"})), "native"),
        (DeviceFacts("cpu", "Sapphire Rapids", frozenset({"avx512_vnni", "amx_bf16"})), "unsupported"),
        (DeviceFacts("nvidia", "H100", capability=(9, 0)), "unsupported"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_which_devices_gain(facts, level):
    assert support(torch.int8, facts).level == level


@pytest.mark.parametrize(("key", "message"), [("compute_dtype=int4", "auto or int8"), ("dtype=int8", INT8)])
def test_a_wrong_key_names_the_right_one(finetune, key, message):
    with pytest.raises(lowprec.ConfigError, match=message):
        finetune("out", key)


def peak(model, data, *keys):
    keys = [f"model={model}", f"dataset.source={data}", "device=cpu", *keys]
    return prepare("finetune", None, keys).check()["peak_memory_bytes"]


def test_the_estimate_counts_a_base_that_is_packed_once(on_any_cpu, models, data):
    weights = load_file(models("llama") / "model.safetensors")
    adapted = sum(weight.numel() for name, weight in weights.items() if "_proj" in name)

    def added(*keys):
        return peak(models("llama"), data, *keys, INT8) - peak(models("llama"), data, *keys)

    assert added("lora.rank=8") >= 2 * adapted
    assert added() == added("lora.rank=8", "enable_activation_checkpointing=true") == 0


def test_smaller_passes_are_the_first_advice_where_memory_is_short(models, data, monkeypatch):
    keys = ["batch_size=11", "share_prefixes=false", "dataset.system=" + "what is it? " * 20]
    lean = peak(models("llama"), data, *keys, "max_tokens_per_pass=576")
    assert peak(models("llama"), data, *keys) > lean
    monkeypatch.setattr(run_module, "available_memory", lambda _: lean)
    with pytest.raises(lowprec.ConfigError, match="with: max_tokens_per_pass=576$"):
        peak(models("llama"), data, *keys)
