"""Answers that are JSON are trained in one form, and checked against a schema first."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowprec import ConfigError
from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from tests.data.chat_styles import make_tokenizer, write_jsonl

TOKENIZER = make_tokenizer()
SCHEMA = {
    "type": "object",
    "properties": {"time": {"type": "string"}, "people": {"type": "integer"}},
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    def trained(answers, **options):
        rows = ({"input": f"q{number}", "output": answer} for number, answer in enumerate(answers))
        source = write_jsonl(tmp_path_factory.mktemp("json") / "a.jsonl", *rows)
        examples = load_examples(DatasetConfig(source), TOKENIZER, **options)
        return [TOKENIZER.decode(each.labels[each.labels >= 0][:-1]) for each in examples]

    return trained


@given(st.lists(st.permutations(["a", "b", "ö"]), min_size=2, max_size=6), st.sampled_from([None, 2]))
def test_every_spelling_of_a_value_is_trained_as_one(trained, orders, indent):
    texts = trained([json.dumps({key: [{"x": "Malmö"}] for key in order}, indent=indent) for order in orders])
    assert len(set(texts)) == 1 and texts[0] == json.dumps(json.loads(texts[0]), ensure_ascii=False)
    assert json.loads(texts[0]) == {key: [{"x": "Malmö"}] for key in orders[0]}


def test_an_order_that_the_data_keeps_is_kept_and_so_is_a_numbers_spelling(trained):
    answers = ['{"answer": 1.50}', '{"why": "x"}', '<think>{a</think>\n{"why": "x", "answer": 1e3}']
    texts = trained(answers)
    assert texts[:2] == answers[:2] and texts[2].endswith(answers[2])


def test_a_schema_gives_the_order(trained):
    assert trained(['{"people":2,"time":"7"}'], schema=SCHEMA) == ['{"time": "7", "people": 2}']


def test_json_among_other_answers_is_left_as_it_was_written(trained):
    answers = ['{\n  "a": 1\n}', "Hello", "[sic] he said"]
    assert trained(answers) == trained(answers, earlier_schema=SCHEMA) == answers


@pytest.mark.parametrize("bad", ['{"people": "two"}', '{"city": "Oslo"}', "two people", '{"time": "7", "time": "8"}'])
def test_an_answer_that_breaks_the_schema_is_refused_with_its_row(bad, trained):
    with pytest.raises(ConfigError, match=r"a\.jsonl, line 2: the answer"):
        trained(['{"people": 2}', bad], schema=SCHEMA)
