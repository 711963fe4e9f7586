"""Writing is atomic and refuses early; reading survives any damage."""

import contextlib
import errno
import functools
import os
import struct

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import pre_tokenizers

from lowprec import ConfigError, RunError
from lowprec.export.files import check_exportable, write_gguf
from lowprec.gguf.vocabulary import tokenizer_parts
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.models.weights import read_weights
from lowprec.quant import Blocks, quantize
from tests import llama_cpp, tiny_models


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_models.build("llama", tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def path(folder, tmp_path_factory):
    return llama_cpp.export(folder, tmp_path_factory.mktemp("gguf") / "model.gguf", "q4_0")


def test_the_gguf_package_reads_the_types(path):
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert types["token_embd.weight"] == types["output.weight"] == "Q8_0"
    assert (types["blk.0.attn_q.weight"], types["output_norm.weight"]) == ("Q4_0", "F32")


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_blocks_are_written_byte_for_byte_in_any_order(arch, tmp_path):
    source = open_model(tiny_models.build(arch, tmp_path / "model"))
    weights = {
        name: quantize(weight.T if name in source.layout.transposed else weight, "iq4_nl")
        if "attn" in name and weight.ndim == 2
        else weight
        for name, weight in read_weights(source)
    }
    write_gguf(tmp_path / "model.gguf", source, reversed(weights.items()), "q8_0")
    again = dict(read_weights(open_model(tmp_path / "model.gguf"), blocks=True))
    given = [name for name, weight in weights.items() if isinstance(weight, Blocks)]
    assert given and all(torch.equal(again[name].data, weights[name].data) for name in given)


def test_a_width_that_is_not_whole_blocks_stays_in_16_bits(tmp_path):
    source = open_model(tiny_models.build("llama", tmp_path / "model", intermediate_size=72))
    summary = write_gguf(tmp_path / "model.gguf", source, read_weights(source), "q4_0")
    assert summary["unquantized_tensors"] == ["blk.0.ffn_down.weight", "blk.1.ffn_down.weight"]
    name = "model.layers.0.mlp.down_proj.weight"
    stored = dict(read_weights(open_model(tmp_path / "model.gguf")))[name]
    assert torch.equal(stored, dict(read_weights(source))[name].half())


def test_an_interrupt_leaves_no_file_and_never_one_that_looks_complete(folder, tmp_path):
    source = open_model(folder)

    def interrupted():
        yield from list(read_weights(source))[:-1]
        [partial] = tmp_path.iterdir()
        assert partial.suffix != ".gguf" and not partial.read_bytes().startswith(b"GGUF")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_gguf(tmp_path / "model.gguf", source, interrupted(), "q8_0")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_keeps_the_earlier_file(folder, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (earlier := tmp_path / "model.gguf").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="No space left"):
        llama_cpp.export(folder, earlier)
    assert list(tmp_path.iterdir()) == [earlier] and earlier.read_text() == "earlier"


@pytest.mark.parametrize(("value", "format", "message"), [(torch.nan, "q4_0", "NaN"), (1e6, "f16", "too large")])
def test_weights_that_a_format_cannot_hold_are_named(value, format, message, folder, tmp_path):
    source = open_model(folder)
    weights = dict(read_weights(source))
    weights["lm_head.weight"][3, 3] = value
    with pytest.raises(RunError, match=f"lm_head.weight.*{message}"):
        write_gguf(tmp_path / "model.gguf", source, weights.items(), format)


@pytest.mark.parametrize(
    ("arch", "changes", "message"),
    [
        ("olmo", {}, "Supported.*Llama, Mistral"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic rope"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8.0}}, "beta_fast"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "layer_types"),
        ("gemma2", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar=7"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping=None"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "has Mamba layers"),
        ("granitemoehybrid", {"num_local_experts": 2, "num_experts_per_tok": 1}, "has experts"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(arch, changes, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        check_exportable(open_model(tiny_models.build(arch, tmp_path, **changes)))


def test_an_unknown_pre_tokenizer_is_refused(folder):
    source = open_model(folder)
    steps = [pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    source.tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    with pytest.raises(ConfigError, match="no name for the pre-tokenizer.*gpt-2, smollm"):
        check_exportable(source)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(0, 0.999))
def test_a_truncated_file_is_refused(path, share):
    data = path.read_bytes()
    (cut := path.with_name("cut.gguf")).write_bytes(data[: int(share * len(data))])
    with pytest.raises(ConfigError, match="incomplete or corrupt|not a GGUF"):
        open_model(cut)


@pytest.mark.parametrize(
    ("after", "skip", "code"),
    [
        (b"GGUF", 0, "I"),  # the version
        (b"GGUF", 4, "Q"),  # the number of tensors
        (b"GGUF", 20, "Q"),  # a key's length
        (b"tokenizer.ggml.tokens", 8, "Q"),  # an array's length
        (b"llama.block_count", 4, "I"),
        (b"llama.embedding_length", 4, "I"),
        (b"blk.0.attn_q.weight", 4, "Q"),  # a dimension
        (b"blk.0.attn_q.weight", 20, "I"),  # the type
        (b"blk.0.attn_q.weight", 24, "Q"),  # the offset
    ],
)
@pytest.mark.parametrize("value", [0, 32, 2**32 - 1])
def test_a_wrong_length_or_offset_is_refused(after, skip, code, value, path, tmp_path):
    data = bytearray(path.read_bytes())
    struct.pack_into(f"<{code}", data, data.index(after) + len(after) + skip, value)
    (tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(ConfigError, match="incomplete or corrupt|ggml type Q4_0_4_8"):
        open_model(tmp_path / "bad.gguf")


@pytest.mark.parametrize("opener", [open_model, functools.partial(open_model, for_decoding=True)])
def test_a_missing_key_is_named(opener, path, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(path.read_bytes().replace(b".block_count", b".BLOCK_COUNT"))
    with pytest.raises(ConfigError, match="it lacks 'block_count'"):
        opener(tmp_path / "bad.gguf")


def test_words_without_their_merges_are_refused_and_letters_need_none():
    def read(tokens):
        keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens}
        return tokenizer_parts("file", {f"tokenizer.ggml.{key}": value for key, value in keys.items()})[0]

    assert read(["a", "b"]).encode("ba").ids == [1, 0]
    with pytest.raises(ValueError, match="no merges"):
        read(["a", "b", "ab", "ba", "aba"])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 700) | st.integers(0, 14_000), st.integers(1, 255))
def test_any_damaged_byte_loads_or_gets_a_clear_error(path, place, flip):
    data = bytearray(path.read_bytes())
    data[place] ^= flip
    (damaged := path.with_name("damaged.gguf")).write_bytes(data)
    with contextlib.suppress(ConfigError):
        assert load_model(open_model(damaged), "cpu", torch.float32)(torch.arange(5)[None]).logits.shape[1] == 5


@pytest.mark.parametrize("blocks", [False, True])
def test_a_scale_that_is_not_a_number_is_refused(blocks, path, tmp_path):
    data = bytearray(path.read_bytes())
    struct.pack_into("<e", data, gguf.GGUFReader(path).tensors[1].data_offset, float("nan"))
    (tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(ConfigError, match="NaN"):
        list(read_weights(open_model(tmp_path / "bad.gguf"), blocks=blocks))
