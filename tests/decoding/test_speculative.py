"""Guessing ahead takes fewer passes, and gives the same answer to the bit."""

import pytest
import torch

from lowprec.decoding.backends.cpu import CpuBackend
from lowprec.decoding.engine import Engine
from lowprec.decoding.request import Request
from lowprec.decoding.sampling import Sampling
from tests.decoding.test_cpu_backend import CPU, IDS, LONGROPE, ORIGINAL, source_of

pytestmark = pytest.mark.skipif(not CpuBackend.suits(CPU, torch.float16), reason="needs the compiled kernels")


class Copying:
    """A mask under which an answer repeats its prompt, except that every ninth token is free."""

    def __init__(self, prompt):
        self.prompt, self.place = prompt, 0

    def apply(self, logits):
        if self.place % 9 != 8:
            logits[self.prompt[self.place % len(self.prompt)]] += 1000

    def forced_tokens(self, to_the_end):
        return []

    def advance(self, token):
        self.place += 1
        return False


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("arch", "changes"),
    [("gemma2", {"max_position_embeddings": 64}), ("phi3", {"rope_parameters": LONGROPE} | ORIGINAL)],
)
def test_the_answer_and_its_likelihoods_are_the_same(arch, changes, temperature, tmp_path, monkeypatch):
    source, prompt = source_of(arch, tmp_path, **changes), IDS[:16]
    backend, passes, results = CpuBackend(source, torch.float16), [], []
    compute = backend._compute
    monkeypatch.setattr(backend, "_compute", lambda work, last: passes[-1].append(work) or compute(work, last))
    for speculates in (False, True):
        engine = Engine(backend, source.tokenizer)
        engine.speculates = speculates
        passes.append([])
        for _ in range(2):  # the second finds the first's speculates in the cache
            request = engine.add(Request(prompt, Sampling(60, 60, temperature), mask=Copying(prompt), top_log_probs=3))
            while engine.busy:
                engine.step()
            results.append((request.tokens, request.log_probs, request.finish))
        assert engine.decoding.tokens == 2 * (len(request.tokens) - 1)
    assert all(result == results[0] for result in results)
    assert len(passes[1]) < 0.8 * len(passes[0])
    assert max(len(work.ids) for [work] in passes[1]) <= backend.context
