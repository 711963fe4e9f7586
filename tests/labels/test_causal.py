"""The confidence of a causal LM that has learned labels."""

import csv
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lowprec
from lowprec.testing import tiny_model
from tests.labels.conftest import run_task, tickets, write

TOPICS = {"x1": "zzz", "x2": "qqq", "y": "777"}  # each character is a token


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    root, rows = tmp_path_factory.mktemp("causal"), tickets(topics=TOPICS)
    rows += [{"text": f"zzz zzz {number}", "label": "y" if number == 0 else "x1"} for number in range(6)]
    settings = {"val_fraction": 0.25, "epochs": 6, "optimizer.lr": 3e-3, "dtype": "fp32", "patience": None}
    return root / "run", run_task(tiny_model(root / "lm"), write(root / "a.csv", rows), root / "run", **settings)


def test_the_report_is_that_of_a_classifier(tuned):
    folder, report = tuned
    assert report["baselines"].keys() == {"majority", "tfidf"} and report["by_label"].keys() == TOPICS.keys()
    lines = [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]
    assert report["coverage"] == sum(line["confidence"] >= report["threshold"] for line in lines) / len(lines)
    answer = lowprec.load(folder, dtype="fp32").chat(lines[0]["prompt"])
    assert answer.confidence == pytest.approx(lines[0]["confidence"], abs=1e-3)
    assert answer.needs_review == (answer.confidence < report["threshold"])
    suspects = [row["text"] for row in csv.DictReader((folder / "suspects.csv").open())]
    assert "zzz zzz 0" in [*suspects[:1], *(line["prompt"] for line in lines)]


def test_the_probabilities_are_those_of_transformers(tuned):
    folder, _ = tuned
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "zqz"}], add_generation_prompt=True)["input_ids"]

    def chance(before, token, rival):
        logits = model(torch.tensor([ids + tokenizer.encode(before)])).logits[0, -1]
        return logits[tokenizer.convert_tokens_to_ids([token, rival])].softmax(0)[0].item()

    x, one = chance("", "x", "y"), chance("x", "1", "2")
    [answer] = lowprec.load(folder, dtype="fp32").classify(["zqz"])
    shares = [x * one, x * (1 - one), 1 - x] if answer.text != "y" else [x / 2, x / 2, 1 - x]
    temperature = json.loads((folder / "lowprec_training.json").read_text())["calibration"]["temperature"]
    expected = (torch.tensor(shares).log() / temperature).softmax(0).tolist()
    assert list(answer.probabilities.values()) == pytest.approx(expected, abs=0.015)
    assert lowprec.load(folder).chat("zqz", choices="any", max_new_tokens=2).confidence is None
