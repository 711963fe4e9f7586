"""Every stored tensor is used or named: whatever is done to a folder, the result is transformers' or a refusal."""

import json
import random
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lowprec
from lowprec import ConfigError, RunError, hub
from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.models import open_model
from lowprec.models.weight_files import WeightFiles
from lowprec.testing import tiny_model
from tests import tiny_models

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EMBEDDING, QUERY = "model.embed_tokens.weight", "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_models.build("qwen2", root / "model"))
    peft.get_peft_model(base, peft.LoraConfig(r=4, init_lora_weights=False)).save_pretrained(root / "adapter")
    (root / "data.jsonl").write_text('{"input": "what is it?", "output": "it is the one for you"}\n')
    return root


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "root")


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def store(path, change):
    change(tensors := load_file(path))
    save_file({key: tensor.clone().contiguous() for key, tensor in tensors.items()}, path, {"format": "pt"})


def run(recipe, root, *overrides):
    data = "dataset_val" if recipe == "quantize" else "dataset"
    common = [f"model={root / 'model'}", f"{data}.source={root / 'data.jsonl'}", "dtype=fp32", "device=cpu"]
    return lowprec.run(recipe, None, [*common, *overrides])


def stock_loss(root, model="model", adapter=False):
    stock = transformers.AutoModelForCausalLM.from_pretrained(root / model, dtype=torch.float32)
    stock = peft.PeftModel.from_pretrained(stock, root / "adapter") if adapter else stock
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / model)
    [example] = load_examples(DatasetConfig(str(root / "data.jsonl")), tokenizer, None)
    return stock(input_ids=example.input_ids[None], labels=example.labels[None]).loss.item()


def separate_head(root):
    store(root / "model/model.safetensors", lambda t: t.update({"lm_head.weight": 3 * t[EMBEDDING].flip(0)}))


def test_a_stored_head_is_used_although_the_config_ties_it(root):
    tied = run("evaluate", root)["loss"]
    separate_head(root)
    assert run("evaluate", root)["loss"] == pytest.approx(stock_loss(root), rel=1e-5) != tied
    run("finetune", root, f"output_dir={root / 'out'}", "optimizer.lr=0")
    assert stock_loss(root, "out") == pytest.approx(stock_loss(root), rel=1e-5)
    run("quantize", root, f"output_dir={root / 'gguf'}", "quantizer.format=f16")
    assert run("evaluate", root, f"model={root / 'gguf'}")["loss"] == pytest.approx(stock_loss(root), rel=1e-2)


def test_a_stored_head_is_used_when_it_shows_only_after_the_download(root, monkeypatch):
    separate_head(root)
    first_time = iter([True])
    monkeypatch.setattr(WeightFiles, "need_download", property(lambda _: next(first_time, False)))
    assert run("evaluate", root)["loss"] == pytest.approx(stock_loss(root), rel=1e-5)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        (
            "config.json",
            {"num_hidden_layers": 1, "layer_types": None},
            "layers.1.* the config has fewer",
        ),
        ("config.json", {"num_hidden_layers": 0, "layer_types": None}, "num_hidden_layers: 0"),
        ("config.json", {"num_hidden_layers": 10**9, "layer_types": None}, "the limit is"),
        ("config.json", {"architectures": [3]}, "not a list of class names"),
        ("config.json", {"eos_token_id": "x"}, "eos_token_id"),
        ("config.json", {"quantization": {"group_size": 64, "bits": 4}}, "another tool"),
        ("generation_config.json", {"eos_token_id": "x"}, "eos_token_id"),
        ("generation_config.json", {"eos_token_id": [1, [2]]}, "eos_token_id"),
        ("../adapter/adapter_config.json", {"init_lora_weights": "astra"}, "init_lora_weights=astra"),
        ("../adapter/adapter_config.json", {"use_next_years_idea": True}, "use_next_years_idea"),
        ("../adapter/adapter_config.json", {"r": 8}, "not of rank 8"),
        ("../adapter/lowprec.json", {"grids": [1]}, "Cannot read the adapter"),
        ("../adapter/lowprec.json", {"grids": {EMBEDDING: "q3"}}, "'q3', which is unknown"),
        ("../adapter/lowprec.json", {"grids": {"model.norm.weight": "q4_0"}}, "does not fit"),
    ],
)
def test_a_wrong_setting_is_refused_on_opening(root, file, changes, message):
    edit(root / "model" / file, **changes)
    with pytest.raises(ConfigError, match=message):
        open_model(root / "model", str(root / "adapter"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t[f"{QUERY}.weight"][3].fill_(torch.nan), "damaged: .*q_proj.weight holds NaN"),
        (lambda t: t.update({f"{QUERY}.scales": torch.ones(64, 1)}), "another tool"),
        (lambda t: t.update({f"{QUERY}.weight": torch.ones(64, 64, dtype=torch.int8)}), "another tool"),
        (lambda t: t.update({"model.layers.0.mlp.up_proj.bias": torch.ones(96)}), "up_proj.bias is stored"),
    ],
)
def test_a_wrong_tensor_is_refused_with_its_cause(root, change, message):
    store(root / "model/model.safetensors", change)
    with pytest.raises(ConfigError, match=message):
        run("finetune", root, f"output_dir={root / 'out'}")


def test_a_layer_that_guesses_further_tokens_is_named_and_kept(root, capsys):
    edit(root / "model/config.json", num_hidden_layers=1, layer_types=None, num_nextn_predict_layers=1)
    run("finetune", root, f"output_dir={root / 'out'}")
    assert "model.layers.1 (12 tensors)" in capsys.readouterr().err
    assert load_file(root / "out/model.safetensors").keys() == load_file(root / "model/model.safetensors").keys()


@pytest.mark.parametrize("recipe", ["finetune", "evaluate"])
def test_a_template_that_raises_is_refused(root, recipe):
    (root / "model/chat_template.jinja").write_text("{{ 1/0 }}")
    with pytest.raises(ConfigError, match="template"):
        run(recipe, root, f"output_dir={root / 'out'}")


@pytest.mark.parametrize("recipe", ["finetune", "evaluate", "generate"])
def test_a_token_that_the_embedding_lacks_is_named_before_any_work(tmp_path, recipe):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model := tiny_model(tmp_path / "model"))
    tokenizer.add_tokens(["<late>"])
    tokenizer.save_pretrained(model)
    (data := tmp_path / "data.jsonl").write_text('{"text": "it is the one"}\n' * 30 + '{"text": "it is <late>"}\n')
    given = "prompt=a <late>" if recipe == "generate" else f"dataset.source={data}"
    with pytest.raises(ConfigError, match="has the token <late>"):
        lowprec.run(recipe, None, [f"model={model}", given, f"output_dir={tmp_path / 'out'}"])
    assert not (tmp_path / "out").exists()


def test_yarn_stretches_the_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}
    source = open_model(tiny_models.build("qwen3", tmp_path, max_position_embeddings=64, rope_parameters=rope))
    assert source.context_length == 256
    settings = [f"model={tmp_path}", "prompt=" + "x" * 100, "chat=false", "min_new_tokens=4", "max_new_tokens=4"]
    assert lowprec.run("generate", None, settings)["new_tokens"] == 4


def test_a_download_that_keeps_dropping_is_one_message(monkeypatch, tmp_path):
    def drop(*_, **__):
        raise Exception("peer closed connection\nwithout sending complete message body")

    monkeypatch.setattr(hub.huggingface_hub, "snapshot_download", drop)
    with pytest.raises(RunError, match="^Could not download a/b: peer closed .* Run it again to continue.$"):
        hub.fetch_files("a/b", tmp_path, ["model.safetensors"])


def mutate_tensors(path, chance):
    def change(tensors):
        key, table = chance.choice(sorted(tensors)), tensors.get(EMBEDDING, torch.ones(2, 2))
        tensor = tensors.pop(key)
        added = chance.choice(
            [
                {},
                {key: tensor * 2},
                {key: tensor.half()},
                {key: tensor[:-1]},
                {key: tensor[None]},
                {key: tensor.int()},
                {key: tensor * torch.nan},
                {key.removeprefix("model."): tensor},
                {key: tensor, key.replace(".0.", ".2.").replace(".1.", ".2."): tensor},
                {key: tensor, "value_head.weight": tensor},
                {key: tensor, "lm_head.weight": table},
                {key: tensor, "lm_head.weight": table.flip(0)},
            ]
        )
        tensors.update(added)

    store(path, change)


def mutate_settings(path, chance):
    settings = json.loads(path.read_text())
    value = settings[key := chance.choice(sorted(settings))]
    values = [None, 0, -1, 1, 2, 0.5, 10**9, True, False, "x", [3], {"x": 1}]
    edit(path, **{key: chance.choice([*values, *([value * 2] * 6 if type(value) in (int, float) else [])])})


def cut_short(path, chance):
    path.write_bytes(path.read_bytes()[: chance.randrange(path.stat().st_size)])


MUTATIONS = [
    *[(mutate_settings, "model/config.json"), (mutate_settings, "adapter/adapter_config.json")] * 3,
    *[(mutate_tensors, "model/model.safetensors"), (mutate_tensors, "adapter/adapter_model.safetensors")] * 2,
    (mutate_settings, "model/generation_config.json"),
    (cut_short, "model/model.safetensors"),
    (cut_short, "adapter/adapter_model.safetensors"),
]


@pytest.mark.parametrize("seed", [*range(26), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(26, 260))])
def test_a_mutated_folder_gives_transformers_loss_or_a_refusal(original, root, seed):
    mutate, file = MUTATIONS[seed % len(MUTATIONS)]
    mutate(root / file, random.Random(seed))
    adapter = file.startswith("adapter")
    try:
        ours = run("evaluate", root, *[f"adapter={root / 'adapter'}"] * adapter)["loss"]
    except ConfigError as refusal:
        assert "root" in str(refusal) or "Qwen2" in str(refusal), "it does not say which model or file"
        return
    try:
        expected = stock_loss(root, adapter=adapter)
    except Exception:  # where they refuse a setting that has no bearing on the result, ours must be unmoved by it
        expected = stock_loss(original, adapter=adapter)
    assert ours == pytest.approx(expected, rel=1e-4)
