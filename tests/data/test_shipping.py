"""The template that a model is trained with is the one that it is saved, resumed and asked with."""

import datetime
import json

import pytest
from transformers import AutoTokenizer

import lowprec
from benchmarks.servers import llama_server, post
from lowprec.chat.patches import PATCHES, ChatTemplate
from lowprec.chat.prompts import prompt_ids
from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.gguf.container import Container
from lowprec.models import open_model
from lowprec.testing import tiny_model
from tests import llama_cpp
from tests.data.chat_styles import CHATML, GEMMA, QWEN3, call, chat, make_tokenizer, says, tool, write_jsonl

TOOLS = [tool("add", "Sums", "a")]
TOOL_USE = [
    *chat("Q", system="S"),
    says("assistant", "", tool_calls=[call("1", "add", a="é")]),
    says("tool", "2", tool_call_id="1"),
    says("assistant", "A", reasoning_content="T"),
]
SWITCHED = CHATML.replace("m.content", "m.content ~ (mood | default('') if m.role == 'user' else '')")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_with(template, folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model(folder))
    (folder / "chat_template.jinja").unlink()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def finetune(model, config, *more):
    settings = [f"model={model}", "dataset.source=data.jsonl", "max_steps=1", "dtype=fp32", "output_dir=tuned"]
    return lowprec.run("finetune", config, [*settings, *more])


@pytest.mark.parametrize(("config", "saved"), [("full", "tuned"), ("lora", "tuned/adapter")])
def test_transformers_renders_the_trained_text_from_the_folder_and_the_gguf(config, saved, load, tmp_path):
    model = model_with(SWITCHED, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    (example,) = load(tokenizer, {"messages": TOOL_USE, "tools": TOOLS}, template_args={"mood": "!"})
    trained = tokenizer.decode(example.input_ids)
    assert all(piece in trained for piece in ("Sums", "Q!", '{"a": "é"}', "<think>\nT"))

    finetune(model, config, "dataset.template_args.mood=!")
    llama_cpp.export("tuned", tmp_path / "model.gguf")
    in_gguf = Container(tmp_path / "model.gguf").metadata["tokenizer.chat_template"]
    stock = AutoTokenizer.from_pretrained(saved)
    for template in (None, in_gguf):
        assert stock.apply_chat_template(TOOL_USE, TOOLS, chat_template=template, tokenize=False) == trained
    assert trained.startswith(stock.decode(prompt_ids(open_model("model.gguf").tokenizer, "Q", "S", tools=TOOLS)))


def test_training_again_amends_the_template_once(load):
    tokenizer, record = make_tokenizer(), {"messages": TOOL_USE, "tools": TOOLS}
    first, amended = load(tokenizer, record).fingerprint, tokenizer.chat_template
    assert load(tokenizer, record).fingerprint == first and tokenizer.chat_template == amended
    assert ChatTemplate.parse(amended).own == CHATML


def test_data_that_needs_nothing_leaves_the_template_alone(load):
    load(tokenizer := make_tokenizer(), {"messages": chat("Q", "A", system="S")})
    assert tokenizer.chat_template == CHATML


@pytest.mark.parametrize("mood", ["#} {{ 1 / 0 }} \"' \\n é\n", {"a": {"b": [None, True]}}])
def test_template_args_stay_data_and_can_be_overridden(load, mood):
    tokenizer = make_tokenizer(SWITCHED)
    load(tokenizer, {"input": "Q", "output": "A"}, template_args={"mood": mood})
    assert f"\nQ{mood}<|im_end|>" in tokenizer.apply_chat_template(chat("Q"), tokenize=False)
    assert "\nQ?<|im_end|>" in tokenizer.decode(prompt_ids(tokenizer, "Q", template_args={"mood": "?"}))


def test_generate_takes_template_args(tmp_path):
    settings = [f"model={model_with(SWITCHED, tmp_path / 'model')}", "max_new_tokens=1", "dtype=fp32"]
    plain, longer = (lowprec.run("generate", None, settings + more) for more in ([], ["template_args.mood=xyz"]))
    assert longer["prompt_tokens"] == plain["prompt_tokens"] + 3
    with pytest.raises(lowprec.ConfigError, match="template_args cannot set 'messages'"):
        lowprec.run("generate", None, [*settings, "template_args.messages=1"])


def test_a_template_only_in_chat_template_json_is_used(tmp_path):
    model = model_with(None, tmp_path / "model")
    (model / "chat_template.json").write_text(json.dumps({"chat_template": GEMMA}))
    assert open_model(model).tokenizer.chat_template == GEMMA


def test_every_named_template_is_exported(tmp_path):
    named = {"default": CHATML, "tool_use": QWEN3, "rag": GEMMA}
    path = llama_cpp.export(model_with(named, tmp_path / "model"), tmp_path / "model.gguf")
    metadata = Container(path).metadata
    assert metadata["tokenizer.chat_template"] == CHATML and metadata["tokenizer.chat_template.tool_use"] == QWEN3
    assert sorted(metadata["tokenizer.chat_templates"]) == ["rag", "tool_use"]
    assert open_model(path).tokenizer.chat_template == named


def test_a_template_that_loops_over_absent_tools_is_quantized_and_asked(tmp_path):
    model = model_with("{% for tool in tools %}{{ tool | tojson }}{% endfor %}" + CHATML, tmp_path / "model")
    lowprec.run("quantize", None, [f"model={model}", "output_dir=out"])
    assert "TEMPLATE" in (tmp_path / "out" / "Modelfile").read_text()
    assert lowprec.run("generate", None, ["model=out", "max_new_tokens=1"])["prompt_tokens"] > 0


def test_a_template_that_writes_the_date_resumes_on_another_day(tmp_path, monkeypatch):
    class Past(datetime.date):
        @classmethod
        def today(cls):
            return cls(2020, 2, 1)

    model = model_with("{{ strftime_now('%d %b %Y') }}" + CHATML, tmp_path / "model")
    write_jsonl(tmp_path / "data.jsonl", {"input": "Q", "output": "A"})
    with monkeypatch.context() as then:
        then.setattr(datetime, "date", Past)
        finetune(model, "full")
    assert finetune(model, "full", "max_steps=2", "resume_from_checkpoint=true")["steps"] == 2
    asked = open_model("tuned").tokenizer.apply_chat_template(chat("Q"), tokenize=False)
    assert "2020" not in asked  # the saved template has the real clock


def test_a_template_is_given_the_day_that_is_asked_for(tmp_path):
    tokenizer = make_tokenizer("{{ strftime_now('%d %b %Y') }}" + CHATML)
    cfg = DatasetConfig(write_jsonl(tmp_path / "data.jsonl", {"input": "Q", "output": "A"}))
    (example,) = load_examples(cfg, tokenizer, day=datetime.date(2020, 2, 1))
    assert tokenizer.decode(example.input_ids).startswith("01 Feb 2020<|im_start|>")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "steps"),
    [
        (CHATML, {"calls", "reasoning", "tools"}),
        (GEMMA.replace("loop.cycle('user', 'model')", "m.role"), PATCHES.keys() - {"arguments", "parts"}),
        (QWEN3, {"arguments", "later_system"}),
        (CHATML.replace("m.content", "m.content[0].text"), {"calls", "results", "parts"}),
    ],
    ids=["few", "most", "arguments", "parts"],
)
def test_llama_cpp_renders_the_amendments_as_transformers_does(own, steps, tmp_path):
    llama_cpp.require()
    own = own.replace("{{- bos_token }}", "").replace("assistant\n' }}", "assistant\n<cut>' }}")
    template = ChatTemplate(own, frozenset(steps), {"mood": {"a": [None, "é"]}}, ("<cut>",)).text
    history = [*TOOL_USE, says("system", "Later"), *chat("Again")]
    history += [says("assistant", "", tool_calls=[call("2", "add", a="x")], reasoning_content="U"), TOOL_USE[3]]
    model = model_with(template, tmp_path / "model")
    ours = AutoTokenizer.from_pretrained(model).apply_chat_template(
        history, TOOLS, add_generation_prompt=True, tokenize=False
    )
    with llama_server(llama_cpp.export(model, tmp_path / "model.gguf"), tmp_path) as url:
        assert post(f"{url}/apply-template", {"messages": history, "tools": TOOLS})["prompt"] == ours
