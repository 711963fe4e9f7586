"""Files as llama.cpp's converter writes them. LLAMA_CPP_SOURCE names a copy of its source, with the converter in it."""

import functools
import os
import struct
import subprocess
import sys

import gguf
import pytest
import torch

from lowprec import ConfigError
from lowprec.gguf.container import Container
from lowprec.gguf.write import write_file
from lowprec.models import open_model
from lowprec.models.weights import read_weights
from tests import llama_cpp, tiny_models
from tests.gguf.test_llama_cpp import AWKWARD, TEXT, our_logits, stock_logits

NEWER = ("ministral3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma4", "lfm2", "lfm2_moe", "granite", "smollm3")
NEWER += ("granitemoehybrid",)
CASES = {arch: (arch, {}) for arch in NEWER} | {"gemma4 with experts": ("gemma4", tiny_models.GEMMA4_MOE)}
# The converter knows a tokenizer by a hash of its results, and has never met the tests' own.
CONVERT = """
import runpy, sys
source, sys.argv = sys.argv[1], sys.argv[1:]
sys.path[:0] = [source, source + "/gguf-py"]
import conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "qwen2"
runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="needs LLAMA_CPP_SOURCE, for llama.cpp's converter")
@pytest.mark.parametrize("case", CASES)
def test_its_file_is_the_same_model_with_the_same_keys_as_ours(case, tmp_path):
    arch, changes = CASES[case]
    folder, theirs = tiny_models.build(arch, tmp_path / "model", **changes), tmp_path / "theirs.gguf"
    if arch == "granitemoehybrid":  # the converter knows only the published config's word
        (folder / "config.json").write_text((folder / "config.json").read_text().replace("full_attention", "attention"))
    options = ["--no-mtp"] if arch.startswith("qwen3_5") else []  # the tiny ones have no layer that speculates ahead
    command = [sys.executable, "-c", CONVERT, os.environ["LLAMA_CPP_SOURCE"], folder, "--outfile", theirs, *options]
    done = subprocess.run([*command, "--outtype", "f32"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1500:]
    source = open_model(folder)
    ids = torch.tensor(source.tokenizer.encode(TEXT))
    torch.testing.assert_close(our_logits(theirs, ids), stock_logits(folder, ids), atol=1e-3, rtol=0)
    assert open_model(theirs).tokenizer.encode(TEXT) == ids.tolist()

    ours, stated = Container(llama_cpp.export(folder, tmp_path / "ours.gguf")).metadata, Container(theirs).metadata
    assert ours["general.architecture"] == stated["general.architecture"]
    for key in (key for key in ours.keys() & stated.keys() if key.startswith(ours["general.architecture"])):
        if not key.endswith("dimension_sections"):  # it writes a real model's, whatever the width
            layers = source.config.num_hidden_layers
            assert ours[key] in (stated[key], [stated[key]] * layers) or [ours[key]] * layers == stated[key], key


def rewritten(path, change):
    """A copy of a file in f16 and f32, after `change(metadata, tensors)`."""
    file, dtypes = Container(path), {"F16": torch.float16, "F32": torch.float32}
    tensors = {
        key: torch.from_numpy(file.read(key)).view(dtypes[info.type.name]).view(info.shape)
        for key, info in file.tensors.items()
    }
    change(file.metadata, tensors)
    parts = ((key, "f16" if tensor.dtype == torch.float16 else "f32", tensor) for key, tensor in tensors.items())
    with (other := path.with_name("other.gguf")).open("wb") as out:
        write_file(out, lambda _: file.metadata, {key: tuple(tensor.shape) for key, tensor in tensors.items()}, parts)
    return other


def test_joined_tensors_and_a_layer_that_guesses_ahead(tmp_path, capsys):
    def change(metadata, tensors):
        for whole, first, second in [
            ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
            ("attn_qkv_gate", "attn_qkv", "attn_gate"),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        ]:
            halves = [tensors.pop(f"blk.0.{half}.weight") for half in (first, second)]
            tensors[f"blk.0.{whole}.weight"] = torch.cat(halves, dim=-2)
        tensors["blk.0.ffn_gate_inp_shexp.weight"] = tensors["blk.0.ffn_gate_inp_shexp.weight"][0]
        tensors["blk.4.nextn.enorm.weight"] = torch.ones(64)
        metadata.update({"qwen35moe.block_count": 5, "qwen35moe.nextn_predict_layers": 1})

    path = llama_cpp.export(tiny_models.build("qwen3_5_moe", tmp_path / "model"), tmp_path / "ours.gguf")
    ours, theirs = (dict(read_weights(open_model(file))) for file in (path, rewritten(path, change)))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    assert "does not use, such as blk.4.nextn.enorm.weight" in capsys.readouterr().err


def test_gemma_4s_kind_of_tokenizer(tmp_path):
    def change(metadata, tensors):
        del metadata["lowprec.tokenizer"], metadata["tokenizer.ggml.scores"]
        metadata["tokenizer.ggml.model"] = "gemma4"

    folder = tiny_models.build("gemma4", tmp_path / "model")
    other = rewritten(llama_cpp.export(folder, tmp_path / "ours.gguf"), change)
    expected = open_model(folder).tokenizer.encode(AWKWARD + TEXT)
    assert open_model(other).tokenizer.encode(AWKWARD + TEXT) == expected == llama_cpp.tokenize(other, AWKWARD + TEXT)


def test_gemma_4s_marks_stay_visible_and_its_end_tokens_are_known_by_name(tmp_path):
    def as_converted(metadata, tensors):
        del metadata["lowprec.tokenizer"], metadata["tokenizer.ggml.eos_token_ids"]

    tokenizer, marks = tiny_models.tokenizer_for("gemma4"), ['<|"|>', "<|tool_call>", "<|channel>", "<|tool_response>"]
    tokenizer.add_tokens([*marks, "<turn|>"], special_tokens=True)
    ours = llama_cpp.export(tiny_models.build("gemma4", tmp_path / "model", tokenizer), tmp_path / "ours.gguf")
    types, ids = Container(ours).metadata["tokenizer.ggml.token_type"], tokenizer.convert_tokens_to_ids
    assert {types[index] for index in ids(marks)} == {gguf.TokenType.USER_DEFINED}
    assert types[ids("<turn|>")] == gguf.TokenType.CONTROL
    theirs = rewritten(ours, as_converted)
    for source in (open_model(ours), open_model(theirs), open_model(theirs, for_decoding=True)):
        stops = ids(["<|endoftext|>", "<|over|>", "<|tool_response>", "<turn|>"])
        assert sorted(source.generation_config.eos_token_id) == sorted(stops)
        assert all(source.tokenizer.added_tokens_decoder[index].special for index in ids(marks))


@pytest.mark.parametrize("opener", [open_model, functools.partial(open_model, for_decoding=True)])
def test_other_models_in_ollamas_file_are_passed_over_and_sizes_may_be_listed_by_layer(opener, tmp_path, capsys):
    def change(metadata, tensors):
        tensors |= {key: torch.ones(4, 32) for key in ("v.blk.0.attn_k.weight", "mm.0.weight", "a.conv.weight")}
        metadata["granite.attention.head_count_kv"] = [2, 2]

    ours = llama_cpp.export(tiny_models.build("granite", tmp_path / "model"), tmp_path / "ours.gguf")
    blob = rewritten(ours, change).rename(tmp_path / "sha256-0a1b")
    with_type(blob, "mm.0.weight", 77)
    assert opener(blob).spec == open_model(ours).spec
    assert "3 tensors that the model does not use, such as a.conv.weight" in capsys.readouterr().err
    assert torch.equal(our_logits(blob, torch.arange(9)), our_logits(ours, torch.arange(9)))


def with_type(path, matrix, number):
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(matrix.encode()) + len(matrix) + struct.calcsize("<IQQ"), number)
    path.write_bytes(data)


@pytest.mark.parametrize(("number", "name"), [(43, "F8_E4M3"), (58, "number 58"), (25, "I16")])
def test_a_type_that_cannot_be_read_is_named(number, name, tmp_path):
    path = llama_cpp.export(tiny_models.build("llama", tmp_path / "model"), tmp_path / "model.gguf")
    with_type(path, "blk.0.ffn_up.weight", number)
    for opener in (open_model, functools.partial(open_model, for_decoding=True)):
        with pytest.raises(ConfigError, match=f"ggml type {name}, which lowprec cannot read"):
            opener(path)
