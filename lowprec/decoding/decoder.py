"""The decoding loop."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lowprec.decoding.backends.cpu import NativeModel
from lowprec.decoding.backends.cuda_graph import ReplayedModel
from lowprec.decoding.backends.transformers import CachedModel
from lowprec.decoding.sampling import Sampling, pick
from lowprec.decoding.text import whole_characters
from lowprec.errors import ConfigError, RunError
from lowprec.models.source import context_length
from lowprec.models.stops import stop_tokens


def check_prompt(ids: Sequence[int], context: int | None, where: str = "The prompt") -> None:
    """Raise ConfigError unless `ids` leave room for an answer in a context of that many tokens."""
    if not ids:
        raise ConfigError(f"{where} is empty. Give some text.")
    if context is not None and len(ids) >= context:
        raise ConfigError(
            f"{where} has {len(ids):,} tokens, which leaves no room for an answer in the model's context of "
            f"{context:,}. Shorten it."
        )


class Decoder:
    """Continues prompts, and keeps the model's cache from one `stream` to the next."""

    def __init__(self, model: Any, tokenizer: Any, sampling: Sampling) -> None:
        self.tokenizer, self.sampling = tokenizer, sampling
        self.context = context_length(model.config)
        self.stops = stop_tokens(tokenizer, getattr(model, "generation_config", None))
        self.cut_short = 0  # answers that a length limit ended
        self._model = model if isinstance(model, NativeModel | ReplayedModel) else CachedModel(model)
        self._dtype = model.dtype
        self._generator = torch.Generator().manual_seed(sampling.seed)
        self._vocabulary = max(tokenizer.get_vocab().values()) + 1  # rows beyond it are spare, and have no text
        self._tokens = {"prompt": 0, "decode": 0}
        self._seconds = {"prompt": 0.0, "decode": 0.0}
        self._generated = 0

    def stream(self, ids: Sequence[int]) -> Iterator[str]:
        """The text that follows `ids`, in pieces of whole characters."""
        check_prompt(ids, self.context)
        return whole_characters(self.tokenizer, (token for _, token in self.tokens([ids], [self._generator])))

    def complete(self, prompts: Sequence[Sequence[int]], batch_size: int = 1) -> Iterator[str]:
        """The text that follows each prompt, in order. Each starts from the seed, as it would alone."""
        for ids in prompts:
            check_prompt(ids, self.context)
        size = batch_size if self._model.can_batch else 1
        for start in range(0, len(prompts), size):
            batch = prompts[start : start + size]
            answers: list[list[int]] = [[] for _ in batch]
            self._model.reset()
            for row, token in self.tokens(batch, [torch.Generator().manual_seed(self.sampling.seed) for _ in batch]):
                answers[row].append(token)
            yield from ("".join(whole_characters(self.tokenizer, answer)) for answer in answers)

    def tokens(
        self, prompts: Sequence[Sequence[int]], generators: Sequence[torch.Generator]
    ) -> Iterator[tuple[int, int]]:
        """(row, token) for each token that follows a batch of prompts, up to but not including its stop token."""
        rows = [list(prompt) for prompt in prompts]
        if len(rows) > 1:
            self._model.reset()
        limits = [min(self.sampling.max_new_tokens, (self.context or math.inf) - len(prompt)) for prompt in prompts]
        live, step = list(range(len(prompts))), 0
        while live:
            began, computed = time.perf_counter(), self._model.computed
            logits = self._model(rows, live)[:, : self._vocabulary].cpu()
            self._check_finite(logits)
            if step < self.sampling.min_new_tokens:
                logits[:, [stop for stop in self.stops if stop < logits.shape[1]]] = -math.inf
            chosen = {row: pick(its, self.sampling, generators[row]) for row, its in zip(live, logits, strict=True)}
            phase = "decode" if step else "prompt"
            self._seconds[phase] += time.perf_counter() - began
            self._tokens[phase] += len(live) if step else self._model.computed - computed
            step += 1
            for row, token in chosen.items():
                if token not in self.stops:
                    self._generated += 1
                    self.cut_short += step >= limits[row]
                    yield row, token
            live = [row for row, token in chosen.items() if token not in self.stops and step < limits[row]]
            for row in live:
                rows[row].append(chosen[row])

    def _check_finite(self, logits: torch.Tensor) -> None:
        if not all(map(math.isfinite, logits.amax(-1).tolist())):
            remedy = (
                "It overflows fp16: use dtype=bf16 or fp32." if self._dtype == torch.float16 else "Check its weights."
            )
            raise RunError(f"The model's output is NaN or infinite. {remedy}")

    def report(self) -> dict[str, Any]:
        """Counts and speeds so far. A prompt's time includes its first new token; cached tokens do not count."""
        speeds = {
            f"{phase}_tokens_per_second": count / self._seconds[phase] if count else None
            for phase, count in self._tokens.items()
        }
        return {"prompt_tokens": self._tokens["prompt"], "new_tokens": self._generated, **speeds}


def stream(model: Any, tokenizer: Any, ids: Sequence[int], sampling: Sampling) -> Iterator[str]:
    """The text with which `model` continues `ids`, in pieces of whole characters."""
    return Decoder(model, tokenizer, sampling).stream(ids)
