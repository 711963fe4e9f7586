"""However a dataset is damaged, the result is transformers' loss on what it then says, or a clear refusal."""

import collections
import copy
import json
import math
import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lowprec
from lowprec.testing import tiny_model
from tests.data.chat_styles import call, chat, make_tokenizer, says, tool

RECORDS = [
    {"messages": chat("what is it", "it is this", "and that", "that is you", system="you are it")},
    {"messages": [*chat("how"), says("assistant", "with this", weight=0), *chat("for what", "for you")]},
    {"question": "is this it", "answer": "this is it"},
]
JUNK = [None, math.nan, True, 0, 7, 1.5, "", " ", "é\u2028", "\ud83d", "<|im_end|>", "[", [], {}, [[]], {"a": 1}]


def places(value):
    """Each list or object within `value`, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutated(seed: int) -> bytes:
    rng, records = random.Random(seed), copy.deepcopy(RECORDS)
    kind = rng.choice(["replace", "replace", "remove", "rename", "repeat", "bytes"])
    holder, key = rng.choice(list(places(records)))
    if kind == "replace":
        holder[key] = rng.choice(JUNK)
    elif kind == "remove":
        del holder[key]
    elif kind == "rename" and isinstance(holder, dict):
        holder[rng.choice([key.upper(), f" {key}", f"{key}x"])] = holder.pop(key)
    elif kind == "repeat" and isinstance(holder, list):
        holder.insert(rng.randrange(len(holder)), holder[key])
    data = "".join(json.dumps(record) + "\n" for record in records).encode()
    if kind == "bytes":
        at = rng.randrange(len(data))
        return data[:at] + rng.choice([b"", b"\xff", b"\0", b'"', b"\n", b"x"]) + data[at + rng.choice([0, 1, 999]) :]
    return data


def conversations(data: bytes):
    """A second, naive reading of a file, as docs/data.md describes it."""

    def tidy(fields):
        return {key.strip().lower(): value for key, value in fields.items()}

    def text(value):
        is_empty = value is None or value != value or value == []
        return "" if is_empty else value if isinstance(value, str) else json.dumps(value)

    for record in (tidy(json.loads(line)) for line in data.split(b"\n") if line.strip()):
        turns = record["messages"] if "messages" in record else chat(record["question"], record["answer"])
        turns = [turn | {"content": text(turn["content"])} for turn in map(tidy, turns if text(turns) else [])]
        questions = [turn["content"].strip() for turn in turns if turn["role"] == "user"]
        if any(questions) or not questions:
            yield turns


def transformers_loss(model, tokenizer, data: bytes) -> float:
    total = count = 0
    for turns in conversations(data):
        ids, labels = [], []
        for turn in turns:
            header = tokenizer.encode(f"<|im_start|>{turn['role']}\n")
            body, newline = tokenizer.encode(f"{turn['content']}<|im_end|>"), tokenizer.encode("\n")
            is_trained = turn["role"] == "assistant" and turn["content"].strip() and turn.get("weight") != 0
            ids += header + body + newline
            labels += [-100] * len(header) + (body if is_trained else [-100] * len(body)) + [-100]
        if trained := sum(label != -100 for label in labels):
            total += trained * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
            count += trained
    return total / count


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 150), marks=pytest.mark.slow)], ids=str)
def test_a_mutated_dataset_gives_the_loss_of_transformers_or_a_clear_refusal(seeds, tmp_path):
    folder, path = tiny_model(tmp_path / "model"), tmp_path / "data.jsonl"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    outcomes = collections.Counter()
    for seed in seeds:
        path.write_bytes(data := mutated(seed))
        try:
            report = lowprec.run("evaluate", None, [f"model={folder}", f"dataset.source={path}", "dtype=fp32"])
        except lowprec.ConfigError as error:
            assert "data.jsonl" in str(error) and "\n" not in str(error), seed
            outcomes["refused"] += 1
        else:
            assert report["loss"] == pytest.approx(transformers_loss(model, tokenizer, data), rel=1e-5), (seed, data)
            outcomes["scored"] += 1
    assert min(outcomes["refused"], outcomes["scored"]) > len(seeds) // 5


RICH = [
    {
        "messages": [
            says("user", [{"type": "text", "text": "Q"}], name="Zoe"),
            says("assistant", "", tool_calls=[call("1", "add", a=1)], reasoning_content="T"),
            says("tool", "2", tool_call_id="1"),
            says("assistant", "A", loss=True),
        ],
        "tools": [tool("add", "Sums", "a")],
    },
    {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["q", "a"]], "label": "x"},
    {"instruction": "Q", "instances": [{"input": "I", "output": "A"}]},
    {"messages": chat("Q", "A"), "chosen": chat("Q", "A"), "rejected": "B"},
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": '{"name": "add"}'}]},
    {"text": "Words", "category": "noun"},
]


@pytest.mark.slow
@pytest.mark.parametrize("record", RICH, ids=lambda record: "+".join(record))
def test_junk_in_any_place_of_a_record_is_read_or_refused_with_its_line(record, load):
    tokenizer, record = make_tokenizer(), copy.deepcopy(record)
    load(tokenizer, record)
    for holder, key in list(places(record)):
        own = holder[key]
        for holder[key] in JUNK:
            try:
                assert load(tokenizer, record).trained.all()
            except lowprec.ConfigError as error:
                assert "data.jsonl, line 1" in str(error) or "gives no examples" in str(error), record
        holder[key] = own
