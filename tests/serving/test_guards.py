"""Bad requests, limits, clients that leave, and the recipe as a process."""

import contextlib
import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
import time

import openai
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lowprec
from lowprec.decoding.backends import as_backend
from lowprec.models.load import load_model
from lowprec.serving.access import Access
from lowprec.serving.refusal import Refusal
from lowprec.serving.settings import ServerConfig
from tests.serving.conftest import serving
from tests.serving.test_answers import TOOLS, asking

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as OpenAI's client calls /v1/completions

CHAT, PLAIN = "/v1/chat/completions", "/v1/completions"


def send(client, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    body = json.dumps(body).encode() if isinstance(body, dict | list) else body
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    return connection


def exchange(*arguments, **keys):
    with contextlib.closing(send(*arguments, **keys)) as connection:
        reply = connection.getresponse()
        return reply.status, json.load(reply)


def wait_for_answers(client, count):
    deadline = time.monotonic() + 30
    while exchange(client, "/health")[1]["answers"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}}


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, b'{"messages": [', 400, "not valid JSON"),
        (CHAT, b"\xff\xfe\xfa", 400, "not valid JSON"),
        pytest.param(CHAT, b"[" * 100_000, 400, "not valid JSON", id="deep"),
        (CHAT, [], 400, "must be a JSON object"),
        (CHAT, {}, 400, "messages is required"),
        (CHAT, {"messages": []}, 400, "is empty"),
        (CHAT, {"messages": [{"role": "cat", "content": "a"}]}, 400, "unknown role"),
        (CHAT, asking("\ud83d"), 400, "half of a character"),
        (CHAT, asking([{"type": "image_url", "image_url": {"url": "picture.png"}}]), 400, "not text"),
        (CHAT, asking("x" * 5000), 400, "leaves no room"),
        (CHAT, asking("a") | {"temperature": "hot"}, 400, "temperature must be a number"),
        (CHAT, asking("a") | {"temperature": 10**400}, 400, "too large"),
        (CHAT, asking("a") | {"max_tokens": 0}, 400, "at least 1"),
        (CHAT, asking("a") | {"top_logprobs": 2}, 400, "needs logprobs"),
        (CHAT, asking("a") | {"logit_bias": {"5": 1}}, 400, "not supported"),
        (CHAT, asking("a") | {"tempreture": 1}, 400, "tempreture is not a field"),
        (CHAT, asking("a") | {"tool_choice": "required"}, 400, "with tools"),
        (CHAT, asking("a") | {"tools": [{"type": "function"}]}, 400, "tools[0].function.name is required"),
        (CHAT, asking("a") | schema({"type": "cat"}), 400, "cannot be enforced"),
        (PLAIN, {"prompt": [1, 10**6]}, 400, "token ids below"),
        (PLAIN, {"prompt": ["a"] * 300}, 400, "Split the request"),
        (PLAIN, None, 405, "takes POST"),
        ("/v1/embeddings", {}, 404, "nothing at this path"),
    ],
)
def test_a_bad_request_gets_openais_form_of_error(path, body, status, cause, client):
    got, reply = exchange(client, path, body)
    assert got == status and cause in reply["error"]["message"]
    assert reply["error"].keys() == {"message", "type", "param", "code"}


def test_no_field_names_a_file(client, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"const": 7}')
    for fields in (schema(str(file)), schema({"$ref": file.as_uri()}), {"json_schema": str(file)}):
        assert exchange(client, CHAT, asking("a") | fields)[0] == 400
    assert exchange(client, CHAT, asking("a") | {"model": str(file)})[1]["model"] == "tiny"


FIELDS = """messages prompt tools tool_choice response_format max_tokens n stop choices seed temperature top_p top_k
min_p logprobs top_logprobs echo stream_options chat_template_kwargs repetition_penalty parallel_tool_calls"""
WORDS = st.sampled_from(
    ["type", "function", "name", "role", "content", "user", "required", "json_object", "", "\udc80"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=150)
@given(st.booleans(), st.dictionaries(st.sampled_from(FIELDS.split()), VALUES, min_size=1, max_size=2))
def test_no_value_of_a_field_breaks_the_server(client, is_chat, fields):
    valid = (asking("a") | {"tools": TOOLS[1:]} if is_chat else {"prompt": "a"}) | {"max_tokens": 2}
    assert exchange(client, CHAT if is_chat else PLAIN, valid | fields)[0] in (200, 400)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://localhost:3000"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_foreign_name_is_refused_on_loopback(headers, status, client):
    assert exchange(client, "/v1/models", headers=headers)[0] == status


def test_a_server_beyond_loopback_makes_a_key_unless_told_to_have_none():
    cases = [("127.0.0.1", None), ("::1", None), ("0.0.0.0", "key"), ("0.0.0.0", "none"), ("0.0.0.0", None)]
    *others, exposed = (Access(ServerConfig(host=host, api_key=key), host) for host, key in cases)
    assert not any(access.made_key for access in others) and len(exposed.made_key) >= 32
    others[-1].check_key({})
    exposed.check_key({"authorization": f"Bearer {exposed.made_key}"})
    with pytest.raises(Refusal, match="API key"):
        exposed.check_key({})


def test_the_key_and_the_limits_hold(source):
    keys = {"api_key": "open-sesame", "max_body_bytes": 300, "max_context": 40, "allowed_hosts": ["site.example"]}
    with serving(source, **keys) as client:
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="open").models.list()
        assert exchange(client, PLAIN, {"prompt": "a"})[0] == 401
        headers = {"Authorization": "Bearer open-sesame", "Host": "site.example"}
        assert exchange(client, PLAIN, {"prompt": "a" * 300}, headers)[0] == 413
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as raw:  # a body that states no length
            head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            raw.sendall(
                f"POST {PLAIN} HTTP/1.1\r\n{head}Transfer-Encoding: chunked\r\n\r\n200\r\n{' ' * 512}\r\n".encode()
            )
            assert b" 413 " in raw.recv(100)
        reply = client.completions.create(model="tiny", prompt=[50] * 35, max_tokens=100)
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (40, "length")
        with pytest.raises(openai.BadRequestError) as refused:
            client.completions.create(model="tiny", prompt=[50] * 40)
        assert refused.value.code == "context_length_exceeded"


def test_a_full_queue_refuses_and_a_client_that_hangs_up_frees_its_place(source):
    backend, turns = as_backend(load_model(source, "cpu", torch.float32)), threading.Semaphore(0)
    compute = backend._compute
    backend._compute = lambda *arguments: turns.acquire(timeout=30) and compute(*arguments)
    with serving(source, backend, batch_size=1, max_queue=1, min_new_tokens=12) as client:
        leaving = [send(client, PLAIN, {"prompt": [50], "stream": stream}) for stream in (True, False)]
        wait_for_answers(client, 2)
        turns.release(2)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(model="tiny", prompt="a")
        for connection in leaving:
            connection.close()
        wait_for_answers(client, 0)
        turns.release(100)
        assert client.completions.create(model="tiny", prompt=[60]).usage.completion_tokens == 12
    assert backend.computed <= 3 + 12


def test_the_server_outlives_a_failure_of_its_engine(source, capsys):
    backend = as_backend(load_model(source, "cpu", torch.float32))
    compute = backend._compute
    backend._compute = lambda work, last: compute(work, last) * {50: 1, 51: torch.nan}[work[0].ids[0]]
    with serving(source, backend) as client:
        with pytest.raises(openai.InternalServerError, match="NaN"):
            client.completions.create(model="tiny", prompt=[51])
        with pytest.raises(openai.APIError, match="log has the cause"):
            list(client.completions.create(model="tiny", prompt=[52], stream=True))
        assert client.completions.create(model="tiny", prompt=[50]).usage.completion_tokens > 0
    assert "KeyError" in capsys.readouterr().err


def test_a_port_that_is_taken_is_named(source, client):
    with pytest.raises(lowprec.ConfigError, match=f"Cannot listen on host=127.0.0.1 port={client.base_url.port}"):
        lowprec.run("serve", None, {"model": source.name, "port": client.base_url.port})


@pytest.mark.slow
def test_the_recipe_prints_its_url_and_stops_at_a_signal(source):
    command = [sys.executable, "-m", "lowprec", "run", "serve", f"model={source.name}", "port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            client = openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))
            assert client.chat.completions.create(**asking("a"), max_tokens=2).usage.completion_tokens == 2
        finally:
            process.send_signal(signal.SIGTERM)
        printed, log = process.communicate(timeout=30)
    assert url.startswith("http://127.0.0.1:") and (process.returncode, printed) == (130, "") and "Traceback" not in log
