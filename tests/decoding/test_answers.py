"""Choices, schemas, stop texts, several answers, penalties and log_probs, against independent references."""

import json
import math

import jsonschema
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from lowprec import ConfigError
from lowprec.chat.prompts import Prompt
from lowprec.decoding.backends import as_backend, load_for_decoding
from lowprec.decoding.decoder import Decoder
from lowprec.decoding.engine import Engine
from lowprec.decoding.generation import Generation
from lowprec.decoding.request import Request
from lowprec.decoding.sampling import Sampling, penalize, pick, probabilities
from lowprec.decoding.text import AnswerText, Speller
from lowprec.models import open_model
from lowprec.models.load import load_model
from tests import tiny_models
from tests.decoding.test_engine import IDS, finished, load  # noqa: F401

CHOICES = ["card", "card_lost", 'say "hi"\\', "é 🙂", "7"]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 3, "maximum": 12},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["a", None]}},
    "x-guidance": {"whitespace_flexible": True},
}


@pytest.fixture(scope="module", params=["llama", "mistral"])
def source(request, tmp_path_factory):
    return open_model(tiny_models.build(request.param, tmp_path_factory.mktemp("model")))


def answers(model, source, **keys):
    generation = Generation(**keys)
    decoder = Decoder(model, source.tokenizer, generation.sampling(0), generation.form(source))
    return next(decoder.answers([Prompt(IDS[:9])], 8))


@pytest.mark.sweep
def test_constraints_hold_on_every_backend(source, load):  # noqa: F811
    model = load(source)
    chosen = {answer.text for answer in answers(model, source, choices=CHOICES, temperature=20.0, n=40)}
    assert chosen == set(CHOICES)
    for answer in answers(model, source, json_schema=SCHEMA, temperature=1.0, n=4):
        jsonschema.validate(json.loads(answer.text), SCHEMA)
        assert not answer.cut_short and "\n" not in answer.text
    assert answers(model, source, json_schema=SCHEMA, max_new_tokens=3)[0].cut_short


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"choices": []}, "from 1 to"),
        ({"choices": ["labels"]}, "finds none"),
        ({"choices": ["a"], "json_schema": {}}, "json_schema cannot be set"),
        ({"choices": ["a"], "min_new_tokens": 3}, "min_new_tokens cannot be set"),
        ({"json_schema": "absent.json"}, "neither a file"),
        ({"json_schema": {"type": "cat"}}, "cat"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"stop": [""]}, "none of them empty"),
    ],
)
def test_what_cannot_be_enforced_is_refused(keys, message, source):
    with pytest.raises(ConfigError, match=message):
        Generation(**keys).form(source)


def test_a_choice_that_is_settled_needs_no_more_steps(source):
    model, choices = (
        as_backend(load_model(source, "cpu", torch.float32)),
        ["a long way to say yes", "then no, or never"],
    )
    [answer] = answers(model, source, choices=choices)
    assert answer.text in choices and not answer.cut_short and model.computed <= 9 + 2
    assert answers(model, source, choices=choices, max_new_tokens=3)[0].cut_short


def test_forced_tokens_within_a_choice_need_no_steps_of_their_own(source, monkeypatch):
    model, steps = load_for_decoding(source, torch.device("cpu"), torch.bfloat16), []
    if not model.is_native:
        pytest.skip("needs the compiled kernels")
    logits = model.logits
    monkeypatch.setattr(model, "logits", lambda *arguments: steps.append(1) or logits(*arguments))
    choices = [f"{first} is a very long way to say {last}" for first in "17" for last in "23"]
    [answer] = answers(model, source, choices=choices)
    assert answer.text in choices and len(steps) <= 5 < len(source.tokenizer.encode(answer.text))


def test_a_schema_reads_no_other_file(source, tmp_path):
    (other := tmp_path / "other.json").write_text('{"type": "integer"}')
    with pytest.raises(ConfigError, match="cannot be enforced"):
        Generation(json_schema={"$ref": other.as_uri()}).form(source)


def test_the_most_choices_allowed_compile(source):
    assert Generation(choices=[f"label_{number**3:x}_of_many" for number in range(5000)]).form(source).grammar


def test_a_token_that_the_model_suppresses_is_never_chosen(source):
    model = load_model(source, "cpu", torch.float32)
    finished(Engine(as_backend(model), source.tokenizer), request := Request(IDS[:9], Sampling(1)))
    model.generation_config.suppress_tokens = request.tokens
    finished(Engine(as_backend(model), source.tokenizer), again := Request(IDS[:9], Sampling(1)))
    assert again.tokens != request.tokens


def test_each_of_n_has_its_own_stream_and_the_first_is_the_seeds(source):
    model = load_model(source, "cpu", torch.float32)
    several = [answer.text for answer in answers(model, source, temperature=1.0, n=3, max_new_tokens=6)]
    alone = Decoder(model, source.tokenizer, Sampling(6, temperature=1.0)).complete([IDS[:9]])
    assert len(set(several)) == 3 and several[:1] == list(alone)


SPELLER = Speller(TOKENIZER := tiny_models.tokenizer_for("llama"))


@settings(max_examples=200)
@given(st.text("the é", max_size=20), st.lists(st.text("the é", min_size=1, max_size=4), min_size=1, max_size=1))
def test_a_stop_text_ends_the_answer_and_is_never_streamed(whole, stop):
    text, streamed = AnswerText(SPELLER, stop), ""
    for token in TOKENIZER.encode(whole, add_special_tokens=False):
        if text.add(token):
            break
        streamed += text.take()
    text.end()
    assert streamed + text.take() == text.text == whole.split(stop[0])[0]


@settings(max_examples=60)
@given(st.integers(0, 9999), st.floats(0.05, 4), st.sampled_from([0.013, 0.51, 0.95]))
def test_top_p_keeps_the_probabilities_that_transformers_keeps(seed, temperature, top_p):
    logits = (3 * torch.randn(3000, generator=torch.Generator().manual_seed(seed))).bfloat16().float()  # with ties
    logits[::7] = -math.inf
    theirs = transformers.TopPLogitsWarper(top_p)(None, logits[None].double() / temperature)[0].softmax(0)
    ours = probabilities(logits, Sampling(temperature=temperature, top_p=top_p))
    torch.testing.assert_close(ours.sort().values, theirs.sort().values)


@given(st.integers(0, 99), st.floats(0.5, 2), st.floats(0, 1))
def test_repetition_penalty_and_min_p_are_those_of_transformers(seed, penalty, min_p):
    logits = torch.randn(1, 50, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    theirs = transformers.RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([[3, 4, 4, 9]]), logits.clone())
    theirs = transformers.MinPLogitsWarper(min_p)(None, theirs / 0.7)
    sampling = Sampling(temperature=0.7, min_p=min_p, repetition_penalty=penalty)
    penalize(logits[0], [3, 4], [4, 9], sampling)
    torch.testing.assert_close(probabilities(logits[0], sampling), theirs[0].softmax(0))


def test_openais_penalties_count_the_answer_only():
    penalize(logits := torch.zeros(4), [0], [1, 2, 2], Sampling(presence_penalty=1, frequency_penalty=0.25))
    assert logits.tolist() == [0, -1.25, -1.5, 0]


def test_likelihoods_are_those_of_transformers(source, load):  # noqa: F811
    request = Request(IDS[:70], Sampling(3, 3, repetition_penalty=2), top_log_probs=2, wants_prompt_log_probs=True)
    finished(Engine(load(source), source.tokenizer), request)
    ids = request.prompt + request.tokens
    expected = load_model(source, "cpu", torch.float32)(torch.tensor([ids])).logits[0].log_softmax(-1).detach()
    rated = request.prompt_log_probs + request.log_probs
    assert [each.token for each in rated] == ids[1:]
    for each, row in zip(rated, expected, strict=False):
        assert each.log_prob == pytest.approx(float(row[each.token]), abs=0.03)
        assert each.top_log_probs[0][1] == pytest.approx(float(row[: len(source.tokenizer)].max()), abs=0.03)


@pytest.mark.parametrize(
    "keys", [{"top_p": 0.3}, {"top_p": 0.9}, {"top_p": 0.8, "top_k": 12}, {"top_p": 0.95, "min_p": 0.2}], ids=str
)
def test_top_p_draws_each_token_as_often_as_its_probability(keys):
    generator, count = torch.Generator().manual_seed(0), 4000
    logits = (3 * torch.randn(700, generator=generator)).round()  # with ties, also where the nucleus ends
    logits[::3] = -math.inf
    sampling = Sampling(temperature=1.3, **keys)
    drawn = torch.tensor([pick(logits, sampling, generator) for _ in range(count)]).bincount(minlength=700)
    expected = count * probabilities(logits, sampling)
    assert not drawn[expected == 0].any() and ((drawn - expected).abs() <= 4.5 * expected.sqrt()).all()
