"""Every kind of conversation, under every chat template that trl ships. The slow test prints the counts."""

import collections
import json
import re

import pytest
from transformers import PreTrainedTokenizerFast

from lowprec.chat.prompts import prompt_ids
from lowprec.chat.stop_tokens import stop_tokens
from lowprec.export.modelfile import write_modelfile
from tests.data.chat_styles import trained_texts
from tests.data.real_templates import CASES, NAMES, tokenizer_for

pytestmark = pytest.mark.skipif(not NAMES, reason="trl is not installed")

FAMILIES = ("deepseekv3", "gemma3", "glm4moe", "gptoss", "llama3_2", "qwen3")
# What a template may leave out, in the two cases that have such a piece, and how the summary must then say so.
EXCUSES = {
    ("earlier reasoning", "LEARN_thought"): "leaves out the reasoning of an earlier answer",
    ("earlier reasoning", "prompt"): "writes the earlier turns differently when it asks",
    ("everything", "LEARN_aside"): "leaves out the text beside a tool call",
}


def faults_of(example, tokenizer: PreTrainedTokenizerFast, record) -> set[str]:
    """What is wrong with an example, judged from its tokens alone."""
    messages, ids = record["messages"], example.input_ids.tolist()
    text, answers = tokenizer.decode(ids), trained_texts(example, tokenizer)
    trained = "".join(answers)
    faults = {word for word in re.findall(r"LEARN_\w+", json.dumps(record)) if word not in trained}
    faults |= {word for word in re.findall(r"SAID_\w+", json.dumps(record)) if word not in text or word in trained}
    if not all(answer.rstrip().endswith(tuple(tokenizer.get_added_vocab())) for answer in answers):
        faults.add("end")
    # The last answer is trained from just where generation would take over.
    prompt = prompt_ids(tokenizer, messages[:-1], tools=record.get("tools"))
    if ids[: len(prompt)] != prompt:
        faults.add("prompt")
    elif not tokenizer.decode(ids[len(prompt) :]).startswith(answers[-1]):
        faults.add("start")
    return faults


def outcomes(name, load, capsys, tmp_path):
    """For each case, "whole" or what the summary named as lost. Anything else fails."""
    tokenizer, found = tokenizer_for(name), {}
    own = tokenizer.chat_template
    for case, record in CASES.items():
        tokenizer.chat_template = own
        (example,) = load(tokenizer, record)
        named = re.findall(r"In 1 record\(s\), the chat template (.*)", capsys.readouterr().err)
        faults = faults_of(example, tokenizer, record)
        assert len(named) == len(faults), f"{name}, {case}: {faults} against {named}"
        for fault in faults:
            assert any(line.startswith(EXCUSES[case, fault]) for line in named), f"{name}, {case}: {fault} is silent"
        found[case] = " and ".join(sorted(faults)) or "whole"
    # The template now holds most of the amendments, and must still export.
    modelfile = write_modelfile(tmp_path, tokenizer, stop_tokens(tokenizer, None), None).read_text()
    said = capsys.readouterr().err
    found["Modelfile"] = "tools" if ".ToolCalls" in modelfile else "chat" if "TEMPLATE" in modelfile else "none"
    assert found["Modelfile"] == "tools" or "Modelfile" in said, f"{name}: the Modelfile lacks tools, silently"
    return found


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_all_of_each_conversation(name, load, capsys, tmp_path):
    found = outcomes(name, load, capsys, tmp_path)
    assert {case for case in CASES if found[case] != "whole"} <= {"earlier reasoning", "everything"}


@pytest.mark.slow
def test_no_template_is_refused_or_loses_anything_silently(load, capsys, tmp_path):
    counts = collections.Counter()
    for name in NAMES:
        counts.update(outcomes(name, load, capsys, tmp_path).items())
    with capsys.disabled():
        print(f"\n{len(NAMES)} templates", *(f"{case}: {count}" for case, count in sorted(counts.items())), sep="\n")
    may_lose = {case for case, _ in EXCUSES}
    assert all(counts[case, "whole"] == len(NAMES) for case in CASES.keys() - may_lose)


@pytest.mark.parametrize(
    ("name", "case", "answers"),
    [
        ("qwen3", "reasoning", ["<think>\nLEARN_thought\n</think>\n\nLEARN_answer<|im_end|>"]),
        ("smollm2", "reasoning_content", ["<think>\nLEARN_thought\n</think>\n\nLEARN_answer<|im_end|>"]),
        ("deepseek_r1_distill", "think tags", ["LEARN_thought\n</think>\n\nLEARN_answer<｜end▁of▁sentence｜>"]),
        (
            "glm4moe",
            "two turns",
            ["\nLEARN_answer<|user|>", "\nLEARN_reply</s>"],
        ),
        (
            "deepseek_r1_distill",
            "call",
            [
                '<tool_call>\n{"name": "get_weather", "arguments": {"city": "LEARN_city"}}\n</tool_call>'
                "<｜end▁of▁sentence｜>"
            ],
        ),
    ],
)
def test_the_trained_text_itself(name, case, answers, load):
    tokenizer = tokenizer_for(name)
    (example,) = load(tokenizer, CASES[case])
    assert trained_texts(example, tokenizer) == answers


def test_a_template_that_has_its_own_form_of_calls_keeps_it(load):
    tokenizer = tokenizer_for("deepseekv3")  # which takes the arguments as text
    (example,) = load(tokenizer, CASES["call"])
    assert '<｜tool▁sep｜>get_weather\n```json\n{"city": "LEARN_city"}' in trained_texts(example, tokenizer)[0]


@pytest.mark.parametrize("name", ["phi3_5", "phi4", "gemma3"])
def test_a_result_goes_into_a_turn_that_the_template_has(name, load):
    tokenizer = tokenizer_for(name)
    (example,) = load(tokenizer, CASES["call and result"])
    before, found, _ = tokenizer.decode(example.input_ids).partition("<tool_response>\nSAID_result1\n</tool_response>")
    assert found and "user" in before[-20:]
