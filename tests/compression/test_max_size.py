"""`quantizer.max_size`: the sizes are exact, the losses are real, and the choice is the best."""

import itertools
import re

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lowprec
from lowprec import ConfigError
from lowprec.cli.runner import prepare
from lowprec.compression.budget import Budget, least_loss, parse_size
from lowprec.compression.quality import compare
from lowprec.compression.quantizer import QuantizerConfig, quantized_weights
from lowprec.compression.sensitivity import measure_losses
from lowprec.export.files import write_gguf
from lowprec.gguf.container import Container
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.models.weights import read_weights
from lowprec.quant import dequantize, quantize
from tests import llama_cpp, tiny_models
from tests.numbers import error

CPU = torch.device("cpu")


def windows(count, seed):
    return torch.randint(300, (count, 48), generator=torch.Generator().manual_seed(seed))


def smallest_size(source):
    with pytest.raises(ConfigError, match="cannot be met") as refusal:
        QuantizerConfig(max_size="1kB").check(source)
    QuantizerConfig(max_size=re.search(r"=(\S+) or more", str(refusal.value))[1]).check(source)
    return int(re.search(r"has ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


def write(source, path, method, count=16, **settings):
    quantizer = QuantizerConfig(method=method, distill_tokens=16 * 48, **settings)
    weights = quantized_weights(source, quantizer, windows(count, 0), CPU, torch.float32)
    return write_gguf(path, source, weights, quantizer.chosen_format)["bytes"]


def test_sizes_are_read_as_people_write_them():
    sizes = {"92MB": 92_000_000, " 1.1 gb ": 1_100_000_000, "4G": 4 * 10**9, "1.5GiB": 3 * 2**29, 700: 700}
    assert {text: parse_size(text) for text in sizes} == sizes


option = st.tuples(st.integers(0, 30), st.integers(0, 99))


@given(st.lists(st.lists(option, min_size=1, max_size=4), min_size=1, max_size=5), st.integers(0, 70))
def test_the_choice_is_the_best_of_all_that_fit(matrices, spare):
    sizes, losses = ({n: dict(enumerate(o[part] for o in each)) for n, each in enumerate(matrices)} for part in (0, 1))
    room = spare + sum(min(each)[0] for each in matrices)
    chosen = [matrices[name][index] for name, index in least_loss(sizes, losses, room).items()]
    fitting = (picks for picks in itertools.product(*matrices) if sum(size for size, _ in picks) <= room)
    assert sum(size for size, _ in chosen) <= room and len(chosen) == len(matrices)
    assert sum(loss for _, loss in chosen) == min(sum(loss for _, loss in picks) for picks in fitting)


@pytest.mark.parametrize("arch", ["llama", "gpt2", "gemma4", pytest.param("qwen3_5", marks=pytest.mark.slow)])
@torch.no_grad()
def test_each_matrix_loses_what_rounding_it_alone_loses(arch, tmp_path):
    source, ids = open_model(tiny_models.build(arch, tmp_path)), windows(32, 0)
    candidates = {name: each for name, each in Budget(source, "1GB").candidates.items() if len(each) > 1}
    losses = measure_losses(source, Budget(source, "1GB").candidates, ids, False, CPU, 0)
    model, ratios = load_model(source, CPU, torch.float32), []
    expected = model(ids[::2]).logits.double().log_softmax(-1)
    for name in list(candidates)[:9]:
        weight, format = model.get_parameter(name), candidates[name][1]
        before = weight.clone()
        weight.copy_(source.layout.as_stored(name, dequantize(quantize(source.layout.by_output(name, before), format))))
        found = model(ids[::2]).logits.double().log_softmax(-1)
        weight.copy_(before)
        ratios.append(losses[name][format] / (expected.exp() * (expected - found)).sum(-1).mean().item())
    assert all(0.5 < ratio < 2 for ratio in ratios), ratios


@pytest.mark.parametrize(
    "arch",
    [name if name == "qwen3_moe" else pytest.param(name, marks=pytest.mark.slow) for name in tiny_models.ARCHITECTURES],
)
def test_the_smallest_size_is_met_to_the_byte_and_one_less_is_refused(arch, tmp_path):
    source = open_model(tiny_models.build(arch, tmp_path))
    size = smallest_size(source)
    assert write(source, tmp_path / "model.gguf", "gptq", 3, max_size=str(size)) == size
    with pytest.raises(ConfigError, match="cannot be met"):
        QuantizerConfig(max_size=str(size - 1)).check(source)


@pytest.mark.sweep
@pytest.mark.parametrize(("method", "arch"), [("rtn", "llama"), ("gptq", "qwen2"), ("distill", "qwen2")])
def test_a_mix_loses_less_than_one_format_of_its_size(method, arch, tmp_path):
    source = open_model(tiny_models.build(arch, tmp_path / "model"))
    size = write(source, plain := tmp_path / "plain.gguf", method, format="q5_0")
    assert 0.98 * size < write(source, mixed := tmp_path / "mixed.gguf", method, max_size=str(size)) <= size
    lost = [compare(source, open_model(path), windows(16, 1), CPU)["kl_divergence"] for path in (mixed, plain)]
    assert lost[0] < 0.9 * lost[1]


def test_the_recipe_reports_a_mix_that_llama_cpp_runs_alike(tmp_path, capsys):
    folder = tiny_models.build("llama", tmp_path / "model", intermediate_size=256)
    size = smallest_size(open_model(folder)) * 5 // 4
    settings = [f"model={folder}", "calibration.source=sample", "calibration.max_examples=8"]
    report = lowprec.run("quantize", None, [*settings, f"quantizer.max_size={size}", f"output_dir={tmp_path / 'out'}"])
    assert report["bytes"] <= size and (report["format"], report["method"]) == ("mixed", "gptq")
    file = gguf.GGUFReader(path := tmp_path / "out/model.gguf")
    assert {tensor.tensor_type.name.lower() for tensor in file.tensors} == {"f32", *report["formats"].values()}
    assert len(set(report["formats"].values())) > 2 and "Matrices: " in capsys.readouterr().out
    ids, theirs = llama_cpp.logits(path, "what is this, and how is that?")
    assert error(load_model(open_model(path), CPU, torch.float32)(ids[None]).logits[0], theirs) < 0.05


def test_ample_room_gives_q8_0(tmp_path, capsys):
    source = open_model(tiny_models.build("llama", tmp_path / "model"))
    QuantizerConfig(max_size="1TB").check(source)
    assert "fits 1TB in Q8_0" in capsys.readouterr().err
    write(source, tmp_path / "a.gguf", "rtn", max_size="1TB")
    write_gguf(tmp_path / "b.gguf", source, read_weights(source), "q8_0")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


def test_a_format_is_refused_beside_a_size_and_a_saved_config_with_both_opens(tmp_path):
    with pytest.raises(ConfigError, match="not both"):
        prepare("quantize", None, ["quantizer.format=q8_0", "quantizer.max_size=92MB"])
    (saved := tmp_path / "recipe.yaml").write_text("recipe: quantize\nquantizer: {format: q8_0, max_size: 92MB}")
    assert prepare("quantize", str(saved), []).cfg.quantizer.chosen_format is None
    assert prepare(
        "quantize", str(saved), ["quantizer.format=q4_0", "quantizer.max_size=null"]
    ).cfg.quantizer.calibrates


def test_a_mix_that_holds_none_of_its_format_is_named_and_labelled_by_what_it_holds(tmp_path, capsys):
    folder = tiny_models.build("llama", tmp_path / "model")
    QuantizerConfig("q4_k_m").check(open_model(folder))
    assert re.search(r"will hold no Q4_K.* will be \d+% Q5_0", capsys.readouterr().err)
    label = Container(llama_cpp.export(folder, tmp_path / "model.gguf", "q4_k_m")).metadata["general.file_type"]
    assert label in (gguf.LlamaFileType.MOSTLY_Q5_0, gguf.LlamaFileType.MOSTLY_Q8_0)
    QuantizerConfig("q4_k_m").check(open_model(tiny_models.build("llama", tmp_path / "wide", **tiny_models.WIDE)))
    assert "will hold" not in capsys.readouterr().err
