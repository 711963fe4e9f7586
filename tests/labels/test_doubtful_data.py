"""Data from which a classifier, or its calibration, would mislead."""

import json

import numpy as np
import pytest

import lowprec
from lowprec.cli.runner import prepare
from lowprec.labels.calibration import Calibration
from lowprec.training.auto_model import CAUSAL_LM, ENGLISH_ENCODER, MULTILINGUAL_ENCODER

TEAMS = [*"abcdefg", "Office 2019"]


@pytest.mark.parametrize(
    ("rows", "model"),
    [
        ([{"input": f"Sort {n} 1 2 for me", "output": json.dumps([1, 2, n % 3 + 1])} for n in range(30)], CAUSAL_LM),
        ([{"text": f"Who is the {n}th?", "label": f"p{n}@example.com"} for n in range(20)], CAUSAL_LM),
        ([{"text": f"What is {n}?", "label": f"It is the number {n}."} for n in range(20)], CAUSAL_LM),
        ([{"text": f"What is {n}?", "label": json.dumps({"odd": n % 2})} for n in range(20)], CAUSAL_LM),
        ([{"input": f"Fix my {n}", "output": TEAMS[n % 8] if n else "rare"} for n in range(50)], ENGLISH_ENCODER),
        (
            [
                {"text": f"{text} {n}", "label": n % 2}
                for n in range(9)
                for text in ("where is my card", "kartu saya hilang")
            ],
            MULTILINGUAL_ENCODER,
        ),
    ],
)
def test_auto_takes_the_model_that_can_learn_the_answers(rows, model, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert prepare("finetune", "task", [f"dataset.source={tmp_path / 'a.jsonl'}"]).cfg.model == model


def test_a_few_lucky_answers_set_no_threshold():
    logits = np.stack([np.linspace(5, 0.1, 40), np.zeros(40)], 1)
    are_right = (np.arange(40) < 5) | (np.arange(40) % 2 == 0)
    assert Calibration.fit(logits, np.stack([are_right, ~are_right], 1)).threshold() == 1


def test_a_further_run_keeps_what_its_rows_cannot_replace(tmp_path):
    def train(model, name, rows, **more):
        settings = {"model": model, "dataset.source": rows, "output_dir": tmp_path / name, "max_steps": 1, "folds": 2}
        lowprec.run("finetune", "task", settings | more)
        return json.loads((tmp_path / name / "lowprec_training.json").read_bytes())["calibration"]

    base, rows = (
        lowprec.testing.tiny_encoder(tmp_path / "base"),
        [{"text": f"t {n}", "label": "ab"[n % 2]} for n in range(12)],
    )
    first = train(base, "first", rows)
    assert train(tmp_path / "first", "second", [{"text": f"new {n}", "label": "c"} for n in range(6)]) == first
    with pytest.raises(lowprec.ConfigError, match="would lose 'a'"):
        train(tmp_path / "first", "several", [{"text": f"new {n}", "label": ["b", "c"]} for n in range(6)])
    with pytest.raises(lowprec.ConfigError, match="label_separator"):
        train(base, "joined", [*rows, {"text": "both", "label": "a; b"}])
    assert train(base, "overlapping", rows, folds=0, **{"dataset_val.source": rows}) is None
