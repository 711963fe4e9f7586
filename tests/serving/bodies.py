"""Requests that are nearly right: a valid body in which a few values, at any depth, are replaced."""

import copy

from hypothesis import strategies as st

from tests.decoding.test_schema_limits import ANY_SCHEMAS

SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "items": {"type": "integer"}}}, "required": ["a"]}
FUNCTION = {"name": "a", "description": "a", "parameters": SCHEMA, "strict": False}
CALL = {"name": "a", "arguments": "{}"}
SAMPLING = {"temperature": 1, "top_p": 0.5, "top_k": 3, "min_p": 0, "seed": 1, "repetition_penalty": 1, "stop": None}
SAMPLING |= {"choices": None, "stream": False, "stream_options": {"include_usage": True}, "model": "tiny"}
CONVERSING = SAMPLING | {"chat_template_kwargs": {}, "parallel_tool_calls": True, "top_logprobs": 1}
VALID = {
    "/v1/completions": SAMPLING
    | {"prompt": ["a", [50]], "max_tokens": 3, "n": 2, "echo": True, "logprobs": 1, "response_format": None},
    "/v1/chat/completions": CONVERSING
    | {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "a"},
            {"role": "assistant", "content": "", "tool_calls": [{"id": "a", "function": CALL}]},
            {"role": "tool", "tool_call_id": "a", "content": "a"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "auto",
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        **{"max_tokens": 3, "n": 1, "logprobs": True, "reasoning_effort": "low", "continue_final_message": False},
    },
    "/v1/responses": CONVERSING
    | {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [], "content": [{"text": "a"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
            {"type": "function_call", "call_id": "a"} | CALL,
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "a"}]},
        ],
        "tools": [{"type": "function"} | FUNCTION],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "a"}]},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        **{"max_output_tokens": 3, "instructions": "a", "reasoning": {"effort": "low"}, "include": []},
    },
}
WORDS = st.sampled_from(
    ["type", "function", "name", "role", "content", "user", "assistant", "required", "none", "json_object", "a", ""]
    + ["\udc80", "\x00", "[", "{", "<|im_end|>", 'a"\n/']
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.just(10**30) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=5,
)
_LENGTHS = ("max_tokens", "max_output_tokens")  # which stay small, so that an answer is quick


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@st.composite
def _requests(draw):
    path = draw(st.sampled_from(sorted(VALID)))
    body = copy.deepcopy(VALID[path])
    for _ in range(draw(st.integers(1, 2))):
        places = list(_places(body))
        holder, key = places[draw(st.integers(0, len(places) - 1))]
        holder[key] = copy.deepcopy(draw(ANY_SCHEMAS if key in ("schema", "parameters") else VALUES))
        if key in _LENGTHS and holder[key] in (None, -1):
            holder[key] = 3
    return path, body | {"stream": False}


REQUESTS = _requests()
