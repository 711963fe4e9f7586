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
import tracemalloc

import openai
import pytest
import torch
from hypothesis import given, settings
from prometheus_client.parser import text_string_to_metric_families

import lowprec
from lowprec.decoding.backends import as_backend
from lowprec.models.load import load_model
from lowprec.serving import Server
from lowprec.serving.access import Access
from lowprec.serving.admission import Admission, Ticket
from lowprec.serving.bodies import ChatBody, CompletionBody
from lowprec.serving.jobs import JobReader
from lowprec.serving.refusal import Refusal
from lowprec.serving.settings import ServerConfig
from tests.decoding.test_schema_limits import chain, optional_strings
from tests.serving.bodies import REQUESTS
from tests.serving.conftest import serving
from tests.serving.test_answers import asking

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


def forcing(parameters):
    return {"tools": [{"function": {"name": "a", "parameters": parameters}}], "tool_choice": "required"}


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
        (CHAT, asking("\ud83d"), 400, "not valid JSON"),
        (CHAT, asking([{"type": "image_url", "image_url": {"url": "picture.png"}}]), 400, "not text"),
        (CHAT, asking("x" * 5000), 400, "leaves no room"),
        (CHAT, asking("a") | {"temperature": "hot"}, 400, "temperature must be a number"),
        (CHAT, asking("a") | {"temperature": 10**400}, 400, "temperature must be"),
        (CHAT, asking("a") | {"max_tokens": 0}, 400, "at least 1"),
        (CHAT, asking("a") | {"top_logprobs": 2}, 400, "needs logprobs"),
        (CHAT, asking("a") | {"logit_bias": {"5": 1}}, 400, "not supported"),
        (CHAT, asking("a") | {"tempreture": 1}, 400, "tempreture is not a field"),
        (CHAT, asking("a") | {"tool_choice": "required"}, 400, "with tools"),
        (CHAT, asking("a") | {"tools": [{"type": "function"}]}, 400, "tools[0].function is required"),
        (CHAT, asking("a") | schema({"type": "cat"}), 400, "cannot be enforced"),
        (CHAT, asking("a") | schema(chain(1000)), 400, "levels deep"),
        (CHAT, asking("a") | schema({"$ref": "#"}), 400, "back to itself"),
        (CHAT, asking("a") | schema(optional_strings(5000)), 400, "optional properties"),
        (CHAT, asking("a") | forcing({"$ref": "#"}), 400, "back to itself"),
        (CHAT, asking("a") | {"tools": [{"function": {"name": "a"}}] * 513}, 400, "at most 512"),
        (CHAT, asking("a") | {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": -1}, 400, "max_held_bytes"),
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


@settings(max_examples=400)
@given(REQUESTS)
def test_no_body_breaks_the_server(client, request_):
    assert exchange(client, *request_)[0] in (200, 400)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://localhost:3000"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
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
    assert backend.computed <= 2 + 2 + 12  # their two prompts, and the step that was under way for both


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


@pytest.mark.parametrize("path", [CHAT, PLAIN, "/v1/responses"])
def test_a_huge_prompt_is_refused_before_it_is_all_tokenized(path, client):
    text = "the and " * 240_000
    body = {CHAT: asking(text), PLAIN: {"prompt": text}}.get(path, {"input": text})
    error = exchange(client, path, body)[1]["error"]
    assert error["code"] == "context_length_exceeded" and "characters" in error["message"]  # and not tokens


def test_the_limits_hold_outside_the_server_too(source):
    for keys, cause in (
        ({"prompt": "the and " * 240_000}, "characters"),
        ({"json_schema": chain(1000)}, "levels deep"),
    ):
        with pytest.raises(lowprec.ConfigError, match=cause):
            lowprec.run("generate", None, {"model": source.name} | keys)
        with pytest.raises(lowprec.ConfigError, match=cause):
            lowprec.load(source.name).chat(**{"prompt": "a"} | keys)


def test_a_preflight_from_an_allowed_origin_is_answered(source):
    with serving(source, api_key="key", allowed_hosts=["https://app.example"]) as client:
        for origin, status in (
            ("https://app.example", 204),
            ("http://localhost:3000", 204),
            ("https://b.example", 403),
        ):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port)) as connection:
                connection.request("OPTIONS", CHAT, None, {"Origin": origin, "Access-Control-Request-Headers": "x-a"})
                reply = connection.getresponse()
            allowed = [reply.getheader(f"Access-Control-Allow-{name}") for name in ("Origin", "Headers")]
            assert (reply.status, allowed) == (status, [origin, "x-a"] if status == 204 else [None, None])


def raw_connection(client, sent):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", client.base_url.port))
    connection.sendall(sent)
    return connection


def as_sent(body, length=None):
    head = f"POST {PLAIN} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(json.dumps(body))}\r\n\r\n"
    return (head + json.dumps(body)).encode()


def read_to_the_end(connection):
    received = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(2**16):
            received += piece
    return received


def metrics(client):
    families = text_string_to_metric_families(send(client, "/metrics").getresponse().read().decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_a_client_that_stops_sending_holds_no_place_and_is_dropped(source):
    with serving(source, batch_size=1, max_queue=0, client_timeout=0.5) as client:
        sent = [b"", b"POST /v1/comp", as_sent({"prompt": "a"}, length=999)]
        silent, half_a_header, half_a_body = (raw_connection(client, each) for each in sent)
        assert exchange(client, PLAIN, {"prompt": "a"})[0] == 200
        assert read_to_the_end(silent) == read_to_the_end(half_a_header) == b""
        assert b" 408 " in read_to_the_end(half_a_body)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_locks_nobody_out_and_is_dropped(stream, source):
    body = {"prompt": [[50] * 60] * 272, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": stream}
    with serving(source, client_timeout=0.3) as client, raw_connection(client, as_sent(body)) as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 200"
        deadline = time.monotonic() + 60
        while ("lowprec_requests_total", PLAIN, "499") not in metrics(client):
            assert exchange(client, CHAT, asking("a") | {"max_tokens": 1})[0] == 200 and time.monotonic() < deadline
            time.sleep(0.1)
        assert metrics(client)["lowprec_held_bytes",] == metrics(client)["lowprec_answers",] == 0


@pytest.mark.parametrize("path", [CHAT, PLAIN])
def test_a_request_needs_no_more_memory_than_it_is_counted_for(path, source):
    fields = {"n": 6, "max_tokens": 40, "temperature": 1}
    if path == CHAT:
        kind, body = ChatBody, asking("a") | fields | {"logprobs": True, "top_logprobs": 20}
    else:
        kind, body = CompletionBody, {"prompt": [*range(60, 160)], "echo": True, "logprobs": 20} | fields
    reader = JobReader(ServerConfig(model="tiny"), source)
    job = (reader.chat if path == CHAT else reader.completion)(kind.parse(json.dumps(body).encode()))
    with serving(source, min_new_tokens=40, max_new_tokens=40) as client:
        exchange(client, path, body)  # which makes what is made only once
        tracemalloc.start()
        try:
            send(client, path, body).getresponse().read()
            assert tracemalloc.get_traced_memory()[1] < job.bytes
        finally:
            tracemalloc.stop()


def test_large_requests_leave_memory_for_small_ones():
    admission = Admission(ServerConfig(max_held_bytes=1000))
    first, second, third, small = (Ticket(admission) for _ in range(4))
    first.hold_bytes(500)
    second.hold_bytes(400)
    with pytest.raises(Refusal, match="Other requests hold"):
        third.hold_bytes(100)
    small.hold_bytes(5)
    first.close()
    third.hold_bytes(100)
    assert admission.bytes == 505


def test_new_connections_take_the_place_of_idle_ones(source, monkeypatch):
    monkeypatch.setattr("lowprec.serving.connection.MAX_CONNECTIONS", 3)
    with serving(source) as client, contextlib.ExitStack() as stack:
        oldest, *_ = (stack.enter_context(raw_connection(client, b"")) for _ in range(3))
        assert exchange(client, "/health")[0] == 200 and read_to_the_end(oldest) == b""


def test_each_request_has_a_line_in_the_log_and_counts_in_the_metrics(source, capsys):
    with serving(source) as client:
        usage = client.chat.completions.create(**asking("open sesame")).usage
        exchange(client, "/open-sesame?sesame")
        counts = metrics(client)
    lines = [line for line in capsys.readouterr().err.splitlines() if "127.0.0.1" in line]
    assert len(lines) == 3 and "sesame" not in "".join(lines)
    assert f"POST {CHAT} 200" in lines[0] and lines[0].endswith(f"completion_tokens={usage.completion_tokens}")
    assert counts["lowprec_requests_total", CHAT, "200"] == counts["lowprec_requests_total", "-", "404"] == 1
    assert counts["lowprec_tokens_total", "prompt"] == usage.prompt_tokens
    assert counts["lowprec_first_token_seconds_count",] == 1


def test_requests_under_way_are_told_that_the_server_stops(source, capsys):
    backend = as_backend(load_model(source, "cpu", torch.float32))
    compute = backend._compute
    backend._compute = lambda *arguments: time.sleep(0.05) or compute(*arguments)
    with serving(source, backend, batch_size=1, min_new_tokens=400, max_new_tokens=400) as client:
        half_a_body = raw_connection(client, as_sent({"prompt": "a"}, length=999))
        streamed, *whole = (send(client, PLAIN, {"prompt": "a", "stream": number == 0}) for number in range(4))
        wait_for_answers(client, 4)
    for reply in (connection.getresponse() for connection in whole):
        assert reply.status == 503 and "stopping" in json.load(reply)["error"]["message"]
    assert b'"type": "server_error"' in streamed.getresponse().read() and b" 503 " in read_to_the_end(half_a_body)
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_is_swallowed_while_loading_still_stops_the_server(number, source):
    server = Server(ServerConfig(model="tiny", port=0), source, torch.device("cpu"), torch.float16)
    with server.listen():
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(number)
        with pytest.raises(KeyboardInterrupt):
            server.run(server.load_model())


@pytest.mark.slow
def test_the_recipe_prints_its_url_and_stops_at_a_signal(source):
    command = [sys.executable, "-m", "lowprec", "run", "serve", f"model={source.name}", "port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            client = openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))
            assert client.chat.completions.create(**asking("a"), max_tokens=2).usage.completion_tokens == 2
            waiting = send(client, PLAIN, {"prompt": ["a", "b"], "n": 128, "max_tokens": -1})
            wait_for_answers(client, 256)
        finally:
            process.send_signal(signal.SIGTERM)
        assert waiting.getresponse().status == 503
        printed, log = process.communicate(timeout=30)
    assert url.startswith("http://127.0.0.1:") and (process.returncode, printed) == (130, "") and "Traceback" not in log
