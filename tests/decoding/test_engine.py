"""Whatever joins or leaves a batch, on every backend, an answer is the one that transformers gives alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from lowprec.decoding.backends import as_backend, cuda_graph, each_backend
from lowprec.decoding.backends.cpu import CpuBackend
from lowprec.decoding.decoder import Decoder
from lowprec.decoding.engine import Engine
from lowprec.decoding.request import Request
from lowprec.decoding.sampling import Sampling
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.models.weights import weight_reader
from tests import tiny_models
from tests.decoding.test_cpu_backend import CPU, IDS, error, source_of


@pytest.fixture(params=list(each_backend()), ids=lambda backend: backend.__name__)
def load(request, monkeypatch):
    monkeypatch.setattr(cuda_graph, "capture", lambda step, inputs: make_fx(step)(inputs))
    dtype = torch.float16 if request.param is CpuBackend else torch.float32
    if request.param is CpuBackend and not CpuBackend.suits(CPU, dtype):
        pytest.skip("needs the compiled kernels")
    return lambda source: as_backend(request.param.load(source, CPU, dtype, None))


def finished(engine, *requests):
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
    return [request.tokens for request in requests]


def request(start, length, seed):
    return Request(IDS[start : start + length], Sampling(2 + seed, temperature=seed % 2, seed=seed))


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["llama", "gemma2"])
def test_requests_join_and_leave_at_any_time(arch, load, tmp_path):
    source = source_of(arch, tmp_path)
    engine, reference = Engine(load(source), source.tokenizer, 3), load(source)
    arrivals = st.tuples(st.sampled_from([0, 9]), st.sampled_from([1, 6, 14, 25]), st.integers(0, 5))

    @settings(max_examples=6)
    @given(st.lists(st.tuples(arrivals, st.integers(0, 2), st.booleans()), min_size=4, max_size=6))
    def check(events):
        requests = []
        for arrival, steps, cancels in events:
            requests.append(engine.add(request(*arrival)))
            for _ in range(steps):
                engine.step()
            if cancels and steps == 1:
                engine.cancel(requests[len(requests) // 2])
        finished(engine)
        for (arrival, _, _), ours in zip(events, requests, strict=True):
            [alone] = finished(single := Engine(reference, source.tokenizer), request(*arrival))
            single.close()
            assert ours.tokens == (alone[: len(ours.tokens)] if ours.finish == "cancelled" else alone)

    check()
    assert len(engine.backend._sequences) <= 3 + (not engine.backend.can_rewind)  # the trunk


def test_a_shared_start_is_computed_once(load, tmp_path):
    source = source_of("llama", tmp_path)
    engine = Engine(load(source), source.tokenizer, 2)
    finished(engine, *(Request([*IDS[:50], 260 + row, 5], Sampling(2, 2)) for row in range(5)))
    assert engine.prompts.tokens == 50 + 5 * 2


@pytest.mark.parametrize("arch", ["llama", "gemma2", "lfm2", "qwen3_5"])
def test_what_64_prompts_share_is_computed_once(arch, tmp_path):
    """Also where the state is recurrent, and cannot go back to the end of what is shared."""
    if not CpuBackend.suits(CPU, torch.float16):
        pytest.skip("needs the compiled kernels")
    source = source_of(arch, tmp_path, max_position_embeddings=1024)
    prompts = [[*(IDS * 550)[:550], 100 + row, 5] for row in range(64)]
    decoder = Decoder(backend := CpuBackend(source, torch.float16), source.tokenizer, Sampling(2, 2))
    answers = list(decoder.complete(prompts, batch_size=16))
    assert decoder.report()["prompt_tokens"] == 550 + 64 * 2 and len(backend._sequences) <= 16 + 1
    assert answers[-1:] == list(Decoder(backend, source.tokenizer, Sampling(2, 2)).complete(prompts[-1:]))


def test_a_fork_goes_its_own_way(load, tmp_path):
    source = source_of("llama", tmp_path)
    backend = load(source)
    backend.logits({(first := backend.new()): IDS[:40]})
    second, other = backend.fork(first, 35), IDS[:35] + IDS[100:103]
    assert error(backend.logits({second: other}, 3), source, other) < 0.006
    assert error(backend.logits({first: IDS[:41]}), source, IDS[:41]) < 0.006
    assert backend.computed == 44


def test_recurrent_state_is_never_rewound(tmp_path):
    source = open_model(tiny_models.build("mamba", tmp_path))
    backend = as_backend(load_model(source, CPU, torch.float32))
    backend.logits({(sequence := backend.new()): IDS[:20]})
    with pytest.raises(ValueError, match="cannot be forked"):
        backend.fork(sequence, 10)
    assert not backend.can_rewind and error(backend.logits({sequence: IDS[:12]}), source, IDS[:12]) < 1e-4


@pytest.mark.parametrize("arch", ["qwen2", "gpt2"])
def test_new_weights_replace_the_old_and_all_that_they_computed(arch, load, tmp_path):
    old, new = source_of(arch, tmp_path / "old"), source_of(arch, tmp_path / "new", initializer_range=0.1)
    backend = load(old)
    sequence = backend.new()
    for length in (20, 21):
        backend.logits({sequence: IDS[:length]})
    backend.take_weights(weight_reader(new))
    for length in (22, 23):
        assert error(backend.logits({sequence: IDS[:length]}), new, IDS[:length]) < 0.006


def test_each_request_has_its_own_mask(load, tmp_path):
    class Counting:
        next = 100

        def apply(self, logits):
            logits[torch.arange(len(logits)) != self.next] = -torch.inf

        def forced_tokens(self, to_the_end):
            return []

        def advance(self, token):
            self.next = token + 1

    source = source_of("llama", tmp_path)
    engine = Engine(load(source), source.tokenizer, 2)
    masked, free = finished(engine, Request(IDS[:5], Sampling(4), mask=Counting()), Request(IDS[:5], Sampling(4)))
    assert masked == [100, 101, 102, 103] and [free] == finished(engine, Request(IDS[:5], Sampling(4)))


def for_group(group, prompt, new_tokens=4, seed=0):
    return Request(list(prompt), Sampling(new_tokens, new_tokens, temperature=1.0, seed=seed), group=group)


def text_of(length, first):
    return [first, *(IDS * length)[: length - 1]]


@pytest.fixture
def taking_turns(tmp_path):
    if not CpuBackend.suits(CPU, torch.float16):
        pytest.skip("needs the compiled kernels")

    def make(batch_size, arch="llama", chunked_prefill=True):
        source = source_of(arch, tmp_path / f"{arch}{chunked_prefill}", max_position_embeddings=1024)
        return Engine(CpuBackend(source, torch.float16), source.tokenizer, batch_size, chunked_prefill)

    return make


def tokens_until_it_starts(engine, request):
    before = engine.backend.computed
    engine.add(request)
    while not request.tokens:
        engine.step()
    return engine.backend.computed - before


@pytest.mark.parametrize("steps", [1, 30, 120])
def test_a_short_prompt_goes_before_long_ones_even_when_they_fill_the_batch(steps, taking_turns):
    engine = taking_turns(4)
    for group in range(6):
        engine.add(for_group(group, text_of(500, 100 + group), 300))
    for _ in range(steps):
        engine.step()
    assert tokens_until_it_starts(engine, for_group("short", text_of(10, 99))) <= 10 + 4


def test_others_take_places_from_a_group_that_has_them_all(taking_turns):
    engine = taking_turns(4)
    for seed in range(128):
        engine.add(for_group("many", IDS[:20], 200, seed))
    for _ in range(10):
        engine.step()
    for group in range(3):
        assert tokens_until_it_starts(engine, for_group(group, text_of(10, 99 - group), 200)) <= 10 + 5


def test_short_prompts_do_not_keep_a_long_one_waiting_for_good(taking_turns):
    engine = taking_turns(2)
    long = engine.add(for_group("long", text_of(100, 99)))
    for group in range(1000):
        engine.add(for_group(group, text_of(30, 100 + group % 100), 1))
        engine.step()
        if long.tokens:
            break
    assert long.tokens and group > 10


def test_a_cancelled_prompt_stops_within_a_chunk(taking_turns):
    engine = taking_turns(4)
    long = engine.add(for_group(0, text_of(500, 99)))
    engine.step()
    engine.cancel(long)
    assert not engine.busy and engine.backend.computed == engine.backend.prefill_chunk


@pytest.mark.parametrize("arch", ["llama", "lfm2"])
def test_chunks_turns_and_preemption_change_no_answer(arch, taking_turns):
    engine, alone = taking_turns(3, arch), taking_turns(1, arch, chunked_prefill=False)
    arrivals = st.tuples(st.sampled_from([1, 33, 70, 300]), st.integers(1, 4), st.integers(0, 8), st.booleans())

    @settings(max_examples=8)
    @given(st.lists(arrivals, min_size=3, max_size=5))
    def check(groups):
        pairs = []
        for group, (length, answers, steps, scores) in enumerate(groups):
            for seed in range(answers):
                pairs.append([for_group(group, text_of(length, 100 + group % 2), 12, seed) for _ in range(2)])
                for each in pairs[-1]:
                    each.wants_prompt_log_probs = scores and not seed
                engine.add(pairs[-1][0])
            for _ in range(steps):
                engine.step()
                assert len(engine.backend._sequences) <= 3 + 1 + (not engine.backend.can_rewind)
        finished(engine)
        for ours, reference in pairs:
            finished(alone, reference)
            assert (ours.tokens, ours.prompt_log_probs) == (reference.tokens, reference.prompt_log_probs)

    check()


def test_every_backend_takes_a_prompt_in_chunks(load, tmp_path, monkeypatch):
    source = source_of("llama", tmp_path)
    monkeypatch.setattr(type(backend := load(source)), "prefill_chunk", 8)
    chunked = Engine(backend, source.tokenizer, 2, chunked_prefill=True)
    assert finished(chunked, request(0, 30, 4)) == finished(Engine(load(source), source.tokenizer), request(0, 30, 4))
    assert chunked.prompts.tokens == 30
