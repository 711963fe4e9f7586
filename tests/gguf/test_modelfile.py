import re

import pytest

from benchmarks.servers import Ollama, post
from lowprec import ConfigError
from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.export import modelfile
from lowprec.export.files import check_exportable, write_modelfile
from lowprec.models import open_model
from lowprec.training_info.info import TrainingInfo
from tests import llama_cpp, tiny_models
from tests.data import real_templates
from tests.data.chat_styles import call, chat, says, write_jsonl


@pytest.fixture
def source(tmp_path):
    return open_model(tiny_models.build("llama", tmp_path))


def test_it_has_the_turns_the_system_prompt_and_every_stop_token(source, tmp_path):
    source.training_info = TrainingInfo(system='Say "{{ .Prompt }}"\r\nFROM here')
    text = write_modelfile(tmp_path, source).read_text()
    assert text.startswith('FROM ./model.gguf\nTEMPLATE """{{ if .System }}<|turn|>system\n{{ .System }}<|over|>\n')
    assert '{{ if eq $last "user" }}<|over|>\n<|turn|>assistant\n{{ end }}"""\n' in text
    assert 'SYSTEM """Say "{{ .Prompt }}"\nFROM here"""\n' in text
    assert re.findall('PARAMETER stop "(.*)"', text) == ["<|endoftext|>", "<|over|>"]
    assert source.tokenizer.bos_token not in text  # Ollama adds it
    assert "PARAMETER temperature 0\nPARAMETER repeat_penalty 1\n" in text
    assert ".Tools" not in text  # the model was never shown any


def test_a_templates_own_text_stays_text(source, tmp_path):
    source.tokenizer.chat_template = '{% raw %}"""\nFROM x {{ .System }}{% endraw %}' + source.tokenizer.chat_template
    text = write_modelfile(tmp_path, source).read_text()
    assert text.count('"""') == 2 and text.count("\nFROM") == 0 and text.count("{{ .System }}") == 1


@pytest.mark.parametrize("system", ['a """ b', "a\0b"])
def test_a_system_prompt_that_cannot_be_quoted_is_refused(system, source, tmp_path):
    with pytest.raises(ConfigError, match="cannot carry"):
        check_exportable(source, system)


SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}<{{ m.role }}>"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}"
    "{{ m.content }}{% endfor %}"
)


@pytest.mark.parametrize(
    "template", ["{{ messages | length }}{% for m in messages %}{{ m.content }}{% endfor %}", SYSTEM_LAST]
)
def test_an_irregular_template_is_left_to_ollama_with_a_notice(template, source, tmp_path, capsys):
    source.tokenizer.chat_template = template
    assert "TEMPLATE" not in write_modelfile(tmp_path, source).read_text()
    assert "leaves it to Ollama" in capsys.readouterr().err


def teach_tools(tokenizer, folder):
    source = write_jsonl(
        folder / "calls.jsonl", real_templates.CASES["parallel calls"], {"messages": chat(*"QA", system="S")}
    )
    load_examples(DatasetConfig(source), tokenizer)


def test_ollama_finds_the_tag_of_a_call_before_any_action(source, tmp_path):
    teach_tools(source.tokenizer, tmp_path)
    text = write_modelfile(tmp_path, source).read_text()
    assert ".Tools" in text and "{{ if .ToolCalls }}{{ if false }}<tool_call>{{ end }}" in text


# In the order of keys in which Ollama writes a tool.
PARAMETERS = {"type": "object", "required": ["a"], "properties": {"a": {"type": "string", "description": "x, y: z"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": 'Says "é"', "parameters": PARAMETERS}}
    for name in ("one", "two")
]
CALLS = [call("1", "one", a='a "b", c: \\'), call("2", "two", a="d")]
RESULTS = [says("tool", "r", tool_call_id="1"), says("tool", "s", tool_call_id="2")]
ASKED = [
    (chat("Q"), None),
    (chat("Q", "A", "R", system="S"), None),
    (chat("Q", system="S"), TOOLS),
    ([*chat("Q"), says("assistant", "", tool_calls=CALLS[:1]), RESULTS[0]], TOOLS),
    ([*chat("Q"), says("assistant", "", tool_calls=CALLS), *RESULTS, *chat("Q", "A", "R")[1:]], TOOLS),
]


@pytest.mark.slow
def test_ollama_asks_as_transformers_does(tmp_path):
    llama_cpp.require_ollama()
    llama_cpp.export(tiny_models.build("qwen2", tmp_path / "model"), tmp_path / "model.gguf")
    with (ollama := Ollama(tmp_path)).serving():
        for name in ("smollm2", "qwen2_5", "qwen3", "gemma3", "phi4", "llama3"):
            teach_tools(tokenizer := real_templates.tokenizer_for(name), tmp_path)
            ollama.create(name, modelfile.write_modelfile(tmp_path, tokenizer, [], None))
            for messages, tools in ASKED:
                body = {
                    "model": name,
                    "messages": messages,
                    "tools": tools,
                    "stream": False,
                    "_debug_render_only": True,
                }
                theirs = post(f"{ollama.url}/api/chat", body)["_debug_info"]["rendered_template"]
                ours = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)
                assert theirs == ours, name
