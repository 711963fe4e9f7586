"""Functions as people write them for TRL, and with process pools."""

import multiprocessing

import pytest

from lowprec import ConfigError, RunError
from lowprec.data.cases import Case
from lowprec.decoding.answers import Answer
from lowprec.scoring.metrics import load_metrics

POOLED = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

def helper(text):
    return len(text)

def first(completion, record):
    with ProcessPoolExecutor(1, multiprocessing.get_context(record["start"])) as pool:
        return pool.submit(helper, completion).result()

second = first
"""
AS_IN_TRL = """
def text(prompts, completions, answer, **columns):
    return [None if a is None else p + c == a for p, c, a in zip(prompts, completions, answer)]

async def chat(completions, **columns):
    return [len(c[0]["content"]) + len(p) for c, p in zip(completions, columns["prompts"])]

def short(completions):
    return [1]
"""
QUESTION = [{"role": "user", "content": "q"}]


def case(**record):
    return Case(QUESTION, [], "", [], record, "row 1")


@pytest.mark.parametrize(("file", "start"), [("pooled_reward", "spawn"), ("math", "fork")])
def test_a_function_may_send_its_helper_to_a_process_pool(file, start, tmp_path):
    if start not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {start}")
    (path := tmp_path / f"{file}.py").write_text(POOLED)
    first, _ = load_metrics([f"{path}:first", f"{path}:second"])
    assert first(Answer("abc", "abc"), case(start=start)) == 3


def test_trls_form(tmp_path):
    (path := tmp_path / "as_in_trl.py").write_text(AS_IN_TRL)
    text, chat, short = load_metrics([f"{path}:{name}" for name in ("text", "chat", "short")])
    answers = [Answer("ab", "ab")] * 3
    assert text.of_step(answers, [case(answer="qab"), case(answer="x"), case()]) == [1, 0, 0]
    assert text(answers[0], case(answer="qab")) == 1
    assert chat.of_step(answers, [case(prompt=QUESTION)] * 3) == [3, 3, 3]
    with pytest.raises(RunError, match="for 3 answer"):
        short.of_step(answers, [case()] * 3)
    with pytest.raises(ConfigError, match="takes answer, which is no column"):
        text.trl_function.check(["solution"])
