"""Held-out rows are of every label, new to the model, and much the same from one version of a file to the next."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.data.questions import DIGEST, Seen, text_digest
from lowprec.data.splits import held_out_rows
from lowprec.errors import ConfigError
from tests.data.chat_styles import CHATML, make_tokenizer, write_jsonl

TOKENIZER = make_tokenizer(CHATML)
ROWS = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 4)), min_size=10, max_size=120)


def digests(values):
    return np.array([text_digest(str(value)) for value in values], DIGEST)


def held(rows, fraction=0.1, seed=0, seen=None):
    questions, labels = map(digests, zip(*rows, strict=True))
    flags = held_out_rows(questions, labels, fraction, seed, seen or Seen())
    return [row for row, flag in zip(rows, flags, strict=True) if flag]


@settings(derandomize=True, deadline=None, database=None)
@given(ROWS, st.randoms(), st.sets(st.integers(0, 60), max_size=40))
def test_no_question_is_on_both_sides_or_learned_whatever_the_order(rows, random, learned):
    rows += [(100, 0), (101, 0), (102, 1)]
    seen = Seen().after(digests(learned), digests(learned), None)
    chosen = held(rows, 0.2, seen=seen)
    questions = {question for question, _ in chosen}
    assert 0 < len(chosen) < len(rows) and not questions & learned
    assert chosen == [row for row in rows if row[0] in questions]
    assert sorted(held(random.sample(rows, len(rows)), 0.2, seen=seen)) == sorted(chosen)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("frauds", "expected"), [(10, {"ok": 19, "fraud": 1}), (3, {"ok": 20, "fraud": 1})])
def test_a_rare_label_is_on_both_sides(seed, frauds, expected):
    rows = [(n, "fraud" if n < frauds else "ok") for n in range(200)]
    assert Counter(label for _, label in held(rows, seed=seed)) == expected


def test_added_rows_and_corrected_answers_move_few_others():
    rows = [(n, n % 4) for n in range(1000)]
    before = {question for question, _ in held(rows)}
    edited = [(n, (label + (n % 9 == 0)) % 4) for n, label in rows] + [(n, n % 4) for n in range(1000, 1250)]
    assert len(before ^ {question for question, _ in held(edited) if question < 1000}) < 20


def test_a_further_run_keeps_the_earlier_held_out_rows_and_learns_most_new_ones():
    rows = [(n, n % 2) for n in range(250)]
    earlier = [question for question, _ in held(rows[:200])]
    learned = digests(set(range(200)) - set(earlier))
    later = [question for question, _ in held(rows, seed=3, seen=Seen().after(learned, learned, digests(earlier)))]
    assert later[:20] == earlier and len(later) == 25


def test_one_question_cannot_be_split():
    with pytest.raises(ConfigError, match="same question"):
        held([(1, 0), (1, 1), (1, 1)])


@pytest.mark.parametrize(
    ("form", "cells"),
    [("examples", {"answer": "a"}), ("pairs", {"chosen": "a", "rejected": "b"}), ("prompts", {})],
)
def test_case_and_spacing_make_no_new_question_in_any_form(form, cells, tmp_path):
    rows = [{"prompt": text.format(n)} | cells for n in range(10) for text in ("why {}?", " WHY  {} ?", "Why {}?")]
    examples = load_examples(
        DatasetConfig(write_jsonl(tmp_path / "a.jsonl", *rows)), TOKENIZER, keep_cases=True, form=form
    )
    _, validation = examples.split(0.2, 0)
    numbers = Counter(case.messages[-1]["content"].split()[1].strip("?") for case in validation.firsts().cases())
    assert list(numbers.values()) == [3, 3]
