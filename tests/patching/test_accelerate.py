import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from torch import nn

import lowprec
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.notices import notice_once
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.predictions import Batch
from lowprec.training.objectives.sft import Sft
from tests import tiny_models
from tests.numbers import error, randn

CPU = torch.device("cpu")
FAMILIES = {
    **{name: {} for name in ("llama", "qwen3", "gemma2", "gemma3", "phi3")},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},  # all of them, so that rounding reroutes no token
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2},
    "gpt_neox": {},
    "bloom": {},
    "mamba": {"state_size": 4},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def folder(name):
        return root / name if (root / name).exists() else tiny_models.build(name, root / name, **FAMILIES[name])

    return folder


def examples():
    """Longer than the sliding window, with prompts that are not trained."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(5, 200, (length,), generator=generator) for length in (37, 9, 50)]
    return [(ids, ids.masked_fill(torch.arange(len(ids)) < 4, -100)) for ids in rows]


def stock_loss(model):
    return sum(model(input_ids=ids[None], labels=labels[None]).loss * (labels >= 0).sum() for ids, labels in examples())


def flat_gradient(model):
    return torch.cat([p.grad.flatten().double() for p in model.parameters()])


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES)
def test_packed_loss_and_gradients_are_the_stock_models(folders, name):
    source = open_model(str(folders(name)))
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        folders(name), attn_implementation="eager", dtype=torch.float32
    )
    (expected := stock_loss(stock)).backward()
    for dtype, loss_error, gradient_error in [
        (torch.float32, 2e-6, 2e-5),
        (torch.float16, 3e-4, 0.02),
        (torch.bfloat16, 2e-3, 0.1),
    ]:
        model = Blueprint(source).build(CPU, dtype).train()
        assert model.packs == (name not in ("bloom", "mamba")) and model._shaping
        rows = [examples()] if model.packs else [[example] for example in examples()]
        (loss := sum(model(Batch.pack(row, CPU), Sft().loss) for row in rows)).backward()
        assert error(loss, expected) < loss_error
        assert error(flat_gradient(model), flat_gradient(stock)) < gradient_error


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "mixtral"])
def test_no_16_bit_product_is_left_to_torch(folders, use_kernels, name):
    use_kernels("portable")
    model = Blueprint(open_model(str(folders(name)))).build(CPU, torch.bfloat16).train()
    with torch.profiler.profile() as profile:
        model(Batch.pack(examples(), CPU), Sft().loss).backward()
    used = {event.name for event in profile.events()}
    assert not used & {"aten::mm", "aten::addmm", "aten::bmm", "aten::_grouped_mm"}
    wanted = {"matmul", "attention_backward", "cross_entropy"} | (set() if name == "gpt2" else {"rms_norm", "rotary"})
    assert {f"lowprec::{op}" for op in wanted} <= used


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_padded_batches_and_cached_decoding_are_unchanged(folders, name):
    stock = load_model(open_model(str(folders(name))), CPU, torch.float32)
    ours = lowprec.accelerate(copy.deepcopy(stock))
    ids = torch.stack([ids[:30] for ids, _ in examples()[::2]])
    for hidden in (slice(0, 7), slice(22, 30), slice(10, 12)):
        mask = torch.ones_like(ids)
        mask[0, hidden] = 0
        got, expected = (model(input_ids=ids, attention_mask=mask).logits[mask.bool()] for model in (ours, stock))
        assert error(got, expected) < 1e-5
    settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(ours.generate(ids, **settings), stock.generate(ids, **settings))


def test_identity_ties_names_and_buffers_are_kept(folders):
    model = transformers.AutoModelForCausalLM.from_pretrained(folders("gemma2"), dtype=torch.float32)
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert lowprec.accelerate(lowprec.accelerate(model, "bf16"), torch.bfloat16) is model
    assert all(a is b and a.dtype == torch.bfloat16 for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys and model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    twin = copy.deepcopy(model)
    assert torch.equal(stock_loss(twin), stock_loss(model))
    twin.model.norm.weight.data += 1
    assert not torch.equal(stock_loss(twin), stock_loss(model))


def test_positions_past_2000_agree_with_fp32(folders):
    stock = load_model(open_model(str(folders("llama"))), CPU, torch.float32)
    inputs = {"input_ids": examples()[0][0][None], "position_ids": torch.arange(3000, 3037)[None]}
    expected = stock(**inputs).logits
    assert error(lowprec.accelerate(copy.deepcopy(stock), "bf16")(**inputs).logits, expected) < 0.04


def test_peft_models_and_autocast(folders):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(folders("llama"), dtype=torch.float32)
    stock = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    cast, mixed = lowprec.accelerate(copy.deepcopy(stock), "bf16"), lowprec.accelerate(copy.deepcopy(stock))
    with torch.autocast("cpu", torch.bfloat16):
        losses = [stock_loss(mixed)]
    for loss in [*losses, stock_loss(cast), stock_loss(stock)]:
        loss.backward()
    ours, theirs, expected = (
        torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in (cast, mixed, stock)
    )
    assert error(ours, expected) < 0.1 and error(theirs, expected) < 0.1


def test_any_torch_module():
    stock = nn.Sequential(nn.Linear(20, 30), nn.BatchNorm1d(30), nn.ReLU(inplace=True), nn.Linear(30, 5))
    ours = pickle.loads(pickle.dumps(lowprec.accelerate(copy.deepcopy(stock), "bf16")))
    assert error(ours(randn(16, 20, dtype=torch.bfloat16)), stock(randn(16, 20))) < 0.02
    with pytest.warns(UserWarning, match="changed nothing"):
        lowprec.accelerate(nn.Conv1d(2, 2, 1))


def test_a_part_that_differs_stays_stock_with_a_notice(capsys):
    class ClampedMLP(transformers.models.llama.modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=50)) * self.up_proj(x))

    class CentredRMSNorm(transformers.models.llama.modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x - x.mean(-1, keepdim=True))

    stock = nn.Sequential(
        CentredRMSNorm(32), ClampedMLP(transformers.LlamaConfig(hidden_size=32, intermediate_size=64))
    )
    stock[0].weight.data *= 1000
    notice_once.cache_clear()
    assert torch.equal(lowprec.accelerate(copy.deepcopy(stock))(randn(9, 32)), stock(randn(9, 32)))
    said = capsys.readouterr().err
    assert "ClampedMLP differs" in said and "CentredRMSNorm differs" in said


def test_a_head_that_differs_stays_stock_with_a_notice(folders, monkeypatch, capsys):
    plain = transformers.LlamaForCausalLM.forward

    def shifted(self, input_ids, position_ids=None, use_cache=None):
        output = plain(self, input_ids=input_ids, position_ids=position_ids, use_cache=use_cache)
        output.logits = output.logits.clamp(min=-1)
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", shifted)
    notice_once.cache_clear()
    source = open_model(str(folders("llama")))
    stock, (ids, labels) = load_model(source, CPU, torch.float32), examples()[0]
    expected = nn.functional.cross_entropy(stock(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
    assert (
        error(Blueprint(source).build(CPU, torch.float32)(Batch.pack([(ids, labels)], CPU), Sft().loss), expected)
        < 1e-5
    )
    assert "output layer differs" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_patched_model_and_its_copy_are_freed_without_the_cycle_collector(folders, name):
    source = open_model(str(folders(name)))
    gc.disable()
    try:
        model = Blueprint(source).build(CPU, torch.bfloat16).train()
        model.recompute_activations()
        model(Batch.pack(examples(), CPU), Sft().loss).backward()
        twin = copy.deepcopy(model)
        parts = [weakref.ref(part) for each in (model, twin) for part in (*each.modules(), *each.parameters())]
        del model
        assert twin(Batch.pack(examples(), CPU), Sft().loss).isfinite()
        del twin
        assert [type(part()) for part in parts if part() is not None] == []
    finally:
        gc.enable()
    assert lowprec.accelerate(nn.Linear(3, 2)).forward(torch.ones(3)).shape == (2,)


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [("input_layernorm", "variance_epsilon", 0.5), ("mlp", "act_fn", nn.Tanh())],
)
def test_a_setting_that_changes_after_accelerate_is_honoured(folders, part, name, value):
    stock = load_model(open_model(str(folders("llama"))), CPU, torch.float32)
    ours, before = lowprec.accelerate(copy.deepcopy(stock)), stock_loss(stock)
    for model in (stock, ours):
        setattr(getattr(model.model.layers[0], part), name, value)
    assert error(stock_loss(ours), stock_loss(stock)) < 1e-5 < error(before, stock_loss(stock))


@pytest.mark.parametrize("fault", [lambda x, *_: x.missing, lambda x, *_: -x])
def test_a_patch_that_fails_in_the_whole_model_is_taken_off(folders, monkeypatch, capsys, fault):
    notice_once.cache_clear()
    source = open_model(str(folders("llama")))
    monkeypatch.setattr("lowprec.nn.fused.gated", fault)
    model = Blueprint(source).build(CPU, torch.float32)
    expected = stock_loss(load_model(source, CPU, torch.float32))
    assert error(model(Batch.pack(examples(), CPU), Sft().loss), expected) < 1e-5
    assert capsys.readouterr().err == "LlamaForCausalLM's LlamaMLP differs from lowprec's kernel, so it stays stock.\n"
