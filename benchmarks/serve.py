"""The server under load, and what a constraint costs: python -m benchmarks.serve PART BANKING77 [--model MODEL]

clients      16 clients against one, beside llama.cpp's batched decoding (llama-cpp-python, as for benchmarks.decode)
throughput   16 clients with new prompts, short and long; --against CHECKOUT runs another version's server beside it
fairness     a short request's first token, alone and beside 16 prompts of 2,000 tokens or a request with n=128
soak         2,000 requests, among them malformed ones, hang-ups, half-sent bodies and readers that stall
fuzz         nearly right bodies and schemas, as in the tests but more of them; it needs hypothesis
constraints  decoding with 77 choices or a schema, against as many free tokens
classify     /v1/classify with 16 clients against the same model's classify in Python; --model is a classifier

BANKING77 is a folder with that dataset's test.csv. A model that is no GGUF is first rounded to Q4_0, and `tiny` is a
random one.
"""

import argparse
import collections
import contextlib
import csv
import http.client
import itertools
import json
import random
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import psutil
import torch

import lowprec
from benchmarks.kernels import race
from benchmarks.random_models import SMALL
from benchmarks.servers import lowprec_server, post
from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.engine import Engine
from lowprec.decoding.generation import Generation
from lowprec.decoding.sampling import Sampling
from lowprec.export.files import write_gguf
from lowprec.models import open_model
from lowprec.models.weights import read_weights
from lowprec.testing import tiny_model
from lowprec.training_info.prompter import Prompter

CLIENTS, NEW = 16, 64
CHAT = "/v1/chat/completions"
FIELDS = {"topic": {"type": "string", "maxLength": 40}, "urgent": {"type": "boolean"}, "days": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
MALFORMED = (
    b'{"messages": [',
    b'{"messages": "hello"}',
    b'{"messages": [{"role": "user", "content": "\\ud83d"}]}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "temperature": -1}',
)


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def llama_cpp_decoding(path, flash):
    """A function that decodes NEW tokens for so many sequences at once. It times only the forward passes."""
    import llama_cpp

    llama_cpp.llama_backend_init()
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max, settings.flash_attn_type = 256 * CLIENTS, CLIENTS, int(flash)
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    model = llama_cpp.llama_model_load_from_file(str(path).encode(), llama_cpp.llama_model_default_params())
    context, batch = llama_cpp.llama_init_from_model(model, settings), llama_cpp.llama_batch_init(CLIENTS, 0, 1)

    def decode(sequences):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        batch.n_tokens = sequences
        for position in range(NEW):
            for row in range(sequences):
                batch.token[row], batch.pos[row], batch.logits[row] = 100 + row + position, position, True
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, row
            if llama_cpp.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")

    return decode


def clients(path, rows, args):
    bodies = [chat(row["text"], temperature=number % 2, seed=number) for number, row in enumerate(rows[:CLIENTS])]
    peers = [] if args.alone else [llama_cpp_decoding(path, flash) for flash in (False, True)]
    heard = set()
    with lowprec_server(path, f"min_new_tokens={NEW}", f"max_new_tokens={NEW}") as (url, _):

        def ask(at_once):
            with ThreadPoolExecutor(at_once) as pool:
                replies = pool.map(lambda body: post(url + CHAT, body), bodies)
                heard.add(tuple(reply["choices"][0]["message"]["content"] for reply in replies))

        ask(CLIENTS)  # which warms the server up, and leaves every prompt in its cache
        theirs = [lambda peer=peer, count=count: peer(count) for count in (1, CLIENTS) for peer in peers]
        one, many, *others = race([lambda: ask(1), lambda: ask(CLIENTS), *theirs], args.rounds)
    speeds = {"`serve`, through HTTP": (CLIENTS * NEW / one, CLIENTS * NEW / many)}
    if peers:
        speeds["llama.cpp's forward passes"] = (NEW / min(others[:2]), CLIENTS * NEW / min(others[2:]))
    print(f"| Tokens/s | One client | {CLIENTS} clients | Ratio |\n|---|---|---|---|")
    for name, (alone, together) in speeds.items():
        print(f"| {name} | {alone:.0f} | {together:.0f} | {together / alone:.2f} |")
    print(f"Each answer is the one that it gets alone: {len(heard) == 1}")
    return len(heard) == 1


def prompts_of(rows, words):
    """Endless texts of so many words, of which no two begin alike."""
    supply = itertools.cycle(word for row in rows for word in row["text"].split())
    return (" ".join([str(number), *itertools.islice(supply, words)]) for number in itertools.count())


def throughput(path, rows, args):
    with contextlib.ExitStack() as stack:
        keys = (f"min_new_tokens={NEW}", f"max_new_tokens={NEW}")
        trees = [None, args.against] if args.against else [None]
        urls = [stack.enter_context(lowprec_server(path, *keys, tree=tree))[0] for tree in trees]
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))

        def asking(url, texts):
            return lambda: list(
                pool.map(lambda text: post(url + CHAT, chat(text)), [*itertools.islice(texts, CLIENTS)])
            )

        print(f"| Words a prompt | Tokens/s with {CLIENTS} clients | The other version |\n|---|---|---|")
        for words in (12, 150):
            seconds = race([asking(url, prompts_of(rows[words:], words)) for url in urls], args.rounds)
            print(f"| {words} | {' | '.join(f'{CLIENTS * NEW / each:.0f}' for each in seconds)} |", flush=True)
    return True


def seconds_to_first_token(url, text):
    began = time.perf_counter()
    post(url + CHAT, chat(text, max_tokens=1))
    return time.perf_counter() - began


def fairness(path, rows, args):
    tokenizer, texts, chance = open_model(path).tokenizer, prompts_of(rows, 12), random.Random(0)
    long = [tokenizer.decode(tokenizer.encode(text)[:1950]) for text in itertools.islice(prompts_of(rows, 2000), 16)]
    loads = {"Alone": [], "16 prompts of 2,000 tokens": list(map(chat, long))}
    loads["n=128"] = [chat("Tell a story.", n=128, temperature=1)]
    print("| Beside | First token: median, ms | Slowest, ms | Median, as a multiple of alone |\n|---|---|---|---|")
    with lowprec_server(path, "min_new_tokens=1") as (url, _):
        seconds_to_first_token(url, next(texts))  # which warms the server up
        medians = []
        for name, bodies in loads.items():
            with contextlib.ExitStack() as stack:
                for body in bodies:
                    stack.enter_context(sent(url, body))
                seconds = []
                for _ in range(5 * args.rounds):
                    time.sleep(0.2 + chance.random() / 2)
                    seconds.append(seconds_to_first_token(url, next(texts)))
                if bodies and not health(url)["answers"]:
                    raise SystemExit("The load ended before the measurement did. Use a larger model.")
            medians.append(median(seconds))
            print(f"| {name} | {1e3 * medians[-1]:.0f} | {1e3 * max(seconds):.0f} | {medians[-1] / medians[0]:.1f} |")
    return True


def classify(path, rows, args):
    model, texts = lowprec.load(path), [row["text"] for row in rows[: args.requests]]
    expected, are_right = [answer.text for answer in model.classify(texts)], []
    with lowprec_server(path) as (url, _), ThreadPoolExecutor(CLIENTS) as pool:

        def client(own, at_once):
            labels = []
            with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)) as connection:
                for start in range(0, len(own), at_once):
                    connection.request(
                        "POST", "/v1/classify", json.dumps({"input": own[start : start + at_once]}).encode()
                    )
                    labels += [item["label"] for item in json.load(connection.getresponse())["data"]]
            return labels

        def ask(at_once):
            heard = pool.map(lambda number: client(texts[number::CLIENTS], at_once), range(CLIENTS))
            are_right.append(list(heard) == [expected[number::CLIENTS] for number in range(CLIENTS)])

        seconds = race([lambda: model.classify(texts), lambda: ask(1), lambda: ask(32)], args.rounds)
    print("| Way | Texts/s | Share |\n|---|---|---|")
    for name, each in zip(("In Python", "One text a request", "32 texts a request"), seconds, strict=True):
        print(f"| {name} | {len(texts) / each:.0f} | {seconds[0] / each:.0%} |")
    return all(are_right)


def fuzz(path, rows, args):
    import hypothesis

    from tests.serving.bodies import REQUESTS

    statuses = collections.Counter()
    with lowprec_server(path, "max_new_tokens=3") as (url, _):

        @hypothesis.seed(0)
        @hypothesis.settings(max_examples=args.requests, deadline=None, database=None)
        @hypothesis.given(REQUESTS)
        def ask(request):
            with sent(url, request[1], request[0]) as connection:
                statuses[status := connection.getresponse().status] += 1
            assert status in (200, 400)

        ask()
    print(f"Requests by status: {dict(statuses)}")
    return True


def health(url):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)) as connection:
        connection.request("GET", "/health")
        return json.load(connection.getresponse())


def stalled(url, body, missing_bytes=0):
    """A connection that sends `body`, or most of it, and then neither sends nor reads."""
    connection, encoded = socket.socket(), json.dumps(body).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect((urlsplit(url).hostname, urlsplit(url).port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(encoded) + missing_bytes}\r\n\r\n"
    connection.sendall(head.encode() + encoded)
    return connection


def sent(url, body, path=CHAT):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)
    connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
    return contextlib.closing(connection)


def answer_to(url, body):
    with sent(url, body) as connection:
        reply = connection.getresponse().read().decode()
    if not body["stream"]:
        return json.loads(reply)["choices"][0]["message"]["content"]
    chunks = [json.loads(line.removeprefix("data: ")) for line in reply.splitlines() if line.startswith("data: {")]
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def soak(path, rows, args):
    labels = sorted({row["category"] for row in rows})
    schema = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": SCHEMA}}
    kinds = [{}, {"temperature": 1, "seed": 1}, {"choices": labels}, {"response_format": schema}, {"logprobs": True}]
    short = [row["text"] for row in rows if len(row["text"]) < 40]
    bodies = [chat(short[n], max_tokens=4, stream=n % 2 == 0, **kinds[n % len(kinds)]) for n in range(50)]
    large = {"prompt": [[50] * 200], "n": 40, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": True}
    with (
        lowprec_server(path, "client_timeout=2") as (url, pid),
        ThreadPoolExecutor(CLIENTS) as pool,
        contextlib.ExitStack() as left_open,
    ):
        expected = [answer_to(url, body) for body in bodies]

        def visit(number):
            chance = random.Random(number)
            which = chance.randrange(len(bodies))
            if number % 20 == 0:
                with sent(url, chance.choice(MALFORMED)) as connection:
                    reply = connection.getresponse()
                    return "refused" if reply.status == 400 and "error" in json.load(reply) else "wrong"
            if number % 100 in (5, 55):
                left_open.enter_context(stalled(url, large, missing_bytes=number % 100 - 5))
                return "stalled"
            if number % 20 == 10:
                with sent(url, bodies[which] | {"max_tokens": 1000}):
                    time.sleep(chance.random() / 2)
                    return "abandoned"
            return "right" if answer_to(url, bodies[which]) == expected[which] else "wrong"

        outcomes, part = collections.Counter(), args.requests // 5
        print(
            "| Requests | Right | Wrong | Refused | Abandoned | Stalled | Resident MB |\n|---|---|---|---|---|---|---|"
        )
        for start in range(0, 5 * part, part):
            outcomes.update(pool.map(visit, range(start, start + part)))
            counts = " | ".join(str(outcomes[name]) for name in ("right", "wrong", "refused", "abandoned", "stalled"))
            print(f"| {start + part} | {counts} | {psutil.Process(pid).memory_info().rss / 1e6:.0f} |", flush=True)
        time.sleep(5)
        print(f"Places still held: {(held := health(url)['answers'])}")
    return not (outcomes["wrong"] or held)


def constraints(path, rows, args):
    source = open_model(path)
    backend = load_for_decoding(source, torch.device("cpu"), torch.bfloat16)
    prompts = [Prompter(source.tokenizer).of(row["text"]) for row in rows[:CLIENTS]]

    def speed(requests, batch_size):
        engine = Engine(backend, source.tokenizer, batch_size)
        engine.speculates = False  # what guessing ahead gains depends on the text
        for request in requests:
            engine.add(request)
        while engine.busy:
            engine.step()
        engine.close()
        return engine.decoding.per_second

    print("| Constraint | Batch | Tokens/s | Free, tokens/s | Slower by |\n|---|---|---|---|---|")
    free_form, labels = Generation().form(source), sorted({row["category"] for row in rows})
    for name, keys in {f"{len(labels)} choices": {"choices": labels}, "A schema": {"json_schema": SCHEMA}}.items():
        form = Generation(**keys).form(source)
        for batch_size, asked in ((1, prompts[:6]), (CLIENTS, prompts)):
            pairs = []
            for _ in range(args.rounds):
                held = [form.requests(prompt, Sampling(32))[0] for prompt in asked]
                with_it = speed(held, batch_size)
                lengths = [Sampling(len(request.tokens), len(request.tokens)) for request in held]
                free = [free_form.requests(*pair)[0] for pair in zip(asked, lengths, strict=True)]
                pairs.append((with_it, speed(free, batch_size)))
            with_it, without = map(median, zip(*pairs, strict=True))
            print(
                f"| {name} | {batch_size} | {with_it:.0f} | {without:.0f} | {1 - with_it / without:.0%} |", flush=True
            )
    return True


def main():
    parts = {part.__name__: part for part in (clients, throughput, fairness, soak, fuzz, classify, constraints)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("banking77", type=Path)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--alone", action="store_true", help="without llama.cpp")
    parser.add_argument("--against", type=Path, help="a checkout of another version")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    with (args.banking77 / "test.csv").open(encoding="utf-8", newline="") as file:
        random.Random(0).shuffle(rows := list(csv.DictReader(file)))
    with tempfile.TemporaryDirectory() as folder:
        path = str(tiny_model(folder)) if args.model == "tiny" else args.model
        if not path.endswith(".gguf") and args.part != "classify":
            source, path = open_model(path), str(Path(folder, "model.gguf"))
            write_gguf(Path(path), source, read_weights(source), "q4_0")
        if not parts[args.part](path, rows, args):
            raise SystemExit("Some answers were wrong.")


if __name__ == "__main__":
    main()
