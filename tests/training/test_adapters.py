import json
import shlex
import shutil
from dataclasses import replace

import gguf
import pytest
import torch
import transformers

import lowprec
from lowprec import ConfigError
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.models.weights import read_weights
from lowprec.nn.quantized import QuantizedLayer
from lowprec.quant import Blocks, dequantize, quantize
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.predictions import Batch
from lowprec.trainable.transforms import LoraConfig
from lowprec.training.objectives.sft import Sft
from tests import llama_cpp, tiny_models
from tests.numbers import error
from tests.training.outputs import metrics, report, weights

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied embeddings
CPU = torch.device("cpu")
IDS = torch.arange(5, 65)[None]


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def opened(name, adapter=None):
    return load_model(open_model(str(name), adapter and str(adapter)), CPU, torch.float32)


def held_out(model, data, *extra):
    return lowprec.run("evaluate", overrides=[f"model={model}", f"dataset.source={data}", "dtype=fp32", *extra])["loss"]


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["qwen2", "phi3", "gpt2"])
def test_peft_loads_our_adapter_and_agrees_with_the_merged_model(finetune, models, data, arch):
    folder = finetune("out", "dtype=fp32", "lora.alpha=24", f"dataset_val.source={data}", config="lora", arch=arch)
    base = stock(models(arch))
    before = base(IDS).logits
    theirs = peft.PeftModel.from_pretrained(base, folder / "adapter")(IDS).logits
    assert error(before, theirs) > 0.05
    for ours in (stock(folder), opened(folder / "adapter"), opened(models(arch), folder / "adapter")):
        assert error(ours(IDS).logits, theirs) < 1e-5
    assert held_out(folder, data) == pytest.approx(report(folder)["val_loss"], rel=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("arch", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.self_attn.v_proj": 3}},
        ),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "up_proj"], "modules_to_save": ["lm_head"]}),
        ("qwen2", {"bias": "lora_only"}),
        ("qwen2", {"target_modules": ["embed_tokens"]}),  # its head is tied
        ("qwen2", {"target_modules": ["lm_head"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"trainable_token_indices": [7, 9]}),
        ("gemma2", {"trainable_token_indices": {"embed_tokens": [7, 9]}}),
        ("llama", {"trainable_token_indices": [7, 9]}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [7, 9], "lm_head": [8]}}),
        *(("llama", {"init_lora_weights": start}) for start in ("gaussian", "orthogonal", "mica", "nora")),
        ("gpt2", {"target_modules": "all-linear"}),
    ],
)
def test_pefts_adapters_load(models, tmp_path, arch, settings):
    theirs = peft.get_peft_model(stock(models(arch)), peft.LoraConfig(r=4, **settings)).eval()
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1))
    theirs.save_pretrained(tmp_path)
    assert error(opened(models(arch), tmp_path)(IDS).logits, theirs(IDS).logits) < 1e-5


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["llama", "qwen2"])
@pytest.mark.parametrize("added", [0, 9])
@pytest.mark.parametrize("settings", [{}, {"trainable_token_indices": [7]}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_with_its_embedding_or_added_tokens_loads(models, finetune, tmp_path, arch, added, settings):
    base = stock(models(arch))
    base.resize_token_embeddings(size := base.config.vocab_size + added, mean_resizing=False)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights=False, **settings)).eval()
    theirs.save_pretrained(tmp_path / "peft", save_embedding_layers=True)
    ids = torch.arange(size - 20, size)[None]
    assert error(opened(tmp_path / "peft")(ids).logits, theirs(ids).logits) < 1e-5
    if added and not settings:
        tuned = finetune("out", f"model={tmp_path / 'peft'}", "optimizer.lr=0", "dtype=fp32", "max_steps=1")
        assert error(stock(tuned)(ids).logits, theirs(ids).logits) < 1e-5


def test_lora_gradients_are_pefts(finetune, models):
    adapter = finetune("out", "dtype=fp32", config="lora") / "adapter"
    theirs = peft.PeftModel.from_pretrained(stock(models("llama")), adapter, is_trainable=True)
    (theirs(IDS, labels=IDS).loss * (IDS.numel() - 1)).backward()
    ours = Blueprint(open_model(str(adapter)), LoraConfig()).build(CPU, torch.float32)
    ours(Batch.pack([(IDS[0], IDS[0])], CPU), Sft().loss).backward()
    got, expected = ([p.grad for p in model.parameters() if p.requires_grad] for model in (ours, theirs))
    assert len(got) == 28 and all(error(*pair) < 1e-4 for pair in zip(got, expected, strict=True))


@pytest.mark.sweep
@pytest.mark.parametrize(("arch", "format"), [("llama", "q4_0"), ("gemma2", "iq4_nl"), ("gpt2", "q8_0")])
def test_qlora_is_merged_and_rebuilt_on_the_weights_it_trained_against(finetune, models, data, arch, format):
    settings = ["dtype=fp32", f"lora.base_format={format.upper()}", f"dataset_val.source={data}"]
    folder = finetune("out", *settings, config="qlora", arch=arch)
    trained = report(folder)["val_loss"]
    assert held_out(folder, data) == pytest.approx(trained, rel=1e-5)
    assert held_out(models(arch), data, f"adapter={folder / 'adapter'}") == pytest.approx(trained, rel=1e-5)
    (folder / "adapter/lowprec.json").unlink()
    assert held_out(folder / "adapter", data) != pytest.approx(trained, rel=1e-5)


def test_a_quantized_base_keeps_no_16_bit_matrix(models):
    model = Blueprint(open_model(str(models("qwen2"))), LoraConfig(base_format="q4_0")).build(CPU, torch.bfloat16)
    frozen = [p for p in model.parameters() if p.ndim == 2 and not p.requires_grad]
    assert {p.dtype for p in frozen} == {torch.uint8} and len(frozen) == 15
    assert model.model.lm_head.weight is model.model.model.embed_tokens.weight


@pytest.mark.slow
def test_qlora_reads_a_ggufs_own_blocks_and_quantizing_keeps_the_gain(finetune, models, data, tmp_path):
    def quantize(model, name, format):
        settings = [
            f"model={model}",
            f"quantizer.format={format}",
            "quantizer.method=rtn",
            f"output_dir={tmp_path / name}",
        ]
        lowprec.run("quantize", overrides=settings)
        return tmp_path / name

    base = quantize(models("llama"), "base", "q4_0")
    folder = finetune("out", f"model={base}", "dtype=fp32", "epochs=4", f"dataset_val.source={data}", config="qlora")
    before, after = metrics(folder, "val_loss")
    assert before == pytest.approx(held_out(base, data), rel=1e-5)
    assert json.loads((folder / "adapter/lowprec.json").read_text())["base_format"] == "q4_0"
    assert before - held_out(quantize(folder, "tuned", "q8_0"), data) > 0.99 * (before - after)
    for model in (folder, folder / "adapter"):
        with pytest.raises(ConfigError, match="would erase what it learned.*q8_0 or q6_k"):
            quantize(model, "erased", "q4_0")


def test_an_adapter_on_q4_k_m_opens_with_the_very_blocks_that_it_was_trained_on(finetune, tmp_path):
    model = tiny_models.build("llama", tmp_path / "model", **tiny_models.WIDE)
    base = llama_cpp.export(model, tmp_path / "base.gguf", "q4_k_m")
    folder = finetune("out", f"model={base}", "dtype=fp32", "max_steps=1", config="qlora")
    merged, adapted = (dict(read_weights(open_model(path))) for path in (folder, folder / "adapter"))
    assert all(torch.equal(adapted[name], weight) for name, weight in merged.items())


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["q4_0", "iq4_nl", "q8_0"])
def test_a_small_qlora_update_survives_q8_0(finetune, tmp_path, format):
    folder = finetune(
        "out", f"lora.base_format={format}", "lora.base_method=rtn", "dtype=fp32", "optimizer.lr=3e-4", config="qlora"
    )
    lowprec.run("quantize", overrides=[f"model={folder}", f"output_dir={tmp_path / 'gguf'}"])
    adapted, shipped = open_model(folder / "adapter"), dict(read_weights(open_model(tmp_path / "gguf")))
    stored, exact = dict(read_weights(replace(adapted, adapter=None))), dict(read_weights(adapted))
    base = {name: dequantize(quantize(stored[name], format)) for name in adapted.adapter.updates}
    learned, kept = (torch.cat([(tensors[n] - base[n]).flatten() for n in base]) for tensors in (exact, shipped))
    assert kept @ learned / (learned @ learned) == pytest.approx(1, abs=0.1)


def test_merging_into_bf16_reports_its_drift(finetune, models):
    folder = finetune("out", "optimizer.lr=1e-4", config="lora")
    base, merged, exact = (
        m.state_dict() for m in (stock(models("llama")).bfloat16(), stock(folder), opened(folder / "adapter"))
    )
    original = stock(models("llama")).state_dict()
    learned = torch.cat([(exact[name] - original[name]).flatten() for name in exact])
    stored = torch.cat([(merged[name] - base[name].float()).flatten() for name in exact])
    assert report(folder)["merge_drift"] == pytest.approx(error(stored, learned), rel=0.01)


@pytest.mark.slow
def test_an_adapter_alone_is_a_model_and_can_be_trained_further(finetune, data, tmp_path):
    settings = ["dtype=fp32", "save_adapter_weights_only=true", f"dataset_val.source={data}"]
    first = shutil.move(finetune("out", *settings, config="qlora"), tmp_path / "moved")
    assert not (first / "config.json").exists()
    second = finetune("more", *settings, f"model={first}", config="qlora")
    assert report(second)["initial_val_loss"] == pytest.approx(report(first)["val_loss"], rel=1e-6)
    with pytest.raises(ConfigError, match="another rank") as refusal:
        finetune("other", f"model={first}", "lora.rank=2")
    advised = shlex.split(str(refusal.value).split(", set ")[1].removesuffix("."))
    assert advised[:2] == ["lora.rank=8", "lora.alpha=16"]
    assert report(finetune("other", f"model={first}", *advised))["steps"]


def test_an_adapter_for_another_model_or_cut_short_is_refused(finetune, models):
    adapter = finetune("out", config="lora") / "adapter"
    with pytest.raises(ConfigError, match="does not fit this model"):
        opened(models("qwen3"), adapter)
    (adapter / "adapter_model.safetensors").write_bytes(b"\x10" + bytes(20))
    with pytest.raises(ConfigError, match="Cannot read the adapter"):
        opened(adapter)


@pytest.mark.sweep
@pytest.mark.parametrize(("arch", "format"), [("llama", "q4_0"), ("gemma2", "iq4_nl"), ("gpt2", "q4_0")])
def test_qat_exports_the_bytes_that_it_trained(finetune, data, tmp_path, arch, format):
    folder = finetune(
        "out", "dtype=fp32", f"qat.format={format}", f"dataset_val.source={data}", config="qat", arch=arch
    )
    assert held_out(folder, data) == pytest.approx(report(folder)["val_loss"], rel=1e-5)
    assert report(folder)["val_loss"] < report(folder)["initial_val_loss"] - 0.3 and weights(folder)
    assert gguf.GGMLQuantizationType[format.upper()] in {
        t.tensor_type for t in gguf.GGUFReader(folder / "model.gguf").tensors
    }
    model = Blueprint(open_model(str(folder / "checkpoints/step-000003")), None, format).build(CPU, torch.float32).model
    exported = {n: w for n, w in read_weights(open_model(str(folder)), blocks=True) if isinstance(w, Blocks)}
    layers = {name: model.get_submodule(name.removesuffix(".weight")) for name in exported}
    assert all(
        isinstance(layer, QuantizedLayer) and torch.equal(layer.matrix().data, exported[n].data)
        for n, layer in layers.items()
    )
