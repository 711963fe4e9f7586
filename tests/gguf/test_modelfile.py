import re

import pytest

from lowprec import ConfigError
from lowprec.models import open_model
from lowprec.models.gguf import write_modelfile
from tests import tiny_models


@pytest.fixture
def source(tmp_path):
    return open_model(tiny_models.build("llama", tmp_path))


def test_it_has_the_turns_the_system_prompt_and_every_stop_token(source, tmp_path):
    text = write_modelfile(tmp_path, source, 'Say "{{ .Prompt }}"\r\nFROM here').read_text()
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
        write_modelfile(tmp_path, source, system)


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
