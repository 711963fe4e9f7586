"""Text from prompts, with one sampling for all: the engine as a recipe wants it."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lowprec.decoding.backends import as_backend
from lowprec.decoding.engine import Engine
from lowprec.decoding.request import Request, check_prompt
from lowprec.decoding.sampling import Sampling
from lowprec.decoding.text import whole_characters


class Decoder:
    """Continues prompts with what `load_for_decoding` gave, or any transformers model, and keeps the cache."""

    def __init__(self, model: Any, tokenizer: Any, sampling: Sampling) -> None:
        self.tokenizer, self.sampling = tokenizer, sampling
        self.engine = Engine(as_backend(model), tokenizer)
        weakref.finalize(self, self.engine.close)  # the backend may serve another decoder next
        self.context, self.stops = self.engine.backend.context, self.engine.stops
        self.cut_short = 0  # answers that a length limit ended
        self._generator = torch.Generator().manual_seed(sampling.seed)
        self._generated = 0

    def stream(self, ids: Sequence[int]) -> Iterator[str]:
        """The text that follows `ids`, in pieces of whole characters."""
        check_prompt(ids, self.context)
        return whole_characters(self.tokenizer, (token for _, token in self.tokens([ids], [self._generator])))

    def complete(self, prompts: Sequence[Sequence[int]], batch_size: int = 1) -> Iterator[str]:
        """The text that follows each prompt, in order. Each starts from the seed, as it would alone."""
        requests = [Request(list(ids), self.sampling) for ids in prompts]
        done = 0
        for _ in self._run(requests, batch_size):
            while done < len(requests) and requests[done].finish:
                yield "".join(whole_characters(self.tokenizer, requests[done].tokens))
                done += 1

    def tokens(
        self, prompts: Sequence[Sequence[int]], generators: Sequence[torch.Generator]
    ) -> Iterator[tuple[int, int]]:
        """(row, token) for each token that follows a batch of prompts, up to but not including its stop token."""
        pairs = enumerate(zip(prompts, generators, strict=True))
        rows = {Request(list(ids), self.sampling, generator): row for row, (ids, generator) in pairs}
        for request in self._run(list(rows), len(rows)):
            if request.finish != "stop":
                yield rows[request], request.tokens[-1]

    def _run(self, requests: list[Request], batch_size: int) -> Iterator[Request]:
        """A request each time that it advances."""
        if self.engine.busy:  # with an answer that the caller stopped reading
            self.engine.close()
        self.engine.batch_size = batch_size
        try:
            for request in requests:
                self.engine.add(request)
            while self.engine.busy:
                for request in self.engine.step():
                    self._generated += request.finish != "stop"
                    self.cut_short += request.finish == "length"
                    yield request
        finally:
            for request in requests:
                self.engine.cancel(request)

    def report(self) -> dict[str, Any]:
        """Counts and speeds so far. A prompt's time includes its first new token; cached tokens do not count."""
        return {
            "prompt_tokens": self.engine.prompts.tokens,
            "new_tokens": self._generated,
            "prompt_tokens_per_second": self.engine.prompts.per_second,
            "decode_tokens_per_second": self.engine.decoding.per_second,
        }


def stream(model: Any, tokenizer: Any, ids: Sequence[int], sampling: Sampling) -> Iterator[str]:
    """The text with which `model` continues `ids`, in pieces of whole characters."""
    return Decoder(model, tokenizer, sampling).stream(ids)
