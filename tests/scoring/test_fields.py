import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

import lowprec
from lowprec.decoding.decoder import Decoder
from lowprec.scoring.fields import counts_by_field, field_f1

KEYS = ("a", "b")
OBJECTS = st.fixed_dictionaries(dict.fromkeys(KEYS, st.sampled_from([None, "x", "y"])))


@given(st.lists(st.tuples(OBJECTS, OBJECTS), min_size=1))
def test_each_field_is_scored_as_scikit_learn_scores_its_values(pairs):
    counts = counts_by_field([(json.dumps(expected), json.dumps(answer)) for expected, answer in pairs])
    for key, ours in counts.items():
        sides = [[str(pair[side][key]) for pair in pairs] for side in (0, 1)]
        theirs = precision_recall_fscore_support(*sides, labels=["x", "y"], average="micro", zero_division=0)
        assert (ours.precision, ours.recall, ours.f1) == pytest.approx(theirs[:3])


@pytest.mark.parametrize(
    ("expected", "answer", "score"),
    [
        ('{"a": {"b": 1}, "c": [1, 2]}', '{"c": [2, 1.0], "a": {"b": 1}, "d": ""}', 1),
        ('{"a": 1}', '{"a": true}', 0),
        ("{}", "no JSON", 0),
        ('[{"n": 1, "k": "x"}, {"n": 2, "k": "y"}]', '[{"n": 2, "k": "x"}, {"n": 1, "k": "y"}]', 0),
    ],
)
def test_nested_values(expected, answer, score):
    assert field_f1([(expected, answer)]) == score


def test_an_interrupted_evaluation_resumes_and_keeps_each_rows_columns(tmp_path, monkeypatch):
    rows = [{"ID": f"00{n}", "Prompt": f"q{n}", "answer": json.dumps({"n": n}), "expected": "x"} for n in range(4)]
    settings = {"model": lowprec.testing.tiny_model(tmp_path / "m"), "dataset.source": rows, "metric": "field_f1"}
    whole = lowprec.run("evaluate", None, settings | {"output_dir": tmp_path / "whole"})
    asked, answers = [], Decoder.answers_as_finished

    def interrupted(decoder, prompts, size):
        asked.append(len(prompts))
        for count, item in enumerate(answers(decoder, prompts, size)):
            if count == 3:
                raise KeyboardInterrupt
            yield item

    monkeypatch.setattr(Decoder, "answers_as_finished", interrupted)
    settings |= {"output_dir": tmp_path / "parts", "resume_from_checkpoint": True}
    with pytest.raises(KeyboardInterrupt):
        lowprec.run("evaluate", None, settings)
    assert lowprec.run("evaluate", None, settings) == whole and asked == [4, 1]
    [text] = {(tmp_path / name / "predictions.jsonl").read_text() for name in ("whole", "parts")}
    assert json.loads(text.splitlines()[0]).items() >= {"ID": "000", "input_expected": "x", "prompt": "q0"}.items()
    assert whole["by_field"]["n"]["count"] == 4 and "By field" in (tmp_path / "whole" / "report.html").read_text()
