"""Reasoning is parsed apart from the answer, and a constraint waits for its end, whatever the template's marks."""

import pytest

from lowprec.chat.messages import Conversation, spell_reasoning
from lowprec.chat.reasoning import thinks
from lowprec.chat.stop_tokens import stop_tokens
from lowprec.chat.templates import ChatFormat
from lowprec.training_info.prompter import Prompter
from tests.data import real_templates
from tests.data.chat_styles import says
from tests.decoding.scripted import scripted_answer

QUICK = ("qwen3", "qwen3_5_think", "gemma4_v2", "gptoss", "glm4moe", "deepseek_r1_distill", "smollm2")
# Inkling ends a turn between its reasoning and its answer. These two of DeepSeek's have no way to ask for reasoning.
ODD = ("inkling", "inkling_training", "deepseekv3_v5_training", "deepseekv3_v6_training")
NAMES = [name for name in real_templates.NAMES if name not in ODD]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in NAMES]
)
@pytest.mark.parametrize("thought", ["hmm, no", ""])
def test_the_answer_comes_back_as_it_was_trained(name, thought):
    tokenizer = real_templates.tokenizer_for(name)
    chat = ChatFormat(tokenizer, None, learns_answers=True)
    answer = says("assistant", "yes") | (spell_reasoning(thought) if thought else {})
    rendered = chat.transcript(Conversation([says("user", "Is it?"), answer]), name)
    tokenizer.chat_template = chat.template
    written = rendered.text[slice(*rendered.spans[0])]
    for end in tokenizer.convert_ids_to_tokens(stop_tokens(tokenizer, None)):
        written = written.partition(end)[0]
    prompt = Prompter(tokenizer).of("Is it?")
    free, held = (scripted_answer(tokenizer, prompt, written, **keys) for keys in ({}, {"choices": ["no", "yes"]}))
    assert (free.text.strip(), free.reasoning) == (held.text, held.reasoning) == ("yes", thought)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v2", "gemma4_v10"])
@pytest.mark.parametrize("keys", [{}, {"choices": ["no", "yes"]}])
def test_marks_that_are_special_tokens(name, keys):
    tokenizer = real_templates.tokenizer_for(name)
    prompt = Prompter(tokenizer, template_args={"enable_thinking": True}).of("Is it?")
    answer = scripted_answer(tokenizer, prompt, "<|channel>thought\nhmm\n<channel|>yes", **keys)
    assert (answer.text, answer.reasoning) == ("yes", "hmm")


def test_a_stop_text_is_not_looked_for_in_reasoning_and_a_metric_can_still_see_the_marks():
    tokenizer = real_templates.tokenizer_for("qwen3")
    answer = scripted_answer(tokenizer, Prompter(tokenizer).of("Q"), "<think>\na. b\n</think>\n\nc. d", stop=".")
    assert (answer.reasoning, answer.text, answer.before_text) == ("a. b", "c", "<think>\na. b\n</think>\n\n")


@pytest.mark.parametrize("written", [" <", "<thinker> x", "\n", "a <think>b</think>"])
def test_what_only_looks_like_reasoning_is_the_answer(written):
    tokenizer = real_templates.tokenizer_for("smollm2")
    assert scripted_answer(tokenizer, Prompter(tokenizer).of("Q"), written).text == written


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("qwen3", {}, True),
        ("qwen3", {"enable_thinking": False}, False),
        ("deepseek_r1_distill", {}, True),
        ("gemma4_v2", {}, False),
        ("gemma4_v2", {"enable_thinking": True}, True),
        ("smollm2", {}, False),
    ],
)
def test_whether_a_model_is_asked_to_think(name, arguments, expected):
    assert thinks(real_templates.tokenizer_for(name), arguments) == expected
