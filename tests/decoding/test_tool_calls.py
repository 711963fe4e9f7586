"""Whatever calls a real chat template writes are read back."""

import dataclasses
import json

import pytest
import torch

from lowprec.chat.messages import Conversation
from lowprec.chat.prompts import Prompt
from lowprec.chat.reasoning import reasoning_marks
from lowprec.chat.stop_tokens import stop_tokens
from lowprec.chat.templates import ChatFormat
from lowprec.chat.tool_calls import as_call, call_form
from lowprec.decoding.answers import AnswerForm
from lowprec.decoding.constraints import Grammar
from lowprec.decoding.sampling import Sampling
from tests.data import real_templates

PROPERTIES = {"zip": {"type": "string", "description": "a"}, "days": {"type": "integer", "description": "a"}}
FUNCTION = {"name": "get_weather", "description": "a", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLS = [
    as_call("get_weather", {"zip": "12345", "days": 3, "more": [1.5, {"on": True}], "note": "a (b), {c}: é"}),
    as_call("get.time", {}),
]
QUICK = ("qwen3", "llama3_1", "gemma4_v2", "qwen3_5_nothink", "lfm2_2_5", "mistral_large_4", "phi3")


def read_back(tokenizer, text):
    """The answer that is made of a model's writing `text`, and what was streamed on the way."""
    ends = stop_tokens(tokenizer, None)
    form, prompt = AnswerForm(tokenizer, ends), Prompt([1], TOOLS, may_call=True)
    [request], streamed = form.requests(prompt, Sampling()), ""
    for token in tokenizer.encode(text, add_special_tokens=False):
        if token in ends:
            break
        request.text.add(token)
        streamed += request.text.take()
    request.text.end()
    return form.answer(prompt, request), streamed


# Inkling's template ends the turn before its call. Those for training write calls as their namesakes do.
OTHERS = [name for name in real_templates.NAMES if "inkling" not in name and "training" not in name]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in OTHERS]
)
def test_calls_come_back_as_they_were_trained(name):
    tokenizer = real_templates.tokenizer_for(name)
    for calls in (CALLS[:1], CALLS[1:], CALLS):
        numbered = [call | {"id": f"abcdefgh{number}"} for number, call in enumerate(calls)]
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": numbered}]
        rendered = ChatFormat(tokenizer, None).transcript(Conversation(messages, TOOLS), name)
        answer, streamed = read_back(tokenizer, rendered.text[slice(*rendered.spans[0])])
        # Some templates end the turn after each call.
        assert answer.tool_calls in (calls, calls[:1] if name.startswith(("llama3_", "gptoss", "muse")) else calls)
        assert not answer.content.rpartition("</think>")[2].strip() and answer.content.startswith(streamed)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "48213", "48213"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"type": ["string", "number"]}, "48213", 48213),
        ({"type": "string"}, '"a"', '"a"'),
    ],
)
def test_a_tagged_argument_takes_the_type_that_its_schema_allows(schema, written, value):
    tokenizer = real_templates.tokenizer_for("qwen3_5_nothink")
    parameters = {"properties": {"zip": schema}, "$defs": {"code": {"enum": ["1", "2"]}}}
    text = f"<tool_call>\n<function=f>\n<parameter=zip>\n{written}\n</parameter>\n</function>\n</tool_call>"
    form = call_form(tokenizer, stop_tokens(tokenizer, None))
    assert form.parse(text, [{"name": "f", "parameters": parameters}])[1] == [as_call("f", {"zip": value})]


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        ('Let me see.\n<tool_call>{"name":"a", "arguments": {}}</tool_call>', "Let me see.", 1),
        ('<tool_call>\n{"name": "a", "arguments": {"zip": "1', None, 0),
        ('<tool_call>\n{"name": "a", "arguments": {"zip": NaN}}', None, 0),
        ("No call, but a < b.", None, 0),
    ],
)
def test_text_beside_a_call_and_a_broken_call_stay_text(text, content, count):
    answer, streamed = read_back(real_templates.tokenizer_for("qwen3"), text)
    assert (answer.content, len(answer.tool_calls)) == (content or text, count) and answer.content.startswith(streamed)


def passes(form, prompt, text):
    """The answer of a model that writes `text`, if the grammar lets every token of it through."""
    [request] = form.requests(prompt, Sampling())
    for token in [*form.tokenizer.encode(text, add_special_tokens=False), form.end_tokens[0]]:
        logits = torch.zeros(len(form.tokenizer)).index_fill_(0, torch.tensor(token), 1)
        request.mask.apply(logits)
        if not logits[token].isfinite():
            return None
        if token in form.end_tokens:
            break
        is_complete = request.mask.advance(token)
        request.text.add(token)
        if is_complete:
            break
    request.text.end()
    return form.answer(prompt, request)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in OTHERS]
)
def test_with_tools_and_a_schema_an_answer_is_a_call_or_a_value(name):
    tokenizer, call = real_templates.tokenizer_for(name), as_call("get_weather", {"zip": "12345", "days": 3})
    schema = {"type": "object", "properties": {"name": {"type": "string"}, "nick": {}}, "required": ["name"]}
    conversation = Conversation([{"role": "user", "content": "Hi"}], TOOLS)
    chat, ends = ChatFormat(tokenizer, None), stop_tokens(tokenizer, None)
    prompt = Prompt([1], TOOLS, may_call=True, reasoning=reasoning_marks(tokenizer).after(chat.prompt(conversation)))
    conversation.messages.append({"role": "assistant", "content": "", "tool_calls": [call | {"id": "abcdefgh0"}]})
    rendered = chat.transcript(conversation, name)
    grammar = Grammar.of_schema_or_calls(schema, {"get_weather": FUNCTION}, call_form(tokenizer, ends), tokenizer, ends)
    form = AnswerForm(tokenizer, ends, grammar=grammar)

    written = rendered.text[slice(*rendered.spans[0])]
    if prompt.reasoning.is_open and prompt.reasoning.closing not in written:
        written = prompt.reasoning.closing + written
    assert passes(form, prompt, written).tool_calls == [call]
    after_reasoning = dataclasses.replace(prompt, reasoning=None)
    for value in ({"name": "get_weather"}, {"nick": 1, "name": "a"}):
        answer = passes(form, after_reasoning, json.dumps(value))
        assert (json.loads(answer.content), answer.tool_calls) == (value, [])
    assert passes(form, after_reasoning, "Sunny.") is None
