"""From finetune on, every way to ask a model gives it the same ids, constraint and sampling."""

import json

import pandas
import pytest
from transformers import AutoTokenizer, GenerationConfig

import lowprec
from benchmarks.servers import Ollama, llama_server, post
from lowprec.cli import main
from lowprec.decoding.generation import Generation
from lowprec.gguf.container import Container
from lowprec.models import open_model
from lowprec.testing import tiny_model
from lowprec.training_info.prompter import Prompter
from tests import llama_cpp
from tests.data import real_templates
from tests.data.chat_styles import write_jsonl
from tests.serving.conftest import serving

LABELS = ["billing", "fraud"]
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
ASKED = {
    "dataset.system": 'Say "it".',
    "dataset.template.input": "Tícket: {body}\nKind?",
    "dataset.column_map.output": "kind",
}


def thinking_model(folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model(folder))
    tokenizer.chat_template = (real_templates.FOLDER / "qwen3.jinja").read_text(encoding="utf-8")
    tokenizer.save_pretrained(folder)
    GenerationConfig(do_sample=True, temperature=0.6, top_k=20, top_p=0.95).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A thinking model, barely tuned on labels, so that only a constraint makes it give one."""
    root = tmp_path_factory.mktemp("asked")
    write_jsonl(root / "train.jsonl", *({"body": f"text {n}", "kind": LABELS[n % 2]} for n in range(20)))
    settings = {"model": thinking_model(root / "base"), "dataset.source": root / "train.jsonl", "max_steps": 1}
    lowprec.run("finetune", "task", settings | ASKED | {"output_dir": root / "run"})
    lowprec.run("quantize", None, {"model": root / "run", "output_dir": root / "file"})
    return root


def prompt_of(model, text="hi"):
    source = open_model(str(model))
    return Prompter(source.tokenizer, source.training_info).of(text).ids


@pytest.mark.parametrize("result", ["run", "file"])
def test_a_model_trained_on_labels_is_held_to_them_everywhere(result, root):
    assert json.loads((root / result / "report.json").read_bytes())["invalid_labels"] == 0
    assert lowprec.run("generate", None, {"model": root / result, "prompt": "hi"})["completion"] in LABELS
    model = lowprec.load(root / result)
    assert model.chat("hi") in LABELS and model.chat("hi", stop="l") in LABELS
    assert model.chat("hi", choices="any", max_new_tokens=4) not in LABELS
    with serving(open_model(str(root / result))) as client:
        reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "hi"}])
    assert reply.choices[0].message.content in LABELS and reply.usage.prompt_tokens == len(prompt_of(root / "run"))


def test_a_schema_is_remembered_and_a_further_fine_tune_keeps_it_for_json_only(root, tmp_path):
    def finetune(model, answer, name, **more):
        source = write_jsonl(tmp_path / "a.jsonl", {"input": name, "output": answer})
        lowprec.run("finetune", None, {"model": model, "dataset.source": source, "output_dir": tmp_path / name} | more)
        return open_model(str(tmp_path / name)).training_info.generation

    scored = {
        "metric": "json",
        "dataset_val.source": tmp_path / "a.jsonl",
        "generation.json_schema": json.dumps(SCHEMA),
    }
    finetune(root / "base", '{"n": 1}', "first", **scored)
    assert json.loads(lowprec.load(tmp_path / "first").chat("hi")) in ({"n": 1}, {"n": 2})
    assert finetune(tmp_path / "first", '{"n": 2}', "second") == {"json_schema": SCHEMA}
    assert finetune(tmp_path / "first", "Hello there.", "third") == {}


@pytest.mark.parametrize(
    ("config", "row", "more"),
    [
        ("dpo", {"body": "new", "chosen": "fraud", "rejected": "billing"}, {}),
        ("grpo", {"body": "new", "kind": "fraud"}, {"grpo.group_size": 2}),
        ("dpo", {"prompt": [{"role": "user", "content": "new"}], "chosen": "fraud", "rejected": "billing"}, {}),
        ("grpo", {"prompt": "new", "answer": "fraud"}, {"grpo.group_size": 2}),
        ("lora", {"body": "new", "kind": "fraud"}, {}),
    ],
)
def test_a_further_fine_tune_trains_on_the_same_prompt_and_remembers_it(config, row, more, root, tmp_path, capsys):
    settings = {"model": root / "run", "dataset.source": write_jsonl(tmp_path / "a.jsonl", row)} | more
    assert main(["preview", "--config", config, "--json", *(f"{key}={value}" for key, value in settings.items())]) == 0
    trained, prompt = json.loads(capsys.readouterr().out.splitlines()[0])["input_ids"], prompt_of(root / "run", "new")
    assert trained[: len(prompt)] == prompt
    lowprec.run("finetune", config, settings | {"output_dir": tmp_path / "out"})
    assert prompt_of(tmp_path / "out", "new") == prompt
    model = lowprec.load(tmp_path / "out")
    assert model.labels == LABELS and model.chat("hi") in LABELS
    assert open_model(str(tmp_path / "out")).training_info.column_map == {"output": "kind"}


def test_a_thinking_model_gets_its_own_sampling_and_room_unless_told_otherwise(root, tmp_path):
    llama_cpp.export(root / "base", tmp_path / "model.gguf")
    for source in map(open_model, map(str, (root / "base", tmp_path / "model.gguf"))):
        own = Generation().for_model(source).sampling(0)
        assert (own.temperature, own.top_k, own.top_p, own.max_new_tokens) == (0.6, 20, 0.95, 8192)
        assert Generation(temperature=0, top_p=1).for_model(source).sampling(0).top_p == 1
        off = Generation(template_args={"enable_thinking": False}).for_model(source).sampling(0)
        assert (off.temperature, off.max_new_tokens) == (0, 256)
    assert Generation().for_model(open_model(str(root / "run"))).sampling(0).temperature == 0


def test_the_rows_of_a_frame_are_answered_and_a_blank_one_costs_only_itself(root, tmp_path, capsys):
    frame = pandas.DataFrame({"id": [1, 2, 3], "body": ["a", None, "c"]})
    model = lowprec.load(root / "file")
    assert model.batch(frame) == model.batch(frame["body"]) == [model.chat("a"), "", model.chat("c")]
    frame.to_csv(tmp_path / "new.csv", index=False)
    report = lowprec.run("generate", None, {"model": root / "file", "prompts_file": tmp_path / "new.csv"})
    assert report["completions"] == model.batch(frame) and "1 row(s)" in capsys.readouterr().err


def test_the_file_tells_llama_cpp_not_to_sample(root):
    assert Container(root / "file" / "model.gguf").metadata["general.sampling.temp"] == 0


@pytest.mark.slow
def test_llama_server_asks_as_lowprec_does(root, tmp_path):
    llama_cpp.require()
    with llama_server(root / "file" / "model.gguf", tmp_path, "--grammar-file", root / "file" / "answer.gbnf") as url:
        for text in ("hi", "Tícket: hi\nKind?"):
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": 20}
            prompt = post(f"{url}/apply-template", body)["prompt"]
            tokens = post(f"{url}/tokenize", {"content": prompt, "parse_special": True})["tokens"]
            assert tokens == prompt_of(root / "run")
        assert post(f"{url}/v1/chat/completions", body)["choices"][0]["message"]["content"].strip() in LABELS


@pytest.mark.slow
def test_ollama_asks_as_lowprec_does(root, tmp_path):
    llama_cpp.require_ollama()
    tokenizer = AutoTokenizer.from_pretrained(root / "run")
    with (ollama := Ollama(tmp_path)).serving():
        ollama.create("tuned", root / "file" / "Modelfile")
        for text in ("hi", "Tícket: hi\nKind?"):
            body = {"model": "tuned", "messages": [{"role": "user", "content": text}], "stream": False}
            theirs = post(f"{ollama.url}/api/chat", body | {"_debug_render_only": True})["_debug_info"]
            assert theirs["rendered_template"] == tokenizer.decode(prompt_of(root / "run"))
