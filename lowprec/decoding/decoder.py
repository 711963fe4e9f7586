"""Text from prompts, with one sampling for all: the engine as a recipe wants it."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from lowprec.chat.prompts import Prompt
from lowprec.decoding.answers import Answer, AnswerForm
from lowprec.decoding.backends import as_backend
from lowprec.decoding.engine import Engine
from lowprec.decoding.request import Request, check_prompt
from lowprec.decoding.sampling import Sampling


class Decoder:
    """Continues prompts with what `load_for_decoding` gave, or any transformers model, and keeps the cache."""

    def __init__(self, model: Any, tokenizer: Any, sampling: Sampling, form: AnswerForm | None = None) -> None:
        self.tokenizer, self.sampling = tokenizer, sampling
        self.engine = Engine(as_backend(model), tokenizer)
        weakref.finalize(self, self.engine.close)  # the backend may serve another decoder next
        self.context, self.stops = self.engine.backend.context, self.engine.stops
        self.form = form or AnswerForm(tokenizer, self.stops)
        self.cut_short = 0  # answers that a length limit ended
        self._generator = torch.Generator().manual_seed(sampling.seed)
        self._generated = 0

    def stream(
        self, prompt: Prompt | Sequence[int], on_reasoning: Callable[[str], object] | None = None
    ) -> Iterator[str]:
        """The answer to a prompt or its ids, in pieces of whole characters. Reasoning goes to `on_reasoning`."""
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(list(prompt))
        check_prompt(prompt.ids, self.context)
        prompt = dataclasses.replace(prompt, may_call=False)  # calls stay in the text
        request = self.form.requests(prompt, self.sampling)[0]
        request.generator = self._generator
        return self._pieces(prompt, request, on_reasoning)

    def _pieces(self, prompt: Prompt, request: Request, on_reasoning: Callable[[str], object] | None) -> Iterator[str]:
        assert request.text
        for _ in self._run([request], 1):
            if on_reasoning and (thought := request.text.take_reasoning()):
                on_reasoning(thought)
            if piece := request.text.take():
                yield piece
        if request.finish != "cancelled" and (rest := self.form.answer(prompt, request).text[request.text.taken :]):
            yield rest

    def complete(self, prompts: Sequence[Sequence[int]], batch_size: int = 1) -> Iterator[str]:
        """The text that follows each prompt, in order. Each starts from the seed, as it would alone."""
        for ids in prompts:
            check_prompt(ids, self.context)
        return (answers[0].text for answers in self.answers((Prompt(list(ids)) for ids in prompts), batch_size))

    def answers(self, prompts: Iterable[Prompt], batch_size: int = 1) -> Iterator[list[Answer]]:
        """The `form.n` answers to each prompt, in order. A blank prompt gets none."""
        early: dict[int, list[Answer]] = {}  # those that ended before an earlier prompt's
        due = 0
        for row, several in self.answers_as_finished(prompts, batch_size):
            early[row] = several
            while due in early:
                yield early.pop(due)
                due += 1

    def answers_as_finished(self, prompts: Iterable[Prompt], batch_size: int = 1) -> Iterator[tuple[int, list[Answer]]]:
        """The same answers, each prompt's as soon as they end, with that prompt's number."""
        form, sampling = self.form, self.sampling
        pending: dict[int, tuple[Prompt, list[Request]]] = {}

        def requests() -> Iterator[Request]:
            for row, prompt in enumerate(prompts):
                pending[row] = prompt, form.requests(prompt, sampling) if prompt.ids else []
                yield from pending[row][1]

        for _ in itertools.chain(self._run(requests(), batch_size), [None]):
            for row in [row for row, (_, own) in pending.items() if all(request.finish for request in own)]:
                prompt, finished = pending.pop(row)
                yield row, [form.answer(prompt, request) for request in finished]

    def tokens(
        self, prompts: Sequence[Sequence[int]], generators: Sequence[torch.Generator]
    ) -> Iterator[tuple[int, int]]:
        """(row, token) for each token that follows a batch of prompts, up to but not including its stop token."""
        pairs = enumerate(zip(prompts, generators, strict=True))
        rows = {Request(list(ids), self.sampling, generator): row for row, (ids, generator) in pairs}
        for request in self._run(list(rows), len(rows)):
            if request.finish != "stop":
                yield rows[request], request.tokens[-1]

    def _run(self, requests: Iterable[Request], batch_size: int) -> Iterator[Request]:
        """A request each time that it advances. They are drawn only as the engine is about to need them."""
        if self.engine.busy:  # with an answer that the caller stopped reading
            self.engine.close()
        self.engine.batch_size, upcoming = batch_size, iter(requests)
        lengths: dict[Request, int] = {}  # of the unfinished answers, as last seen
        try:
            while True:
                for request in itertools.islice(upcoming, batch_size - self.engine.waiting):
                    lengths[self.engine.add(request)] = 0
                if not self.engine.busy:
                    break
                for request in self.engine.step():
                    if request.failure:
                        raise request.failure
                    self._generated += len(request.tokens) - lengths.pop(request)
                    if request.finish == "length":
                        self.cut_short += 1
                    if not request.finish:
                        lengths[request] = len(request.tokens)
                    yield request
        finally:
            for request in lengths:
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
