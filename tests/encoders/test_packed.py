"""The packed forward pass against transformers' padded one in float64."""

import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowprec.architectures.encoders import ENCODERS
from lowprec.encoders.batch import PackedTexts
from lowprec.encoders.packed import PackedEncoder
from lowprec.encoders.pooling import MODES, Pooling
from lowprec.errors import ConfigError
from lowprec.models.memory import ModelSize
from lowprec.nn.functional import linear
from lowprec.nn.lora import LoraLinear
from lowprec.patching.kinds import matrix_of
from tests.encoders.tiny import random_texts, stock_means, tiny_encoder
from tests.numbers import DTYPES, error, randn

TOLERANCES = {torch.float32: 2e-5, torch.float16: 0.005, torch.bfloat16: 0.04}


def gradients(model, embeddings):
    model.zero_grad()
    (embeddings * randn(*embeddings.shape).to(embeddings.device)).sum().backward()
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {name: grad.to_dense().cpu() for name, grad in found.items()}


def assert_matches_transformers(family, dtype, device="cpu", texts=None):
    model, texts = tiny_encoder(family).to(dtype), texts or random_texts()
    types = [[place % 2 for place in range(len(text))] for text in texts] if family == "bert" else None
    stock = copy.deepcopy(model).double()
    expected = stock_means(stock, texts, types)
    got = PackedEncoder(model.to(device), Pooling(), sparse_gradient=True)(PackedTexts.of(texts, types))
    assert got.dtype == torch.float32 and error(got.cpu(), expected) < TOLERANCES[dtype]
    ours, theirs = gradients(model, got), gradients(stock, expected)
    assert ours.keys() == theirs.keys()
    for name, grad in theirs.items():
        if grad.norm() > 1e-6:  # the softmax cancels a key's bias
            assert error(ours[name], grad) < 3 * TOLERANCES[dtype], name


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ENCODERS)
def test_embeddings_and_gradients_are_those_of_transformers(family, dtype):
    assert_matches_transformers(family, dtype)


@pytest.mark.parametrize("family", ENCODERS)
def test_the_model_keeps_its_names_and_its_own_forward(family):
    model, texts = tiny_encoder(family), random_texts()
    names, before = list(model.state_dict()), stock_means(model, texts)
    encoder = copy.deepcopy(PackedEncoder(model, Pooling()))
    assert list(encoder.model.state_dict()) == names
    torch.testing.assert_close(stock_means(encoder.model, texts), before)


@pytest.mark.parametrize("family", ENCODERS)
def test_a_seed_fixes_dropout_even_when_activations_are_recomputed(family):
    encoder, texts = PackedEncoder(tiny_encoder(family).bfloat16(), Pooling()).train(), PackedTexts.of(random_texts())
    calls = []
    encoder.layers[1].register_forward_pre_hook(lambda *_: calls.append(1))
    first = encoder(texts, 1)
    kept = gradients(encoder, first)
    encoder.recompute_activations()
    again = encoder(texts, 1)
    assert torch.equal(first, again) and not torch.equal(first, encoder(texts, 2))
    torch.testing.assert_close(gradients(encoder, again), kept, rtol=0, atol=0)
    assert len(calls) == 3


def test_a_bias_sums_the_gradients_of_many_tokens_in_fp32():
    bias = torch.zeros(8, dtype=torch.bfloat16, requires_grad=True)
    linear(torch.ones(20_000, 4).bfloat16(), torch.ones(8, 4).bfloat16(), bias).sum().backward()
    assert bias.grad.tolist() == [19_968] * 8  # the nearest bf16


def test_lora_layers_are_used():
    encoder, texts = PackedEncoder(tiny_encoder("bert"), Pooling()).requires_grad_(False), random_texts()
    attention = encoder.layers[0].attention.self
    attention.query = LoraLinear(attention.query, matrix_of, randn(4, 64) / 8, randn(64, 4), 0.5, 0.0)
    merged = tiny_encoder("bert")
    merged.encoder.layer[0].attention.self.query.weight.data = attention.query.merged_weight().detach()
    got = encoder(PackedTexts.of(texts))
    assert error(got, stock_means(merged, texts)) < 2e-5
    assert {name.rpartition(".")[2] for name in gradients(encoder, got)} == {"down", "up"}


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 5)), min_size=1), st.sampled_from(MODES), st.booleans())
def test_pooling(sizes, mode, include_prompt):
    texts = PackedTexts.of([[0] * sum(pair) for pair in sizes], prompt_lengths=[prompt for prompt, _ in sizes])
    states = randn(len(texts.ids), 6)
    pool = {
        "mean": lambda x: x.mean(0),
        "max": lambda x: x.amax(0),
        "cls": lambda x: x[0],
        "lasttoken": lambda x: x[-1],
    }
    parts = zip(states.split(texts.lengths.tolist()), sizes, strict=True)
    expected = torch.stack([pool[mode](x if include_prompt else x[prompt:]) for x, (prompt, _) in parts])
    got = Pooling(mode, True, include_prompt)(states, texts)
    torch.testing.assert_close(got, expected / expected.norm(dim=1, keepdim=True))


def test_pooling_follows_sentence_transformers_files(tmp_path):
    def read(config, *more):
        kinds = ("Transformer", "Pooling", *more)
        modules = [{"type": f"sentence_transformers.models.{kind}", "path": ""} for kind in kinds]
        (tmp_path / "modules.json").write_text(json.dumps(modules))
        (tmp_path / "config.json").write_text(json.dumps(config))
        return Pooling.from_folder(tmp_path)

    assert Pooling.from_folder(tmp_path) == Pooling("mean")
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    assert read(flags, "Normalize") == Pooling("cls", True)
    assert read({"pooling_mode": "lasttoken", "include_prompt": False}) == Pooling("lasttoken", False, False)
    with pytest.raises(ConfigError, match="cls and max"):
        read(flags | {"pooling_mode_max_tokens": True})
    with pytest.raises(ConfigError, match="Dense"):
        read(flags, "Dense")


@pytest.mark.parametrize(
    ("texts", "types", "message"),
    [
        ([[2] * 199], None, "takes 198"),
        ([[2], []], None, "one token"),
        ([[300]], None, "vocabulary"),
        ([[2]], [[1]], "types"),
    ],
)
def test_what_the_model_cannot_take_is_refused(texts, types, message):
    with pytest.raises(ValueError, match=message):
        PackedEncoder(tiny_encoder("roberta"), Pooling())(PackedTexts.of(texts, types))


def test_another_activation_is_refused():
    with pytest.raises(ConfigError, match="hidden_act=relu"):
        PackedEncoder(tiny_encoder("bert", hidden_act="relu"), Pooling())


@pytest.mark.parametrize("family", ENCODERS)
def test_the_memory_estimate_is_near_what_autograd_keeps(family):
    encoder, texts = PackedEncoder(tiny_encoder(family).bfloat16(), Pooling()).train(), PackedTexts.of(random_texts())
    saved = {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        encoder(texts)
    for parameter in encoder.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    kept = sum(storage.nbytes() for storage in saved.values())
    estimate = ModelSize(encoder.model.config).kept_for_backward(fused=True) * len(texts.ids) * torch.bfloat16.itemsize
    least = 0.84 if family == "modernbert" else 1  # the estimate takes its gated activation for a fused one
    assert least * kept <= estimate <= 1.5 * kept
