"""The one decoding loop. Requests join and leave a running batch, each with its own sampling and token mask."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowprec.chat.stop_tokens import stop_tokens
from lowprec.decoding.backends.base import Backend, Sequence, shared_length
from lowprec.decoding.choosing import Chooser
from lowprec.decoding.request import Request, TokenLogProbs, check_prompt
from lowprec.decoding.scheduler import Scheduler
from lowprec.decoding.speculative import PromptLookup
from lowprec.errors import ConfigError, RunError
from lowprec.kernels.threads import following_load

LOG_PROB_CHUNK = 64  # a prompt's tokens whose logits exist together
_CHUNKS_BETWEEN_TOKENS = 8  # of prompts, before the running answers each get another token
_SHORTEST_PREFIX = 16  # tokens: fewer are quicker to compute again than to set aside


@dataclass
class Pace:
    tokens: int = 0
    seconds: float = 0.0

    @property
    def per_second(self) -> float | None:
        return self.tokens / self.seconds if self.tokens else None


class Engine:
    """`add` requests, and call `step` while it is `busy`.

    It holds at most `batch_size` sequences. Those of finished requests are kept until their place is needed, and a new
    request starts from whichever sequence has seen the most of its prompt. Where a sequence cannot go back to fewer
    tokens, one more is held, the cached prefix: it stops at the end of what several prompts begin with.

    With `chunked_prefill` a step is short: one chunk of one prompt, or one token of each answer. Groups then
    take turns as `Scheduler` says, which has one spare place beyond the batch.
    """

    def __init__(self, backend: Backend, tokenizer: Any, batch_size: int = 1, chunked_prefill: bool = False) -> None:
        self.backend, self.batch_size = backend, batch_size
        self._chunk = backend.prefill_chunk if chunked_prefill else None
        self.stops = stop_tokens(tokenizer, backend.generation_config)
        self.prompts, self.decoding = Pace(), Pace()  # a prompt's time includes its first new token
        self.vocabulary = max(tokenizer.get_vocab().values()) + 1
        suppressed = getattr(backend.generation_config, "suppress_tokens", None) or ()
        self._chooser = Chooser(self.vocabulary, self.stops, backend.dtype, suppressed)
        self.speculates = backend.is_native and backend.can_rewind
        self._lookup: PromptLookup | None = None
        self._scheduler = Scheduler(self._uncached, self._chunk)
        self._running: dict[Request, Sequence] = {}
        self._fork_points: dict[Request, int] = {}  # of those that are still in their prefill
        self._prefilled = 0  # tokens, since the answers last advanced
        self._kept: list[Sequence] = []  # oldest first
        self._cached_prefix: Sequence | None = None

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._running)

    @property
    def waiting(self) -> int:
        return self._scheduler.count

    @property
    def running(self) -> int:
        return len(self._running)

    def add(self, request: Request) -> Request:
        check_prompt(request.prompt, self.backend.context)
        if request.generator is None:
            request.generator = torch.Generator().manual_seed(request.sampling.seed)
        self._scheduler.add(request)
        return request

    def cancel(self, request: Request) -> None:
        """End a request, unless it has ended already."""
        if request.finish is None:
            request.finish = "cancelled"
            if request in self._running:
                self._release(request)
            self._scheduler.remove(request)

    def close(self) -> None:
        """Cancel every request, and give the backend its memory back."""
        for request in [*self._scheduler.waiting(), *self._running]:
            self.cancel(request)
        while self._kept:
            self.backend.free(self._kept.pop())
        self._replace_prefix(None)

    def step(self) -> list[Request]:
        """Returns the requests that got a token. Without chunked prefill, that is all that there is room for."""
        with following_load(self.backend.is_native):
            return self._short_step(self._chunk) if self._chunk else self._whole_step()

    def _whole_step(self) -> list[Request]:
        advanced = self._decode()
        for _ in range(min(self.waiting, self.batch_size - len(self._running))):
            request = self._next_to_prefill()
            assert request
            while not self._prefill(request):
                pass
            advanced.append(request)
        return advanced

    def _short_step(self, chunk: int) -> list[Request]:
        has_answers = len(self._running) > len(self._fork_points)
        if has_answers and self._prefilled >= _CHUNKS_BETWEEN_TOKENS * chunk:
            return self._decode()
        if (request := self._next_to_prefill()) is None:
            return self._decode()
        return [request] if self._prefill(request) else []

    def _decode(self) -> list[Request]:
        self._prefilled = 0
        if requests := [request for request in self._running if request not in self._fork_points]:
            with self._timing(self.decoding, len(requests)):
                self._advance(requests)
        return requests

    def _next_to_prefill(self) -> Request | None:
        """The request whose turn it is, in a place of its own."""
        request, preempted = self._scheduler.next_turn(self.batch_size)
        if preempted:
            self._release(preempted)
        if request and request not in self._running:
            ids = request.prompt + request.tokens
            with self._timing(self.prompts):
                self._fork_points[request] = self._fork_point(request.prompt)
                self._running[request] = sequence = self._sequence_for(ids)
            if not (request.wants_prompt_log_probs or request.tokens):
                request.cached = self.backend.reusable(sequence, ids)
            if self._fork_points[request] < request.cached + _SHORTEST_PREFIX:
                self._fork_points[request] = 0
        return request

    def _prefill(self, request: Request) -> bool:
        """Compute the next part of its text. Returns whether it has advanced, as it does after the last."""
        computed = self.backend.computed
        with self._timing(self.prompts):
            try:
                is_ready = not self._score_prompt(request) and not self._compute_chunk(request)
            except RunError as error:
                self._finish(request, error)
                return True
            if is_ready:
                del self._fork_points[request]
                self._scheduler.end_turn(request)
                self._advance([request])
        self._prefilled += self.backend.computed - computed
        self._scheduler.tick(self.backend.computed - computed)
        return is_ready

    def _compute_chunk(self, request: Request) -> bool:
        """False if what is left is the last chunk, whose logits give a token."""
        backend, sequence, ids = self.backend, self._running[request], request.prompt + request.tokens
        start, end, fork_point = backend.reusable(sequence, ids), len(ids), self._fork_points[request]
        if self._chunk and (backend.continues_with_several or not backend.computed):  # it knows after its first call
            end = start + self._chunk
            if backend.is_long(len(ids)):  # a shorter text would get other rotary angles
                end = max(end, (backend.longrope_threshold or 0) + 1)
        if start < fork_point:
            end = min(end, fork_point)
        if end >= len(ids):
            return False
        backend.logits({sequence: ids[:end]})
        if end == fork_point:
            self._replace_prefix(backend.fork(sequence, fork_point))
            self._fork_points[request] = 0
        return True

    def _uncached(self, request: Request) -> int:
        """How many tokens would have to be computed if it started now."""
        ids = request.prompt + request.tokens
        if request.wants_prompt_log_probs and not request.tokens:
            return len(ids)
        return len(ids) - max((self.backend.reusable(each, ids) for each in self._held), default=0)

    def _release(self, request: Request) -> None:
        self._kept.append(self._running.pop(request))
        self._fork_points.pop(request, None)

    @contextlib.contextmanager
    def _timing(self, pace: Pace, tokens: int = 0) -> Iterator[None]:
        """Counts those `tokens`, or else the computed ones."""
        began, computed = time.perf_counter(), self.backend.computed
        yield
        pace.seconds += time.perf_counter() - began
        pace.tokens += tokens or self.backend.computed - computed

    @property
    def _held(self) -> list[Sequence]:
        return [*self._kept, *self._running.values(), *filter(None, [self._cached_prefix])]

    def _fork_point(self, prompt: list[int]) -> int:
        """Where a cached prefix for `prompt` and those like it should end, or 0 if none would help."""
        if self.backend.can_rewind or not self.backend.continues_with_several:
            return 0
        others = [*(each.tokens for each in self._held), *(each.prompt for each in self._scheduler.waiting())]
        known = max((self.backend.reusable(each, prompt) for each in self._held), default=0)
        shared = (shared_length(prompt[:-1], other) for other in others)
        return min((length for length in shared if length >= known + _SHORTEST_PREFIX), default=0)

    def _replace_prefix(self, prefix: Sequence | None) -> None:
        if self._cached_prefix:
            self.backend.free(self._cached_prefix)
        self._cached_prefix = prefix

    def _sequence_for(self, prompt: list[int]) -> Sequence:
        """A sequence that has seen as much of `prompt` as any has."""
        seen = {each: self.backend.reusable(each, prompt) for each in self._held}
        donor = max(seen, key=seen.__getitem__, default=None)
        is_full = len(self._kept) + len(self._running) >= self.batch_size
        if donor in self._kept and (is_full or seen[donor] == len(donor.tokens)):
            self._kept.remove(donor)
            return donor
        if is_full and self._kept:  # none is kept if this is the spare place
            self.backend.free(self._kept.pop(0))
        return self.backend.fork(donor, seen[donor]) if donor and seen[donor] else self.backend.new()

    def _score_prompt(self, request: Request) -> bool:
        """Add to its `prompt_log_probs`. False if it needs no more."""
        start = 1 + len(request.prompt_log_probs)
        if not request.wants_prompt_log_probs or start >= len(request.prompt):
            return False
        tokens = request.prompt[start : start + min(self._chunk or LOG_PROB_CHUNK, LOG_PROB_CHUNK)]
        before_the_last = request.prompt[: start + len(tokens) - 1]
        logits = self.backend.logits({self._running[request]: before_the_last}, len(tokens)).cpu()
        self._chooser.check_finite(logits)
        for token, row in zip(tokens, logits, strict=True):
            log_probs = self._chooser.log_probs(row)
            request.prompt_log_probs.append(TokenLogProbs.of(token, log_probs, request.top_log_probs or 0))
        return True

    def _next_logits(self, requests: list[Request]) -> Tensor:
        texts = {self._running[request]: request.prompt + request.tokens for request in requests}
        # A batch already shares the reading of the weights, which is all that speculation saves.
        if not (self.speculates and len(self._running) == 1 and requests[0].tokens):
            self._lookup = None
            return self.backend.logits(texts)
        [(sequence, ids)] = texts.items()
        if self._lookup is None or self._lookup.sequence is not sequence:
            self._lookup = PromptLookup(self.backend, sequence)
        return self._lookup.logits(ids)

    def _advance(self, requests: list[Request]) -> None:
        choices = self._chooser.choose(requests, self._next_logits(requests))
        for request, choice in zip(requests, choices, strict=True):
            try:
                if isinstance(choice, Exception):
                    raise choice
                self._record(request, choice)
                self._jump_forward(request)
            except (ConfigError, RunError) as error:
                self._finish(request, error)
            else:
                if request.finish:
                    self._finish(request)

    def _jump_forward(self, request: Request) -> None:
        """Take the tokens that its grammar forces. They need no logits, and are computed with the next step's."""
        if request.mask is None or request.finish or request.top_log_probs is not None:
            return
        # Within a sampled answer, leaving out a draw would change the later ones.
        goes_on = request.sampling.temperature == 0 and self.backend.is_native
        for token in request.mask.forced_tokens(to_the_end=not goes_on):
            if not request.finish:
                self._record(request, token)

    def _finish(self, request: Request, failure: ConfigError | RunError | None = None) -> None:
        if failure:
            request.finish, request.failure = "failed", failure
        self._release(request)
        self._scheduler.remove(request)
        request.mask = None  # whose matchers may have grown large
        if request.text:
            request.text.end()

    def _record(self, request: Request, token: int) -> None:
        if token in self.stops:
            request.finish = "stop"
            return
        request.tokens.append(token)
        is_complete = request.mask and request.mask.advance(token)
        met_stop_text = request.text and request.text.add(token)
        room = (self.backend.context or math.inf) - len(request.prompt)
        if is_complete or met_stop_text:
            request.finish = "stop"
        elif len(request.tokens) >= min(request.sampling.max_new_tokens, room):
            request.finish = "length"
