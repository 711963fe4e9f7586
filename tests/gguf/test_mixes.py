"""Q4_K_M and its kin, against llama-quantize."""

import gguf
import pytest
import torch

from benchmarks.importance import write_importance
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.models.weights import read_weights
from tests import llama_cpp, tiny_models

MODELS = [
    ("llama", "q4_k_m", tiny_models.WIDE | {"num_hidden_layers": 9, "tie_word_embeddings": False}),
    ("llama", "q5_k_m", {"intermediate_size": 256, "num_hidden_layers": 9}),  # the other widths fall back
    ("qwen2", "q6_k", tiny_models.WIDE),
    ("gpt2", "q4_k_m", {"n_embd": 256, "n_inner": 256, "n_layer": 4}),
    ("qwen3_moe", "q4_k_m", {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 32, "num_experts": 8}),
]


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.sweep
@pytest.mark.parametrize(("arch", "format", "changes"), MODELS)
def test_each_tensor_takes_llama_cpps_type_and_loses_no_more(arch, format, changes, tmp_path):
    folder = tiny_models.build(arch, tmp_path / "model", **changes)
    whole, ours = (llama_cpp.export(folder, tmp_path / f"{name}.gguf", name) for name in ("f16", format))
    llama_cpp.run("llama-quantize", whole, theirs := tmp_path / "theirs.gguf", format, 1)
    original, files = tensors_of(whole), [tensors_of(path) for path in (ours, theirs)]
    types = [{name: tensor.tensor_type.name for name, tensor in file.items()} for file in files]
    assert types[0] == types[1]
    assert len({gguf.GGUFReader(path).fields["general.file_type"].contents() for path in (ours, theirs)}) == 1
    errors = [
        sum(((gguf.dequantize(t.data, t.tensor_type) - original[name].data) ** 2).sum() for name, t in file.items())
        for file in files
    ]
    assert errors[0] <= 1.005 * errors[1]
    source = open_model(theirs)
    assert source.stored_formats.keys() == source.layout.matrices.keys()  # nothing is expanded


def test_the_benchmarks_give_llama_cpp_the_importance_matrix_that_it_would_make(tmp_path):
    folder = tiny_models.build("gpt2", tmp_path / "model")
    whole = llama_cpp.export(folder, tmp_path / "f16.gguf")
    windows = torch.tensor(llama_cpp.tokenize(whole, "what is this, and how is that? " * 40)[:128]).view(2, 64)
    options = "-f", whole.with_suffix(".txt"), "-c", 64, "--chunks", 2, "--no-ppl", "-t", 1
    llama_cpp.run("llama-imatrix", "-m", whole, "-o", tmp_path / "theirs.gguf", *options)
    write_importance(tmp_path / "ours.gguf", open_model(folder), windows)
    ours, theirs = (tensors_of(tmp_path / f"{name}.gguf") for name in ("ours", "theirs"))
    assert ours.keys() == theirs.keys()
    assert all(ours[key].data.ravel() == pytest.approx(theirs[key].data.ravel(), rel=0.02) for key in ours)


def test_blocks_that_qwen3_5s_order_of_heads_would_split_are_not_written_and_are_read_expanded(tmp_path, capsys):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 8, "linear_value_head_dim": 32}
    folder = tiny_models.build("qwen3_5", tmp_path / "model", **heads)
    whole, ours = (llama_cpp.export(folder, tmp_path / f"{name}.gguf", name) for name in ("f16", "q5_k_m"))
    llama_cpp.run("llama-quantize", whole, theirs := tmp_path / "theirs.gguf", "q5_k_m", 1)
    assert [tensors_of(path)["blk.0.ssm_out.weight"].tensor_type.name for path in (ours, theirs)] == ["Q5_1", "Q5_K"]
    name, expected = next(pair for pair in read_weights(open_model(folder)) if "linear_attn.out_proj" in pair[0])
    for path in (ours, theirs):
        found = load_model(open_model(path), "cpu", torch.float32).get_parameter(name)
        assert (found - expected).norm() < 0.05 * expected.norm()
    assert "Q5_K blocks that this model reorders" in capsys.readouterr().err


def test_the_memory_estimate_counts_blocks_as_they_are_held(tmp_path):
    folder = tiny_models.build("llama", tmp_path / "model", **tiny_models.WIDE)
    whole = llama_cpp.export(folder, tmp_path / "f16.gguf")
    saved = {}
    for format in ("q4_k_m", "q3_k_s"):
        llama_cpp.run("llama-quantize", "--pure", whole, path := tmp_path / f"{format}.gguf", format, 1)
        sizes = [open_model(each).inference_bytes(torch.float16, 0) for each in (whole, path)]
        saved[format] = (sizes[0] - sizes[1]) / (whole.stat().st_size - path.stat().st_size)
    assert saved == pytest.approx({"q4_k_m": 1, "q3_k_s": (16 - 6.5625) / (16 - 3.4375)}, abs=0.01)
