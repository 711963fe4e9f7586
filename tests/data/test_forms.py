"""Pairs and prompts, in the layouts that people keep them in."""

import csv
import json

import pytest

from lowprec import ConfigError
from lowprec.data import DatasetConfig, load_examples
from tests.data.chat_styles import make_tokenizer, says

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
ASK, GOOD, BAD = says("user", "why"), says("assistant", "good"), says("assistant", "bad")


@pytest.fixture
def load(tmp_path):
    tokenizer = make_tokenizer(TEMPLATE)

    def read(form, rows, suffix="jsonl", **keys):
        with (path := tmp_path / f"data.{suffix}").open("w", newline="") as file:
            if suffix == "csv":
                cells = ([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)
                csv.writer(file).writerows([[name.title() for name in rows[0]], *cells])
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows)
        return load_examples(DatasetConfig(str(path), **keys), tokenizer, form=form)

    read.shown = lambda examples: [
        tuple(tokenizer.decode(ids, skip_special_tokens=True) for ids in (e.input_ids, e.labels[e.labels >= 0]))
        for e in examples
    ]
    return read


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "why", "chosen": "good", "rejected": "bad"},
        {"question": "why", "rejected_response": "bad", "chosen_response": "good", "score": "3"},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "why", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
        {"instruction": "why", "input": "", "chosen": "good", "rejected": "bad"},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {
            "conversations": [{"from": "human", "value": "why"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
    ],
)
def test_every_layout_of_a_pair_reads_alike(load, row, suffix):
    assert load.shown(load("pairs", [row], suffix)) == [(f"<user>why<assistant>{end}", end) for end in ("good", "bad")]


def test_only_what_follows_the_common_turns_or_words_is_compared(load):
    earlier = [ASK, says("assistant", "first"), ASK]
    rows = [
        {"chosen": [*earlier, GOOD], "rejected": [*earlier, BAD]},
        {"chosen": "the sky is blue", "rejected": "the sky is black"},
    ]
    assert [trained for _, trained in load.shown(load("pairs", rows))] == ["good", "bad", " blue", " black"]


def test_a_pair_is_dropped_whole_and_counted_once(load, capsys):
    sides = [("why", "good", "bad"), ("why", "", ""), ("why", "good", ""), ("why " * 30, "good", "bad")]
    sides += [("why", "so " * 30 + "yes", "so " * 30 + "no"), ("how", "good " * 30, "bad")]
    rows = [{"q": prompt, "a": chosen, "b": rejected} for prompt, chosen, rejected in sides]
    examples = load("pairs", rows, max_seq_len=40, column_map={"input": "q", "chosen": "a", "rejected": "b"})
    assert [trained[:3] for _, trained in load.shown(examples)] == ["goo", "bad"] * 2
    said = capsys.readouterr().err
    for count in ("2 pairs", "1 truncated", "1 dropped, as no answer", "2 dropped for an empty", "1 dropped, as both"):
        assert count in said


def test_a_split_keeps_pairs_together(load):
    rows = [{"prompt": f"q{n}", "chosen": f"good{n}", "rejected": f"bad{n}"} for n in range(9)]
    for part in load("pairs", rows, max_examples=7).split(0.3, 1):
        answers = [trained for _, trained in load.shown(part)]
        assert len(answers) in (4, 10) and answers[1::2] == [each.replace("good", "bad") for each in answers[::2]]


@pytest.mark.parametrize(
    ("row", "message"),
    [({"prompt": "why", "answer": "so"}, "a better and a worse"), ({"chosen": "yes", "rejected": "no"}, "no prompt")],
)
def test_what_is_no_pair_is_refused(load, row, message):
    with pytest.raises(ConfigError, match=message):
        load("pairs", [row])


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "why", "limit": "3"}, ""),
        ({"prompt": [ASK]}, ""),
        ({"messages": [ASK], "limit": "3"}, ""),
        ({"text": "why", "slots": "x"}, ""),
        ({"prompt": "why", "answer": "good", "solution": "long"}, ""),
        ({"question": "why", "answer": "good"}, "good"),
        ({"question": "why", "answer": ""}, ""),
        ({"text": "why", "label": "good"}, "good"),
        ({"messages": [ASK, GOOD]}, "good"),
    ],
)
def test_a_prompt_keeps_its_columns_and_any_answer(load, row, expected, suffix):
    [case] = load("prompts", [row], suffix).cases()
    assert ([turn["content"] for turn in case.messages], case.expected) == (["why"], expected)
    assert [name.lower() for name in case.record] == list(row)
