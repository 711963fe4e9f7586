"""The two recipes, as a user runs them."""

import importlib
import io
import json
import shutil

import pytest
import torch

import lowprec
from lowprec.cli import main
from lowprec.compression import quantizer
from lowprec.gguf.container import Container, pack_header
from lowprec.models import open_model
from lowprec.models.folder_weights import FolderWeights
from lowprec.models.load import load_model
from tests import llama_cpp, tiny_models

SHORT = {"generate": ["max_new_tokens=8"], "quantize": []}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.build("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def generate(model, *overrides):
    return lowprec.run("generate", overrides=[f"model={model}", "max_new_tokens=8", "dtype=fp32", *overrides])


@pytest.mark.parametrize("recipe", SHORT)
def test_the_resolved_device_goes_to_get_dtype_first_and_bf16_works_on_a_cpu(recipe, model, monkeypatch):
    module, calls, read = importlib.import_module(f"lowprec.recipes.{recipe}"), [], FolderWeights.reader
    monkeypatch.setattr(module, "get_dtype", lambda *args: calls.append(args) or lowprec.get_dtype(*args))
    monkeypatch.setattr(module, "announce", lambda device, dtype: calls.append(dtype))  # it starts the kernels
    monkeypatch.setattr(FolderWeights, "reader", lambda *args: calls.append("weights") or read(*args))
    assert main(["run", recipe, f"model={model}", "device=cpu", "dtype=bf16", *SHORT[recipe]]) == 0
    assert calls[:3] == [("bf16", torch.device("cpu")), torch.bfloat16, "weights"]


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        *((recipe, ["model=./absent"], "does not exist") for recipe in SHORT),
        *((recipe, ["adapter=absent"], "adapter_config.json") for recipe in SHORT),
        *((recipe, ["device=cuda:99"], "cuda") for recipe in SHORT),
        *((recipe, ["dtype=int3"], "int3") for recipe in SHORT),
        *((recipe, ["output_dir=used"], "already holds results") for recipe in SHORT),
        ("quantize", ["quantizer.fromat=q4_0"], "quantizer.format"),
        ("quantize", ["quantizer.format=q3_k_m"], "q4_k_m, q5_k_m"),
        ("quantize", ["quantizer.max_size=small"], "such as 92MB"),
        ("quantize", ["quantizer.max_size=92"], "The smallest file"),
        ("quantize", ["quantizer.max_size=92MB", "quantizer.format=q4_0"], "not both"),
        ("quantize", ["quantizer.method=awq"], "rtn, gptq or distill"),
        ("quantize", ["quantizer.method=distill", "quantizer.distill_tokens=0"], "distill_tokens"),
        ("quantize", ["quantizer.method=gptq", "quantizer.format=bf16"], "method=rtn"),
        ("quantize", ["calibration.source=./absent.txt"], "absent.txt"),
        ("quantize", ['system=a"""\nFROM other'], "Modelfile cannot carry"),
        ("generate", ["temperature=-1"], "temperature"),
        ("generate", ["top_p=0"], "top_p"),
        ("generate", ["max_new_tokens=0"], "max_new_tokens"),
        ("generate", ["prompt= "], "empty"),
        ("generate", [f"prompt={'x ' * 2000}"], "context of 1,024"),
        ("generate", ["prompts_file=absent.jsonl"], "absent.jsonl"),
        ("generate", ["prompts_file=bad.jsonl"], 'line 2 has no "prompt"'),
        ("generate", ["prompts_file=bad.jsonl", "interactive=true"], "Choose one"),
    ],
)
def test_mistakes_exit_2_before_weights_load(recipe, overrides, message, model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(FolderWeights, "reader", lambda *_: pytest.fail("weights were read"))
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "report.json").write_text("{}")
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"question": "b"}\n')
    config = {"generate": "generation", "quantize": "quantization"}[recipe]
    for command in (["run", recipe], ["validate", config]):
        assert main([*command, f"model={model}", *overrides]) == 2
        out, err = capsys.readouterr()
        assert not out and message in err and len(err.splitlines()) == 1
    assert not (tmp_path / "runs").exists() and (tmp_path / "used" / "report.json").read_text() == "{}"


@pytest.mark.parametrize("config", ["generation", "quantization"])
def test_validate_gives_the_peak_memory(config, model, capsys):
    assert main(["validate", config, f"model={model}"]) == 0
    assert "expected peak memory" in capsys.readouterr().out


def test_a_quantized_folder_can_be_moved_and_answers_as_its_weights_do(model, tmp_path, capsys):
    report = lowprec.run("quantize", overrides=[f"model={model}", "quantizer.format=Q8_0", "output_dir=out"])
    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    assert {path.name for path in moved.glob("[!.]*")} == {
        "model.gguf",
        "Modelfile",
        "README.md",
        "recipe.yaml",
        "report.json",
    }
    assert report == json.loads((moved / "report.json").read_text())
    assert report["bytes"] == (moved / "model.gguf").stat().st_size and 8.5 < report["bits_per_weight"] < 8.7
    assert 0 < report["kl_divergence"] < 0.01 and report["top1_agreement"] > 0.8
    capsys.readouterr()

    answer = generate(moved, "prompt=what is it", "min_new_tokens=8")
    source = open_model(moved)
    ids = source.tokenizer.apply_chat_template(
        [{"role": "user", "content": "what is it"}], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    spare = list(range(len(source.tokenizer), source.config.vocab_size))
    stock = load_model(source, "cpu", torch.float32)
    theirs = stock.generate(ids, max_new_tokens=8, min_new_tokens=8, suppress_tokens=spare)[0, ids.shape[1] :]
    assert answer["completion"] == source.tokenizer.decode(theirs, skip_special_tokens=True).rstrip("\ufffd")
    assert capsys.readouterr().out == answer["completion"] + "\n"
    assert answer["prompt_tokens"] == ids.shape[1] and answer["decode_tokens_per_second"] > 0
    assert not (tmp_path / "runs").exists()


def test_four_bits_default_to_gptq_on_text_that_the_model_writes(model, monkeypatch):
    monkeypatch.setattr(quantizer, "CALIBRATION_TOKENS", 1024)
    chosen = [f"model={model}", "quantizer.format=iq4_nl"]
    default, rtn = (lowprec.run("quantize", overrides=chosen + more) for more in ([], ["quantizer.method=rtn"]))
    assert default["method"] == "gptq" and default["bytes"] == rtn["bytes"]
    assert default["kl_divergence"] < rtn["kl_divergence"]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_prompts_file_gives_a_line_for_each_in_order(batch_size, model, tmp_path, capsys):
    prompts = ["what is this and how is that", "007", "é\u2028${x}"]
    lines = "\r\n\r\n".join(json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts)
    (tmp_path / "prompts.jsonl").write_bytes(lines.encode("utf-8-sig"))
    generate(model, "prompts_file=prompts.jsonl", "temperature=0.8", f"batch_size={batch_size}")
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    alone = [generate(model, f"prompt={prompt}", "temperature=0.8")["completion"] for prompt in prompts]
    assert printed == [{"prompt": prompt, "completion": text} for prompt, text in zip(prompts, alone, strict=True)]


def test_the_seed_decides_a_sampled_answer(model):
    first, again, other = (generate(model, "temperature=1", f"seed={seed}")["completion"] for seed in (1, 1, 2))
    assert first == again != other


def test_interactive_answers_each_line_and_survives_one_that_is_too_long(model, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"what is it\n\n{'x ' * 2000}\nand that\n"))
    messages = generate(model, "interactive=true")["messages"]
    out, err = capsys.readouterr()
    assert [message["content"] for message in messages[::2]] == ["what is it", "and that"]
    assert out == "".join(message["content"] + "\n" for message in messages[1::2]) and "That message" in err


def test_a_byte_that_is_not_text_costs_one_message(model, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"hi\ncaf\xe9\nmore\n"), "utf-8"))
    assert [message["content"] for message in generate(model, "interactive=true")["messages"][::2]] == ["hi", "more"]


def test_the_calibration_text_is_refused_for_measuring_under_any_name(model, tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(900))))
    settings = ["calibration.source=a.txt", "calibration.max_examples=3", "dataset_val.source=./a.txt"]
    with pytest.raises(lowprec.ConfigError, match="flatter"):
        lowprec.run("quantize", overrides=[f"model={model}", "quantizer.format=q4_0", *settings])


def test_qat_and_quantize_say_what_to_run_next(model, capsys):
    lowprec.run("finetune", "qat", [f"model={model}", "max_steps=1", "output_dir=qat"])
    assert "ollama create my-model -f qat/Modelfile" in capsys.readouterr().err
    lowprec.run("quantize", overrides=["model=qat", "system=Brief", "output_dir=again"])
    said = capsys.readouterr().err
    assert "quantized already (q4_0, q8_0)" in said and "generate model=again" in said
    assert open_model("again").training_info.system == "Brief"


@pytest.mark.parametrize(
    ("arch", "key", "value"),
    [
        ("phi3", "phi3.rope.dimension_count", 3),
        ("phi3", "phi3.rope.dimension_count", 2**25),
        ("gemma3", "gemma3.rope.freq_base_swa", 0.0),
        ("llama", "tokenizer.ggml.eos_token_ids", ["a"]),
    ],
)
def test_impossible_metadata_is_refused_on_opening(arch, key, value, tmp_path):
    file = Container(path := llama_cpp.export(tiny_models.build(arch, tmp_path), tmp_path / "m.gguf", "f16"))
    path.write_bytes(pack_header(file.metadata | {key: value}, file.tensors) + path.read_bytes()[file._start :])
    with pytest.raises(lowprec.ConfigError, match="m.gguf"):
        open_model(path)
