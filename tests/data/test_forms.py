"""Pairs and prompts, in the layouts that people keep them in."""

import csv
import json
import re

import pytest

from lowprec import ConfigError
from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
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
            if suffix != "jsonl":
                spell = json.dumps if suffix == "csv" else lambda cell: repr(cell).replace("}, {", "}\n {")
                cells = ([cell if isinstance(cell, str) else spell(cell) for cell in row.values()] for row in rows)
                csv.writer(file).writerows([[name.title() for name in rows[0]], *cells])
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows)
        return load_examples(DatasetConfig(str(path), **keys), tokenizer, form=form)

    read.shown = lambda examples: [
        tuple(tokenizer.decode(ids, skip_special_tokens=True) for ids in (e.input_ids, e.labels[e.labels >= 0]))
        for e in examples
    ]
    return read


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "numpy.csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "why", "chosen": "good", "rejected": "bad"},
        {"question": "why", "rejected_response": "bad", "chosen_response": "good", "score": "3"},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "why", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
        {"instruction": "why", "input": "", "chosen": "good", "rejected": "bad"},
        {"prompt": "why", "chosen": "good", "rejected": "bad", "label": False},
        {"messages": [ASK, GOOD], "chosen": "good", "rejected": "bad"},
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


def test_earlier_turns_and_texts_without_spaces_are_prompts_too(load):
    history = [says("user", "when"), says("assistant", "first")]
    apart = {"prompt": history, "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}
    whole = {"chosen": [*history, ASK, GOOD], "rejected": [*history, ASK, BAD]}
    assert load.shown(load("pairs", [apart])) == load.shown(load("pairs", [whole]))
    chinese = load("pairs", [{"chosen": "天空是蓝色", "rejected": "天空是绿色"}])
    assert [trained for _, trained in load.shown(chinese)] == ["蓝色", "绿色"]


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


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "numpy.csv"])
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
        ({"messages": [ASK], "answer": 42}, "42"),
        ({"prompt": [ASK], "completion": [GOOD]}, "good"),
        ({"prompt": "why", "label": 3}, "3"),
        ({"prompt": "why", "label": "false"}, "false"),
    ],
)
def test_a_prompt_keeps_its_columns_and_any_answer(load, row, expected, suffix):
    [case] = load("prompts", [row], suffix).cases()
    assert ([turn["content"] for turn in case.messages], case.expected) == (["why"], expected)
    assert [name.lower() for name in case.record] == list(row)


def test_an_answer_that_only_the_reward_reads_is_not_counted_as_tokens(load, capsys):
    counts = set()
    for answer in ("no", "a longer answer " * 9):
        load("prompts", [{"prompt": "why", "answer": answer}])
        counts.add(re.search(r"(\d+) tokens", capsys.readouterr().err)[1])
    assert len(counts) == 1


def test_an_answer_in_json_is_not_taken_for_a_message(load):
    sides = ['{"from": "Paris", "to": "Rome"}', '{"role": "user", "id": ']
    examples = load("pairs", [{"prompt": "why", "chosen": sides[0], "rejected": sides[1]}])
    assert [trained for _, trained in load.shown(examples)] == sides


def test_openais_pairs_are_read(load):
    row = {"input": {"messages": [ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}
    assert load.shown(load("pairs", [row])) == [(f"<user>why<assistant>{end}", end) for end in ("good", "bad")]


def test_what_is_odd_in_a_pair_is_counted_once(load, capsys):
    rows = [{"chosen": [ASK, GOOD], "rejected": [says("user", "how"), BAD]}]
    load("pairs", [*rows, {"prompt": [ASK, says("assistant", "so")], "chosen": "good", "rejected": "bad"}])
    said = capsys.readouterr().err
    assert "In 1 record(s), the two sides differ" in said and "In 1 record(s), the input ends with an answer" in said


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "numpy.csv"])
@pytest.mark.parametrize(("form", "roles"), [("pairs", {"input": "prompt"}), ("examples", {"output": "chosen"})])
def test_a_prompt_that_its_conversation_repeats_is_asked_once(load, form, roles, suffix):
    opening = [says("system", "so"), ASK]
    row = {"prompt": "why", "chosen": [*opening, GOOD], "rejected": [*opening, BAD]}
    assert load.shown(load(form, [row], suffix, column_map=roles))[0] == ("<system>so<user>why<assistant>good", "good")


@pytest.mark.parametrize("suffix", ["csv", "numpy.csv"])
def test_messages_in_a_table_are_read_as_messages_or_named(load, suffix, capsys):
    for row in ({"prompt": [ASK], "completion": [GOOD]}, {"messages": [ASK, GOOD]}):
        assert load.shown(load("examples", [row], suffix)) == [("<user>why<assistant>good", "good")]
    load("examples", [{"prompt": [ASK], "completion": "good"}], suffix)
    assert "prompt is used as text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "roles", "expected"),
    [
        ({"instruction": "why", "instances": [{"output": "good"}, {"output": "so"}]}, None, ["good", "so"]),
        ({"prompt": "how", "answer": "good", "t": "why"}, {"text": "t"}, ["good"]),
        ({"prompt": "why", "answer": ["good", "fine"]}, None, [""]),
        ({"prompt": "why", "label": False}, None, ["false"]),
    ],
)
def test_other_rows_of_prompts(load, row, roles, expected):
    cases = load("prompts", [row], column_map=roles).cases()
    assert [(case.messages[0]["content"], case.expected) for case in cases] == [("why", each) for each in expected]


def test_a_printed_conversation_keeps_its_texts(load):
    text = "it's {\"a\"} {'b'}\n {c} \\"
    examples = load("examples", [{"messages": [ASK, says("assistant", text)]}], "numpy.csv")
    assert load.shown(examples)[0][1] == text


def test_an_output_may_ask_its_input_again(load):
    examples = load("examples", [{"prompt": [ASK], "completion": [GOOD, ASK, BAD]}])
    assert load.shown(examples) == [("<user>why<assistant>good<user>why<assistant>bad", "goodbad")]
