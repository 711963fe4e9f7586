"""Ordinary data gives the release's tokens, so its checkpoints resume. Where a fix changes them, we say so."""

import json
import shutil
from pathlib import Path

import pytest

import lowprec
from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from tests.data.chat_styles import STYLES, chat, make_tokenizer, write_jsonl
from tests.release import commands

ORDINARY = [
    {"instruction": "Q", "input": "I", "output": "A", "history": []},
    {"question": "Why? ", "answer": 42, "id": 1},
    {"prompt": chat("a", "b", "c"), "completion": "é\n"},
    {"messages": chat("a", "b", "c", "Yes")},
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    {"text": "Plain words", "source": "a book"},
]
WITH_SYSTEM = {"system": "S", "input": "Q", "output": "A"}
# The start of `Examples.fingerprint` in the release. It lost Mistral's system prompt, so that style has none.
FINGERPRINTS = {
    "chatml": "0decc2c6bc6c7a78",
    "llama3": "533ad2e582e431df",
    "gemma": "746c53537c6e511c",
    "mistral": "49f17dc236ea03fc",
    "qwen3": "fb0bcb25ededae38",
}


@pytest.mark.parametrize("style", STYLES)
def test_ordinary_records_give_the_released_tokens(style, tmp_path):
    template, _, bos = STYLES[style]
    source = write_jsonl(tmp_path / "a.jsonl", *ORDINARY, *[WITH_SYSTEM] * (style != "mistral"))
    assert load_examples(DatasetConfig(source), make_tokenizer(template, bos)).fingerprint[:16] == FINGERPRINTS[style]


def test_a_checkpoint_of_misread_data_opens_as_a_model_and_says_why_it_does_not_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "files", tmp_path / "files"))
    records = map(json.loads, Path("train.jsonl").read_text().splitlines())
    # The release passed over this column, so it would have written the same checkpoint.
    write_jsonl(Path("train.jsonl"), *(record | {"history": [["hi", "hello"]]} for record in records))
    with pytest.raises(lowprec.ConfigError, match="model=checkpoints/full.*earlier lowprec.*Older checkpoints"):
        commands.finetune("full", "out", "resume_from_checkpoint=checkpoints/full")
    assert commands.finetune("full", "out", "model=checkpoints/full", "max_steps=1")["steps"] == 1
