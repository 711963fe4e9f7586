"""What a user types into `generate` is used, kept or named."""

import io
import json

import pytest
import torch

import lowprec
from lowprec.chat.prompts import prompt_ids
from lowprec.cli import main
from lowprec.decoding.chat import Chat
from lowprec.decoding.decoder import Decoder
from lowprec.decoding.sampling import Sampling
from lowprec.decoding.text import whole_characters
from lowprec.models import open_model
from lowprec.models.load import load_model
from tests import tiny_models


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    model = tiny_models.build("gpt2", tmp_path_factory.mktemp("model"), n_positions=64)
    return [f"model={model}", "max_new_tokens=4", "dtype=fp32"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("other", ["interactive=true", "prompts_file=prompts.csv"])
def test_a_prompt_that_is_not_used_is_named(other, settings, tmp_path, monkeypatch, capsys):
    (tmp_path / "prompts.csv").write_text("id,prompt\n1,hi\n")
    monkeypatch.setattr("sys.stdin", io.StringIO())
    lowprec.run("generate", None, [*settings, other])
    assert "prompt is not used" not in capsys.readouterr().err
    lowprec.run("generate", None, [*settings, other, "prompt=hello"])
    assert f"prompt is not used, as {other.partition('=')[0]} is set." in capsys.readouterr().err


def test_a_rows_columns_are_copied_as_spelled_and_its_conversation_is_answered(settings, tmp_path, capsys):
    asked = [{"role": "user", "content": "hi"}]
    rows = [
        {"ID": 7, "Prompt": "hi", "completion": "mine"},
        {"messages": [*asked, {"role": "assistant", "content": "expected"}]},
        {"messages": asked, "tools": [{"name": "f"}]},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = tiny_models.build("llama", tmp_path / "model")
    lowprec.run("generate", None, [*settings, f"model={model}", "prompts_file=rows.jsonl", "n=2", "temperature=1"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line.pop("sample") for line in lines] == [0, 1] * 3
    texts = [line.pop("completion") for line in lines]
    assert texts[0] != texts[1] and texts[:2] == texts[2:4] != texts[4:]
    first = {"prompt": "hi", "ID": 7, "Prompt": "hi", "input_completion": "mine"}
    assert lines[::2] == [first, rows[1], rows[2] | {"tool_calls": []}]


def test_constraints_and_stop_texts_as_a_user_types_them(settings, tmp_path):
    def completion(*overrides):
        return lowprec.run("generate", None, [*settings, "max_new_tokens=20", *overrides])["completion"]

    assert completion("choices=yes, no") in ("yes", "no") and completion("choices=[007]") == "007"
    (tmp_path / "schema.json").write_text('{"const": {"a": "1"}}', encoding="utf-8-sig")
    for schema in ("schema.json", '{"const": {"a": "1"}}'):
        assert json.loads(completion(f"json_schema={schema}")) == {"a": "1"}
    free = completion("temperature=1")
    stop = next(free[place:][:2] for place in range(3, 20) if free[place:][:2].isalpha())
    assert completion("temperature=1", f'stop=["never", "{stop}"]') == free.split(stop)[0]
    assert completion("temperature=1", f"stop={stop},never") == free


class Keyboard(io.StringIO):
    """Presses Ctrl-C once its lines are typed."""

    def readline(self):
        if line := super().readline():
            return line
        raise KeyboardInterrupt


def test_ctrl_c_keeps_every_turn_even_those_that_the_model_forgot(settings, tmp_path, monkeypatch, capsys):
    typed = [f"turn {number}" for number in range(6)]
    monkeypatch.setattr("sys.stdin", Keyboard("\n".join(typed)))
    assert main(["run", "generate", *settings, "interactive=true", "output_dir=out"]) == 130
    messages = json.loads((tmp_path / "out" / "report.json").read_bytes())["messages"]
    out, err = capsys.readouterr()
    assert [message["content"] for message in messages[::2]] == typed and "oldest turns are forgotten" in err
    assert out == "".join(message["content"] + "\n" for message in messages[1::2])


def test_ctrl_c_keeps_the_answer_that_it_cuts_short(settings, tmp_path, monkeypatch):
    def stream(self, prompt, on_reasoning):
        yield "half an"
        raise KeyboardInterrupt

    monkeypatch.setattr(Decoder, "stream", stream)
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n"))
    assert main(["run", "generate", *settings, "interactive=true", "output_dir=out"]) == 130
    messages = json.loads((tmp_path / "out" / "report.json").read_bytes())["messages"]
    assert messages == [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "half an"}]


@pytest.mark.parametrize(
    ("arch", "space"), [("mistral", ""), ("gemma2", " "), ("gemma2", ""), ("llama", " "), ("llama", "")]
)
def test_an_answer_comes_back_as_the_tokens_that_the_model_wrote(arch, space, tmp_path):
    """Mistral's tokenizer puts a space after a special token, and some templates put one before an answer."""
    source = open_model(tiny_models.build(arch, tmp_path))
    tokenizer, model = source.tokenizer, load_model(source, "cpu", torch.float32)
    turn = f"'<|turn|>' ~ m.content ~ '<|over|>' if m.role == 'user' else '{space}' ~ m.content ~ eos_token"
    tokenizer.chat_template = f"{{% for m in messages %}}{{{{ {turn} }}}}{{% endfor %}}"
    word = tokenizer.encode("a this", add_special_tokens=False)[-1]
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor([word]), 99))
    chat = Chat(Decoder(model, tokenizer, Sampling(2)))
    assert "".join(chat.reply("hi")) == " this this"
    written = [*prompt_ids(tokenizer, "hi"), word, word]
    assert prompt_ids(tokenizer, [*chat.messages, {"role": "user", "content": "and"}])[: len(written)] == written


def test_bytes_that_are_not_text_do_not_end_an_answer():
    tokenizer = tiny_models.tokenizer_for("mistral")
    ids = tokenizer.convert_tokens_to_ids(["<0x0A>", "<0xE4>", "▁this"])
    assert "".join(whole_characters(tokenizer, ids)) == "\n\ufffd this"
