"""LoRA that also trains the rows of tokens that its base never learned."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lowprec
from lowprec import ConfigError
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.nn import loss
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.predictions import Batch
from lowprec.trainable.transforms import LoraConfig
from lowprec.training.objectives.sft import Sft
from tests import tiny_models
from tests.numbers import error
from tests.training.outputs import same_weights

peft = pytest.importorskip("peft")
CPU = torch.device("cpu")
RESERVED = slice(100, 130)


def raw_base(arch, folder):
    """A model whose end-of-turn token has the same row as 30 others; and that token."""
    end = open_model(tiny_models.build(arch, folder)).tokenizer.convert_tokens_to_ids("<|over|>")
    tensors = load_file(folder / "model.safetensors")
    for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        tensors[name][RESERVED] = tensors[name][end]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder, end


def settings_of(folder):
    return json.loads((folder / "adapter/adapter_config.json").read_text())


@pytest.mark.sweep
@pytest.mark.parametrize(("arch", "config"), [("llama", "lora"), ("qwen2", "qlora")])
def test_it_learns_to_stop(finetune, tmp_path, arch, config):
    base, end = raw_base(arch, tmp_path / "base")
    (data := tmp_path / "short.jsonl").write_text('{"input": "what is it?", "output": "it is"}\n')
    common = [f"model={base}", f"dataset.source={data}", "max_steps=40", "optimizer.lr=1e-2"]
    answers = []
    for name in ("auto", "none"):
        folder = finetune(name, *common, f"lora.train_tokens={name}", config=config)
        asked = [f"model={folder}", "prompt=what is it?", "max_new_tokens=9"]
        answers.append(lowprec.run("generate", None, asked)["completion"])
    assert answers[0] == "it is" != answers[1]
    assert set(map(tuple, settings_of(tmp_path / "auto")["trainable_token_indices"].values())) == {(end,)}


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["llama", "qwen2", "gemma2", "gpt2"])
@pytest.mark.parametrize("recompute", [False, True])
def test_peft_loads_the_rows_and_has_the_same_gradient(finetune, models, monkeypatch, arch, recompute):
    folder = finetune("out", "dtype=fp32", 'lora.train_tokens=["<|over|>", 7]', "max_steps=2", arch=arch)
    base = transformers.AutoModelForCausalLM.from_pretrained(models(arch), attn_implementation="eager")
    theirs = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).eval()
    source = open_model(folder / "adapter")
    ids = torch.tensor([[*source.adapter.tokens, *range(5, 25), *source.adapter.tokens]])
    for opened in (source, open_model(folder)):
        assert error(load_model(opened, CPU, torch.float32)(ids).logits, theirs(ids).logits) < 1e-5
    (theirs(ids, labels=ids).loss * (ids.numel() - 1)).backward()
    ours = Blueprint(source, LoraConfig()).build(CPU, torch.float32)
    assert error(ours.model(ids).logits, theirs(ids).logits) < 1e-5
    if recompute:
        monkeypatch.setattr(loss, "CHUNK_LOGITS", 1)
        monkeypatch.setattr(loss, "SLICE_LOGITS", 1)
        ours.recompute_activations()
        ours.train_without_dropout()
    ours(Batch.pack([(ids[0], ids[0])], CPU), Sft().loss).backward()
    got = [p.grad for name, p in ours.named_parameters() if name.endswith(".rows")]
    expected = [p.grad for name, p in theirs.named_parameters() if "trainable_tokens_delta" in name]
    assert got and all(error(*pair) < 1e-4 for pair in zip(got, expected, strict=True))


def test_a_resumed_run_ends_in_the_same_bits(finetune, tmp_path):
    common = [f"model={raw_base('llama', tmp_path / 'base')[0]}", "lora.rank=2", "lr_scheduler.name=constant"]
    finetune("out", *common, "max_steps=1")
    resumed = finetune("out", *common, "max_steps=3", "resume_from_checkpoint=true")
    assert same_weights(resumed, finetune("unbroken", *common, "max_steps=3"))


def test_a_base_that_knows_its_tokens_gets_a_plain_adapter(finetune):
    folder = finetune("out", "max_steps=1", config="lora")
    assert "trainable_token_indices" not in settings_of(folder)
    assert len({path.stat().st_mode for path in (folder / "adapter").iterdir()}) == 1
    with pytest.raises(ConfigError, match="no token '<nope>'"):
        finetune("other", "lora.train_tokens=<nope>")
