"""Opening and loading models."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lowprec import ConfigError
from lowprec.models import open_model
from lowprec.models.load import empty_model, load_model
from lowprec.testing import tiny_model
from tests import llama_cpp, tiny_models

IDS = torch.arange(260, 300)[None]


@pytest.fixture
def folder(tmp_path):
    return tiny_model(tmp_path / "model")


def logits(name, **options):
    return load_model(open_model(name, **options), "cpu", torch.float32)(IDS).logits


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.sweep
@pytest.mark.parametrize("arch", [*tiny_models.ARCHITECTURES, "mixtral", "gpt_neox"])
def test_loads_what_transformers_loads_and_says_nothing(arch, tmp_path, capfd):
    folder = tiny_models.build(arch, tmp_path)
    ours = logits(folder)
    assert capfd.readouterr() == ("", "")
    torch.testing.assert_close(ours, stock(folder)(IDS).logits, atol=1e-4, rtol=0)
    assert open_model(folder).parameter_count == stock(folder).num_parameters()


def test_16_bits_keep_ties_and_fp32_rotary_frequencies(folder):
    source = open_model(folder)
    assert all(parameter.is_meta for parameter in empty_model(source, torch.bfloat16).parameters())
    model = load_model(source, "cpu", torch.bfloat16)
    assert model.lm_head.weight is model.model.embed_tokens.weight and not model.training
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert torch.equal(model.model.rotary_emb.inv_freq, stock(folder).model.rotary_emb.inv_freq)


@pytest.mark.parametrize("layout", ["shards", "pickle", "no prefix"])
def test_other_ways_to_store_the_weights(layout, folder):
    expected, model, weights = logits(folder), stock(folder), load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    if layout == "shards":
        model.save_pretrained(folder, max_shard_size="100KB")
    elif layout == "pickle":
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        save_file({name.removeprefix("model."): value for name, value in weights.items()}, folder / "model.safetensors")
    assert torch.equal(logits(folder), expected)


def test_the_text_half_of_a_gemma_3_with_vision(tmp_path):
    text = tiny_models.build("gemma3", tmp_path / "text")
    whole = shutil.copytree(text, tmp_path / "whole")
    config = {"model_type": "gemma3", "text_config": json.loads((text / "config.json").read_text())}
    (whole / "config.json").write_text(json.dumps(config))
    weights = {f"language_model.{name}": value for name, value in load_file(text / "model.safetensors").items()}
    save_file(weights | {"vision_tower.weight": torch.ones(3)}, whole / "model.safetensors")
    assert torch.equal(logits(whole), logits(text))


def test_a_gguf_wins_in_an_output_folder(folder, capsys):
    path = llama_cpp.export(folder, folder / "model.gguf")
    assert open_model(folder).weight_files() == [path]
    assert "is read from its model.gguf" in capsys.readouterr().err


def test_shards_beside_a_single_file_are_named(folder, tmp_path, capsys):
    stock(folder).save_pretrained(tmp_path / "sharded", max_shard_size="200KB")
    shutil.copytree(tmp_path / "sharded", folder, dirs_exist_ok=True)
    assert open_model(folder).weight_files() == [folder / "model.safetensors"]
    assert "the shards are not used" in capsys.readouterr().err


@pytest.mark.parametrize("way", ["adapter=", "adapter folder", "adapter folder with a config", "output_dir"])
def test_an_adapter_is_merged_as_peft_applies_it(way, folder, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(stock(folder), config).eval()
    model.save_pretrained(adapter := tmp_path / "run" / "adapter")
    if way.endswith("config"):
        shutil.copy(folder / "config.json", adapter)
    if way == "adapter=":
        ours = logits(folder, adapter=str(adapter))
    else:
        ours = logits(adapter if way.startswith("adapter folder") else adapter.parent)
    torch.testing.assert_close(ours, model(IDS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(ours, logits(folder), atol=1e-2)


def test_an_adapters_template_is_used(folder, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], revision="v2")
    peft.get_peft_model(stock(folder), config).save_pretrained(tmp_path / "adapter")
    (tmp_path / "adapter/chat_template.jinja").write_text("{{ messages[0].content }}")
    assert open_model(tmp_path / "adapter").tokenizer.chat_template == "{{ messages[0].content }}"


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: (folder / "config.json").unlink(), "holds no model"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: cut(folder / "model.safetensors"), "model.safetensors: it is incomplete"),
        (lambda folder: cut(folder / "config.json"), "config.json: it is incomplete"),
        (lambda folder: cut(folder / "tokenizer.json"), "tokenizer.*incomplete"),
        (lambda folder: edit(folder / "config.json", num_hidden_layers=3), "layers.2.*is missing"),
        (lambda folder: edit(folder / "config.json", intermediate_size=64), "do not fit"),
        (lambda folder: edit(folder / "config.json", model_type="novel"), "does not know"),
        (lambda folder: edit(folder / "config.json", quantization_config={"quant_method": "awq"}), "another tool"),
        (lambda folder: transformers.AlbertConfig().save_pretrained(folder), "not a causal"),
        (lambda folder: transformers.BartConfig().save_pretrained(folder), "not a causal"),
        (lambda folder: transformers.ViTConfig().save_pretrained(folder), "not a causal"),
    ],
)
def test_mistakes_are_found_on_opening(damage, message, folder):
    damage(folder)
    with pytest.raises(ConfigError, match=message):
        open_model(folder)


def test_a_hub_name_that_cannot_be_fetched(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ConfigError, match="could not be fetched"):
        open_model("someone/something")


@pytest.mark.parametrize("model_type", ["own", "llama"])
def test_a_folders_code_runs_only_when_trusted(model_type, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    expected, ran = logits(folder), tmp_path / "ran"
    module = f"code_{model_type}"
    (folder / f"{module}.py").write_text(
        f"import transformers\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig): model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM): config_class = Config\n"
    )
    auto_map = {"AutoConfig": f"{module}.Config", "AutoModelForCausalLM": f"{module}.Model"}
    edit(folder / "config.json", model_type=model_type, auto_map=auto_map)
    if model_type == "llama":  # transformers has its own code for it
        edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, f"{module}.Tokenizer"]})
        assert torch.equal(logits(folder), expected) and not ran.exists()
        return
    with pytest.raises(ConfigError, match="trust_remote_code=true"):
        open_model(folder)
    assert not ran.exists()
    assert torch.equal(logits(folder, trust_remote_code=True), expected) and ran.exists()
