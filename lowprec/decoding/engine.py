"""The one decoding loop. Requests join and leave a running batch, each with its own sampling and token mask."""

import collections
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
from lowprec.decoding.speculative import PromptLookup
from lowprec.errors import RunError
from lowprec.kernels.threads import following_load

_LOG_PROB_CHUNK = 64  # a prompt's tokens whose logits exist together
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
    """

    def __init__(self, backend: Backend, tokenizer: Any, batch_size: int = 1) -> None:
        self.backend, self.batch_size = backend, batch_size
        self.stops = stop_tokens(tokenizer, backend.generation_config)
        self.prompts, self.decoding = Pace(), Pace()  # a prompt's time includes its first new token
        self.vocabulary = max(tokenizer.get_vocab().values()) + 1
        suppressed = getattr(backend.generation_config, "suppress_tokens", None) or ()
        self._chooser = Chooser(self.vocabulary, self.stops, backend.dtype, suppressed)
        self.speculates = backend.is_native and backend.can_rewind
        self._lookup: PromptLookup | None = None
        self._waiting: collections.deque[Request] = collections.deque()
        self._running: dict[Request, Sequence] = {}
        self._kept: list[Sequence] = []  # oldest first
        self._cached_prefix: Sequence | None = None

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> Request:
        check_prompt(request.prompt, self.backend.context)
        if request.generator is None:
            request.generator = torch.Generator().manual_seed(request.sampling.seed)
        self._waiting.append(request)
        return request

    def cancel(self, request: Request) -> None:
        """End a request, unless it has ended already."""
        if request.finish is None:
            request.finish = "cancelled"
            if request in self._running:
                self._kept.append(self._running.pop(request))
            elif request in self._waiting:
                self._waiting.remove(request)

    def close(self) -> None:
        """Cancel every request, and give the backend its memory back."""
        for request in [*self._waiting, *self._running]:
            self.cancel(request)
        while self._kept:
            self.backend.free(self._kept.pop())
        self._replace_prefix(None)

    def step(self) -> list[Request]:
        """Choose one token for each running request, and for each waiting one that there is room for; return those."""
        with following_load(self.backend.is_native):
            return self._step()

    def _step(self) -> list[Request]:
        advanced = list(self._running)
        if advanced:
            with self._timing(self.decoding, len(advanced)):
                self._advance(advanced)
        for _ in range(min(len(self._waiting), self.batch_size - len(self._running))):
            with self._timing(self.prompts):
                request = self._waiting.popleft()
                fork_point = self._fork_point(request.prompt)
                self._running[request] = sequence = self._sequence_for(request.prompt)
                if request.wants_prompt_log_probs:
                    self._prompt_log_probs(request, sequence)
                else:
                    request.cached = self.backend.reusable(sequence, request.prompt)
                    if fork_point >= request.cached + _SHORTEST_PREFIX:
                        self.backend.logits({sequence: request.prompt[:fork_point]})
                        self._replace_prefix(self.backend.fork(sequence, fork_point))
                self._advance([request])
            advanced.append(request)
        return advanced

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
        others = [*(each.tokens for each in self._held), *(each.prompt for each in self._waiting)]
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
        if is_full:
            self.backend.free(self._kept.pop(0))
        return self.backend.fork(donor, seen[donor]) if donor and seen[donor] else self.backend.new()

    def _prompt_log_probs(self, request: Request, sequence: Sequence) -> None:
        for start in range(1, len(request.prompt), _LOG_PROB_CHUNK):
            tokens = request.prompt[start : start + _LOG_PROB_CHUNK]
            before_the_last = request.prompt[: start + len(tokens) - 1]
            logits = self.backend.logits({sequence: before_the_last}, len(tokens)).cpu()
            self._chooser.check_finite(logits)
            for token, row in zip(tokens, logits, strict=True):
                log_probs = self._chooser.log_probs(row)
                request.prompt_log_probs.append(TokenLogProbs.of(token, log_probs, request.top_log_probs or 0))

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
                if isinstance(choice, RunError):
                    raise choice
                self._record(request, choice)
            except RunError as error:
                request.finish, request.failure = "failed", str(error)
            if request.finish:
                self._kept.append(self._running.pop(request))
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
