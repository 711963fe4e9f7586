"""From a batch's logits to each request's next token, wherever the logits are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lowprec.decoding.request import Request, TokenLogProbs
from lowprec.decoding.sampling import penalize, pick, pick_on_device
from lowprec.errors import ConfigError, RunError

Choice = int | ConfigError | RunError  # a failure ends only its own request


@dataclass(frozen=True)
class Chooser:
    vocabulary: int  # logits beyond it are spare, and have no text
    stops: list[int]
    dtype: torch.dtype
    suppressed: Sequence[int] = ()  # tokens that the model's makers bar, such as those of images

    def choose(self, requests: list[Request], logits: Tensor) -> list[Choice]:
        """Also adds to the log_probs of the requests that keep them. `logits` are overwritten."""
        choices: dict[Request, Choice] = {}
        queued: dict[Request, Tensor] = {}
        for request, row in zip(requests, logits, strict=True):
            try:
                if logits.is_cpu:
                    choices[request] = self._choose_on_cpu(request, row)
                else:
                    queued[request] = self._queue(request, row)
            except (ConfigError, RunError) as error:
                choices[request] = error
        if queued:  # one read serves the whole batch
            results = torch.cat(list(queued.values())).cpu().split([len(each) for each in queued.values()])
            choices |= {each: self._taken(each, result.tolist()) for each, result in zip(queued, results, strict=True)}
        return [choices[request] for request in requests]

    def log_probs(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(0)[: self.vocabulary]

    def check_finite(self, logits: Tensor) -> None:
        if not np.isfinite(logits.numpy().max(-1)).all():
            raise self._not_finite()

    def _not_finite(self) -> RunError:
        remedy = "It overflows fp16: use dtype=bf16 or fp32." if self.dtype == torch.float16 else "Check its weights."
        return RunError(f"The model's output is NaN or infinite. {remedy}")

    def _requested_log_probs(self, request: Request, row: Tensor) -> Tensor | None:
        return None if request.top_log_probs is None else self.log_probs(row / request.log_prob_temperature)

    def _allowed(self, request: Request, logits: Tensor) -> Tensor:
        """The logits after the request's penalties, least length and mask."""
        penalize(logits, request.prompt, request.tokens, request.sampling)
        may_stop = len(request.tokens) >= request.sampling.min_new_tokens
        for token in self.suppressed if may_stop else (*self.suppressed, *self.stops):
            logits[token : token + 1].fill_(-math.inf)
        if request.mask and logits.is_cpu:
            request.mask.apply(logits)
        elif request.mask:
            request.mask.apply(on_cpu := logits.cpu())
            logits.copy_(on_cpu)
        return logits

    def _choose_on_cpu(self, request: Request, row: Tensor) -> int:
        assert request.generator
        self.check_finite(logits := row[: self.vocabulary])
        log_probs = self._requested_log_probs(request, row)
        token = pick(self._allowed(request, logits), request.sampling, request.generator)
        if log_probs is not None:
            request.log_probs.append(TokenLogProbs.of(token, log_probs, request.top_log_probs or 0))
        return token

    def _queue(self, request: Request, row: Tensor) -> Tensor:
        """The largest logit, the token, and any log_probs. fp32 holds every token's number exactly."""
        assert request.generator
        logits = row[: self.vocabulary]
        largest, log_probs = logits.amax(0, keepdim=True), self._requested_log_probs(request, row)
        token = pick_on_device(self._allowed(request, logits), request.sampling, request.generator)
        parts = [largest, token]
        if log_probs is not None:
            parts += [log_probs.gather(0, token), *log_probs.topk(min(request.top_log_probs or 0, len(log_probs)))]
        return torch.cat([part.float() for part in parts])

    def _taken(self, request: Request, numbers: list[float]) -> Choice:
        largest, token, *scored = numbers
        if not math.isfinite(largest):
            return self._not_finite()
        if scored:
            log_prob, *top_log_probs = scored
            count = len(top_log_probs) // 2
            pairs = zip(map(int, top_log_probs[count:]), top_log_probs[:count], strict=True)
            request.log_probs.append(TokenLogProbs(int(token), log_prob, list(pairs)))
        return int(token)
