"""OpenAI's own client gets what `lowprec.load` and transformers give."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest
import torch

import lowprec
from lowprec.chat.prompts import prompt_ids
from lowprec.decoding.backends import as_backend
from lowprec.models.load import load_model
from lowprec.serving.logprobs import LogprobWriter
from tests import tiny_models
from tests.decoding.test_answers import CHOICES, SCHEMA
from tests.serving.conftest import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as OpenAI's client calls /v1/completions

TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "a", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now", "description": "a"}},
]


def asking(text):
    return {"model": "tiny", "messages": [{"role": "user", "content": text}]}


@pytest.fixture(scope="module")
def alone(source):
    return lowprec.load(source.name, device="cpu", dtype="fp16")


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


def test_a_chat_is_the_same_whole_or_streamed(client, source, alone):
    keys = {"temperature": 1.0, "seed": 5, "n": 2}
    expected = alone.chat("what is it", max_new_tokens=9, **keys)
    request = asking("what is it") | keys | {"max_completion_tokens": 9, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    assert [choice.message.content for choice in whole.choices] == expected
    assert whole.usage.prompt_tokens == len(prompt_ids(source.tokenizer, "what is it"))
    assert whole.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in whole.choices)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        assert sum(event.type == "content.delta" for event in stream) > 4
        streamed = stream.current_completion_snapshot
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (theirs.message.content, theirs.finish_reason)
        assert ours.logprobs.content == theirs.logprobs.content
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_each_of_many_clients_gets_the_answer_that_it_would_alone(client, alone):
    def ask(number):
        keys = {"temperature": number % 2, "seed": number, "max_tokens": 3 + number}
        return client.chat.completions.create(**asking("the " * number + "and"), **keys).choices[0].message.content

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(ask, range(16)))
    keys = [{"temperature": number % 2, "seed": number, "max_new_tokens": 3 + number} for number in range(16)]
    assert answers == [alone.chat("the " * number + "and", **keys[number]) for number in range(16)]


def test_requests_without_a_seed_differ(client):
    replies = [client.chat.completions.create(**asking("the"), temperature=1.5) for _ in range(2)]
    assert replies[0].choices[0].message.content != replies[1].choices[0].message.content


def test_echoed_logprobs_are_those_of_transformers(client, source):
    prompts = [list(range(30, 110)), [50, 60, 70]]
    reply = client.completions.create(model="tiny", prompt=prompts, echo=True, logprobs=1, max_tokens=1)
    reference = load_model(source, "cpu", torch.float32)
    for ids, choice in zip(prompts, reply.choices, strict=True):
        expected = reference(torch.tensor([ids])).logits[0].log_softmax(-1).detach()
        first, *rated, written = choice.logprobs.token_logprobs
        assert first is None and rated == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=0.03)
        assert [written] == list(choice.logprobs.top_logprobs[-1].values())
        assert choice.text.startswith(source.tokenizer.decode(ids))


def test_a_prompt_can_be_rated_with_nothing_written(client, source):
    ids = source.tokenizer.encode("the é is", add_special_tokens=False)
    reply = client.completions.create(model="tiny", prompt=ids, echo=True, logprobs=0, max_tokens=0)
    [choice] = reply.choices
    assert (choice.text, reply.usage.completion_tokens, len(choice.logprobs.tokens)) == ("the é is", 0, len(ids))
    assert choice.text[choice.logprobs.text_offset[-1] :] == choice.logprobs.tokens[-1] == " is"


def test_a_completion_streams_and_ends_at_a_stop_text(client, alone):
    text = alone.chat("the and", chat=False, max_new_tokens=12, temperature=1.0)
    request = {"model": "tiny", "prompt": "the and", "temperature": 1, "seed": 0, "stop": text[6:8], "echo": True}
    chunks = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == "the and" + text.partition(text[6:8])[0]
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


@pytest.mark.parametrize("arch", ["llama", "mistral"])
def test_the_bytes_of_tokens_add_up_to_their_text(arch):
    tokenizer = tiny_models.tokenizer_for(arch)
    rated = [((token, -1.0, []), 0, "", False) for token in tokenizer.encode("the é🙂 is", add_special_tokens=False)]
    content = LogprobWriter(tokenizer).for_chat(rated)
    assert b"".join(bytes(entry["bytes"]) for entry in content).decode().strip() == "the é🙂 is"


def test_answers_keep_to_a_response_format_or_to_choices(client):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    request = asking("is it") | {"temperature": 1, "seed": 0, "max_tokens": 200}
    parsed = client.chat.completions.parse(**request, response_format=Verdict).choices[0].message.parsed
    assert isinstance(parsed, Verdict)
    anything = client.chat.completions.create(**request, response_format={"type": "json_object"})
    assert anything.choices[0].message.content.startswith("{")
    chosen = client.chat.completions.create(**request, n=5, extra_body={"choices": CHOICES}).choices
    assert all(choice.message.content in CHOICES and choice.finish_reason == "stop" for choice in chosen)


def test_the_servers_keys_are_defaults_that_a_request_replaces(source):
    with serving(source, choices=["yes"], system="you are") as client:
        reply = client.chat.completions.create(**asking("is it"))
        own = client.chat.completions.create(**asking("is it"), extra_body={"choices": ["no"]})
        free = client.chat.completions.create(**asking("is it"), response_format={"type": "text"})
    assert [each.choices[0].message.content for each in (reply, own)] == ["yes", "no"]
    assert free.choices[0].finish_reason == "length"
    assert reply.usage.prompt_tokens == len(prompt_ids(source.tokenizer, "is it", "you are"))


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "add"}}])
def test_a_call_that_is_demanded_fits_its_tool(choice, client):
    request = asking("add it") | {"tools": TOOLS, "tool_choice": choice, "temperature": 5, "seed": 1, "n": 8}
    names = set()
    for each in client.chat.completions.create(**request, max_tokens=200).choices:
        [call] = each.message.tool_calls
        names.add(call.function.name)
        jsonschema.validate(
            json.loads(call.function.arguments), SCHEMA if call.function.name == "add" else {"const": {}}
        )
        assert (each.finish_reason, each.message.content) == ("tool_calls", None)
    assert names == ({"add", "now"} if choice == "required" else {"add"})


def reciting(source, text):
    """A backend that answers every chat with `text`."""
    backend = as_backend(load_model(source, "cpu", torch.float32))
    answer = [*source.tokenizer.encode(text, add_special_tokens=False), source.tokenizer.eos_token_id]

    def compute(work, last):
        said = [max(n for n in range(len(answer)) if ids[len(ids) - n :] == answer[:n]) for _, ids, _ in work]
        return torch.nn.functional.one_hot(torch.tensor([answer[n] for n in said]), len(source.tokenizer)).float()

    backend._compute = compute
    return backend


def test_the_models_own_calls_are_parsed_and_their_results_taken_back(source):
    call = '<tool_call>\n{"name": "add", "arguments": {"name": "é"}}\n</tool_call>'
    request = asking("add it") | {"tools": TOOLS, "max_tokens": 300}
    with serving(source, reciting(source, f"Wait.\n{call}\n{call}")) as client:
        whole = client.chat.completions.create(**request)
        with client.chat.completions.stream(**request) as stream:
            streamed = stream.until_done().current_completion_snapshot
        for [choice] in (whole.choices, streamed.choices):
            assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls")
            assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"name": "é"}] * 2
        message = whole.choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": "7"} for call in message.tool_calls]
        later = request | {"messages": [*request["messages"], message, *results]}
        again = client.chat.completions.create(**later, parallel_tool_calls=False)
        assert len(again.choices[0].message.tool_calls) == 1 and again.usage.prompt_tokens > whole.usage.total_tokens
        assert client.chat.completions.create(**request, tool_choice="none").choices[0].message.tool_calls is None
