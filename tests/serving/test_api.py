"""What today's clients send is followed, and every reply is valid by the types of OpenAI's own package."""

import json

import openai
import pydantic
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from lowprec.chat.prompts import prompt_ids
from lowprec.decoding.backends import load_for_decoding
from lowprec.models import open_model
from lowprec.testing import tiny_model
from tests.data.chat_styles import QWEN3
from tests.serving.conftest import serving
from tests.serving.test_answers import TOOLS, asking, reciting
from tests.serving.test_guards import CHAT, PLAIN, exchange, send

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as OpenAI's client calls /v1/completions

RESPONSES = "/v1/responses"
FLAT_TOOLS = [{"type": "function"} | tool["function"] for tool in TOOLS]
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


class Verdict(pydantic.BaseModel):
    guilty: bool


def events(client, path, body):
    lines = send(client, path, body | {"stream": True}).getresponse().read().decode().splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def responded(client, **body):
    """The whole response, after checking that the events of its stream build the same."""
    whole = Response.model_validate(exchange(client, RESPONSES, body)[1], strict=False)
    streamed = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_python, events(client, RESPONSES, body)))
    assert [each.sequence_number for each in streamed] == list(range(len(streamed)))
    assert (streamed[0].type, streamed[-1].type) == ("response.created", f"response.{whole.status}")
    assert "".join(each.delta for each in streamed if each.type == "response.output_text.delta") == whole.output_text
    done = [each.item for each in streamed if each.type == "response.output_item.done"]
    assert done == streamed[-1].response.output and [item.type for item in done] == [item.type for item in whole.output]
    return whole


def test_chats_and_completions_have_openais_types(client):
    body = asking("the") | {"logprobs": True, "top_logprobs": 1, "stream_options": {"include_usage": True}}
    assert ChatCompletion.model_validate(exchange(client, CHAT, body)[1]).choices[0].message.reasoning_content is None
    assert [ChatCompletionChunk.model_validate(each) for each in events(client, CHAT, body)][-1].usage.total_tokens
    assert Completion.model_validate(exchange(client, PLAIN, {"prompt": "the", "logprobs": 1})[1]).usage.total_tokens


def test_a_response_is_the_answer_of_the_same_chat(client):
    messages = [{"role": "system", "content": "you are"}, {"role": "user", "content": "what is it"}]
    chat = client.chat.completions.create(model="tiny", messages=messages, temperature=1, seed=3)
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "what is it"}]}]
    for given in ("what is it", parts):
        response = responded(client, input=given, instructions="you are", temperature=1, seed=3, store=False)
        assert response.output_text == chat.choices[0].message.content
        assert response.usage.total_tokens == chat.usage.total_tokens
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    scored = responded(client, input="the", include=["message.output_text.logprobs"], top_logprobs=2)
    assert [len(each.top_logprobs) for each in scored.output[0].content[0].logprobs] == [2] * 12


def test_a_response_keeps_to_its_format(client):
    request = {"model": "tiny", "input": "is it", "text_format": Verdict, "max_output_tokens": 200}
    with client.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == client.responses.parse(**request).output_parsed is not None


def test_a_tool_loop_in_responses_gives_the_prompt_of_the_same_chat(source):
    with serving(source, reciting(source, f"Wait.\n{CALL}"), max_new_tokens=200) as client:
        response = responded(client, input="add it", tools=FLAT_TOOLS)
        message, call = response.output
        assert (response.output_text, call.name, call.arguments) == ("Wait.", "now", "{}")
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "7"}
        items = [{"role": "user", "content": "add it"}, message, call, result]
        later = client.responses.create(model="tiny", input=items, tools=FLAT_TOOLS)
    calls = [{"id": call.call_id, "type": "function", "function": {"name": "now", "arguments": "{}"}}]
    messages = [items[0], {"role": "assistant", "content": "Wait.", "tool_calls": calls}]
    messages.append({"role": "tool", "tool_call_id": call.call_id, "content": "7"})
    assert later.usage.input_tokens == len(prompt_ids(source.tokenizer, messages, tools=TOOLS))


@pytest.mark.parametrize("written", [CALL, '{"guilty": true}', "Not JSON"])
def test_tools_with_a_schema_give_a_call_or_an_answer_in_the_schema(written, source):
    form = {"name": "verdict", "schema": Verdict.model_json_schema() | {"additionalProperties": False}}
    with serving(source, reciting(source, written), max_new_tokens=200) as client:
        response_format = {"type": "json_schema", "json_schema": form}
        chat = client.chat.completions.create(**asking("is it"), tools=TOOLS[1:], response_format=response_format)
        text = {"format": {"type": "json_schema"} | form}
        response = responded(client, input="is it", tools=FLAT_TOOLS[1:], text=text)
    message = chat.choices[0].message
    if written == CALL:
        assert (message.content, message.tool_calls[0].function.name, response.output[0].name) == (None, "now", "now")
    elif not message.tool_calls:
        assert Verdict.model_validate_json(message.content) and response.output_text == message.content
    assert written != '{"guilty": true}' or message.content == written


def test_reasoning_comes_apart_and_its_effort_reaches_the_template(tmp_path):
    switch = (
        "{%- if add_generation_prompt and enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
    )
    (tiny_model(tmp_path) / "chat_template.jinja").write_text(QWEN3 + switch)
    source = open_model(tmp_path)
    with serving(source, reciting(source, "<think>\nhmm\n</think>\n\nyes"), max_new_tokens=99) as client:
        high, none = (client.chat.completions.create(**asking("a"), reasoning_effort=each) for each in ("high", "none"))
        response = responded(client, input="a", reasoning={"effort": "low", "summary": "auto"})
    assert (high.choices[0].message.reasoning_content, high.choices[0].message.content) == ("hmm", "yes")
    assert none.usage.prompt_tokens == len(prompt_ids(source.tokenizer, "a", template_args={"enable_thinking": False}))
    assert none.usage.prompt_tokens > high.usage.prompt_tokens
    assert (response.output[0].content[0].text, response.output_text) == ("hmm", "yes")
    answer = source.tokenizer.encode("yes", add_special_tokens=False)
    assert response.usage.output_tokens_details.reasoning_tokens == response.usage.output_tokens - len(answer)


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "low"},
        {"verbosity": "low"},
        {"prediction": {"type": "content", "content": "the"}},
        {"prompt_cache_key": "a", "prompt_cache_retention": "24h", "prompt_cache_options": {"mode": "implicit"}},
        {"top_k": -1},
        {"top_p": 0, "temperature": 5},
        {"stop": None, "tools": None, "add_generation_prompt": True},
    ],
)
def test_fields_that_leave_the_likeliest_answer(fields, client):
    assert (
        exchange(client, CHAT, asking("the") | fields)[1]["choices"]
        == exchange(client, CHAT, asking("the"))[1]["choices"]
    )


def test_max_tokens_of_minus_one_fills_the_context(source):
    with serving(source, max_context=40) as client:
        assert client.completions.create(model="tiny", prompt=[50] * 5, max_tokens=-1).usage.total_tokens == 40


def test_allowed_tools_are_the_only_ones_called(client):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "now"}}]}
    request = asking("add it") | {"tools": TOOLS, "temperature": 5, "n": 6, "max_tokens": 99}
    reply = client.chat.completions.create(**request, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert {choice.message.tool_calls[0].function.name for choice in reply.choices} == {"now"}
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "now"}]}
    assert (
        responded(client, input="a", tools=FLAT_TOOLS, tool_choice=choice, max_output_tokens=99).output[0].name == "now"
    )


def test_a_final_message_is_continued_as_transformers_renders_it(client, source):
    messages = [{"role": "user", "content": "what is it"}, {"role": "assistant", "content": "it is the"}]
    ids = source.tokenizer.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    fields = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False, "seed": 1}
    chat = exchange(client, CHAT, fields | {"temperature": 1})[1]
    plain = exchange(client, PLAIN, {"prompt": ids, "temperature": 1, "seed": 1})[1]
    assert chat["usage"]["prompt_tokens"] == len(ids)
    assert chat["choices"][0]["message"]["content"] == plain["choices"][0]["text"]


def listed(client, body):
    """A completion's text and tokens, after checking that they match, whole and streamed."""
    [choice] = exchange(client, PLAIN, body)[1]["choices"]
    chunks = [chunk["choices"][0] for chunk in events(client, PLAIN, body)]
    logprobs, text = choice["logprobs"], choice["text"]
    assert "".join(logprobs["tokens"]) == text == "".join(chunk["text"] for chunk in chunks)
    assert logprobs == {key: [each for chunk in chunks for each in chunk["logprobs"][key]] for key in logprobs}
    assert all(text.startswith(*pair) for pair in zip(logprobs["tokens"], logprobs["text_offset"], strict=True))
    return text, logprobs["tokens"]


def test_tokens_and_offsets_match_the_text(source):
    with serving(source, reciting(source, " the and what you")) as client:
        body = {"prompt": "is it", "logprobs": 1}
        assert listed(client, body) == (" the and what you", [" the", " and", " what", " you", ""])
        assert listed(client, body | {"stop": " what you"}) == (" the and", [" the", " and"])
        assert listed(client, body | {"stop": "nd wh"}) == (" the a", [" the", " a"])
        assert listed(client, body | {"stop": " the"}) == ("", [])
        assert listed(client, body | {"choices": ["the and", "no"]})[0] == " the and"
        chat = client.chat.completions.create(**asking("a"), logprobs=True, stop="nd wh").choices[0]
        assert [each.token for each in chat.logprobs.content] == [" the", " a"]


def test_an_echoed_prompt_is_scored_once_for_all_its_answers(source):
    backend = load_for_decoding(source, torch.device("cpu"), torch.float16)
    with serving(source, backend) as client:
        reply = client.completions.create(
            model="tiny", prompt=[*range(60, 160)], echo=True, logprobs=1, n=40, max_tokens=1
        )
    assert backend.computed == 99 + 40
    assert all(choice.logprobs == reply.choices[0].logprobs for choice in reply.choices)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "store=false"),
        ({"input": [{"type": "computer_call"}]}, "This server takes message"),
        ({"tools": [{"type": "web_search"}]}, "takes only functions"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema is required"),
        ({"max_output_tokens": "9"}, "max_output_tokens must be an integer"),
    ],
)
def test_what_a_stateless_server_cannot_do_is_named(fields, cause, client):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.responses.create(model="tiny", input="a", extra_body=fields)
