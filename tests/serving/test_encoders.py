"""A served classifier or embedder gives what `lowprec.load` does."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse

import lowprec
from lowprec.models import open_model
from lowprec.serving.batcher import Batcher, Order
from lowprec.testing import tiny_encoder, tiny_model
from tests.serving.conftest import serving
from tests.serving.test_answers import asking
from tests.serving.test_api import responded
from tests.serving.test_guards import CHAT, exchange, schema

TEXTS = ["what is it", "the and the", "you are", "how is that for you"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    rows = [{"text": f"{text} {number}", "label": text[:3]} for text in TEXTS for number in range(8)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = {"model": str(tiny_encoder(folder / "base")), "dataset.source": str(folder / "rows.jsonl"), "epochs": 1}
    lowprec.run("finetune", "task", keys | {"output_dir": str(folder / "run")})
    return folder / "run"


@pytest.fixture(scope="module")
def model(classifier):
    return lowprec.load(classifier)


@pytest.fixture(scope="module")
def client(classifier):
    with serving(open_model(classifier)) as client:
        yield client


def test_many_clients_get_the_labels_that_they_would_alone(client, model):
    inputs = [[f"{text} {number}" for text in TEXTS * number] + [" "] for number in range(16)]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda texts: exchange(client, "/v1/classify", {"input": texts})[1], inputs))
    for texts, reply in zip(inputs, replies, strict=True):
        for item, answer in zip(reply["data"], model.classify(texts), strict=True):
            assert (item["label"], item["needs_review"]) == (answer.text, answer.needs_review)
            assert item["confidence"] == pytest.approx(answer.confidence, abs=1e-5)
            assert item["probabilities"] == pytest.approx(answer.probabilities, abs=1e-5)


def test_a_classifier_answers_a_chat_with_its_label(client, model):
    expected = model.chat(TEXTS[0])
    request = asking(TEXTS[0]) | {"logprobs": True, "top_logprobs": 2, "extra_body": {"choices": ["labels"]}}
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for [choice] in (client.chat.completions.create(**request).choices, streamed.choices):
        [label] = choice.logprobs.content
        assert choice.message.content == label.token == label.top_logprobs[0].token == expected
        assert math.exp(label.logprob) == pytest.approx(expected.confidence)
    assert responded(client, input=TEXTS[0]).output_text == expected


def test_embeddings_come_as_floats_or_base64_and_may_be_shortened(client, model):
    expected = model.embed(TEXTS)
    floats = exchange(client, "/v1/embeddings", {"input": TEXTS})[1]
    for reply in (CreateEmbeddingResponse.model_validate(floats), client.embeddings.create(model="a", input=TEXTS)):
        np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-6)
        assert reply.usage.prompt_tokens == sum(model.tokenizer.count(TEXTS))
    [short] = client.embeddings.create(model="a", input=TEXTS[0], dimensions=8).data
    assert np.linalg.norm(expected[0]) == pytest.approx(1)
    length = np.linalg.norm(expected[0, :8])
    np.testing.assert_allclose(short.embedding, expected[0, :8] / length, atol=1e-6)


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/classify"])
def test_a_text_that_is_cut_short_is_marked(path, client):
    data = exchange(client, path, {"input": ["the", "the " * 400_000]})[1]["data"]
    assert [item.get("truncated") for item in data] == [None, True]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/classify", {"input": []}, "at least 1"),
        ("/v1/classify", {"input": ["a"] * 2049}, "at most 2048"),
        ("/v1/classify", {"input": ["a", None]}, "input[1] must be a string"),
        ("/v1/embeddings", {"input": [[1, 2]]}, "not token ids"),
        ("/v1/embeddings", {"input": "a", "dimensions": 10**6}, "at most the model's"),
        (CHAT, asking(" "), "is empty"),
        (CHAT, asking("a") | {"n": 0}, "n must be"),
        (CHAT, asking("a") | schema({"type": "object"}), "its own labels"),
    ],
)
def test_a_bad_request_is_refused(path, body, cause, client):
    status, reply = exchange(client, path, body)
    assert status == 400 and cause in reply["error"]["message"]


def test_an_embedder_has_no_labels(tmp_path):
    with serving(open_model(tiny_encoder(tmp_path))) as client:
        assert len(client.embeddings.create(model="a", input="the").data) == 1
        with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
            client.chat.completions.create(**asking("a"))


def test_a_causal_lm_that_learned_labels_classifies(classifier, tmp_path):
    keys = {"model": str(tiny_model(tmp_path / "base")), "dataset.source": str(classifier.parent / "rows.jsonl")}
    lowprec.run("finetune", "task", keys | {"max_steps": 2, "output_dir": str(tmp_path / "run")})
    texts = [TEXTS[0], " ", *TEXTS[1:]]
    expected = lowprec.load(tmp_path / "run", device="cpu", dtype="fp16").classify(texts)
    with serving(open_model(tmp_path / "run")) as client:
        data = exchange(client, "/v1/classify", {"input": texts})[1]["data"]
        [blank] = exchange(client, "/v1/classify", {"input": ""})[1]["data"]
    assert (blank["label"], blank["needs_review"]) == ("", True)
    for item, answer in zip(data, expected, strict=True):
        assert (item["label"], item["needs_review"]) == (answer.text, answer.needs_review)
        assert item["probabilities"] == pytest.approx(answer.probabilities)


def test_orders_share_batches_and_take_turns():
    batcher, stopping, batches, settled = Batcher(tokens=4), threading.Event(), [], []

    def upper(texts):
        batches.append("".join(texts))
        return [text.upper() for text in texts]

    def settle(results, error):
        settled.append("".join(results))
        if len(settled) == 3:
            stopping.set()

    for texts in ("abcdefg", "x", "yz", "-"):
        batcher.add(Order(upper, list(texts), [1] * len(texts), settle, is_cancelled=texts == "-"))
    batcher.run(stopping)
    assert batches == ["axyb", "czde", "fg"] and settled == ["X", "YZ", "ABCDEFG"]
