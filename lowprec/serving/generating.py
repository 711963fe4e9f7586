"""Serving a model that generates text."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import torch
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.backends.base import Backend
from lowprec.decoding.engine import LOG_PROB_CHUNK, Engine
from lowprec.decoding.json_grammar import MATCHER_BYTES
from lowprec.decoding.schema_limits import COMPILING_BYTES
from lowprec.labels.classification import Classification
from lowprec.models.source import ModelSource
from lowprec.serving.answers import Answers
from lowprec.serving.bodies import ChatBody, ClassifyBody, CompletionBody, Generating, ResponsesBody
from lowprec.serving.exchange import Endpoint, Exchange, in_thread, json_response, stream_response
from lowprec.serving.jobs import Job, JobReader
from lowprec.serving.listings import BYTES_A_NUMBER, classified, listing
from lowprec.serving.logprobs import LogprobWriter
from lowprec.serving.refusal import as_refusal
from lowprec.serving.replies import ChatReply, CompletionReply, Reply
from lowprec.serving.responses import ResponseReply
from lowprec.serving.settings import ServerConfig
from lowprec.serving.worker import Progress, Worker

_STEPS_A_WRITE = 64  # before other requests get the event loop
_LOGIT_COPIES = 3  # as they are capped, normalized and sampled


class LanguageService:
    def __init__(self, cfg: ServerConfig, source: ModelSource) -> None:
        self._cfg, self._source, self._reader = cfg, source, JobReader(cfg, source)
        self._logprobs = LogprobWriter(source.tokenizer)

    def peak_bytes(self, dtype: torch.dtype) -> int:
        places = self._cfg.batch_size + 1  # with the spare one
        # Beside those, the engine holds a cached prefix, and the old copy of a cache that is growing.
        model = self._source.inference_bytes(dtype, (places + 2) * self._reader.context)
        logits = _LOGIT_COPIES * max(places, LOG_PROB_CHUNK) * self._source.embedding_rows * torch.float32.itemsize
        return model + logits + places * MATCHER_BYTES + COMPILING_BYTES

    def load(self, device: torch.device, dtype: torch.dtype) -> Backend:
        backend = load_for_decoding(self._source, device, dtype)
        backend.context = self._reader.context  # so that no KV cache grows past max_context
        return backend

    def start(self, model: Backend) -> tuple[dict[str, Endpoint], Callable[[threading.Event], None]]:
        self._worker = Worker(Engine(model, self._source.tokenizer, self._cfg.batch_size, chunked_prefill=True))
        endpoints: dict[str, Endpoint] = {
            "/responses": functools.partial(self._answer, ResponsesBody, self._reader.chat, ResponseReply),
            "/chat/completions": functools.partial(self._answer, ChatBody, self._reader.chat, ChatReply),
            "/completions": functools.partial(self._answer, CompletionBody, self._reader.completion, CompletionReply),
        }
        if self._source.training_info.labels:
            endpoints["/classify"] = self._classify
        return endpoints, self._worker.run

    async def _classify(self, exchange: Exchange) -> Response:
        def read(body: ClassifyBody) -> tuple[list[str], Answers]:
            job = self._reader.labels([text for text in body.texts if text.strip()])
            return body.texts, Answers(job, self._logprobs)

        texts, answers = await exchange.read(ClassifyBody, read)
        job, labels = answers.job, self._source.training_info.labels or ()
        exchange.hold_bytes(job.bytes + len(texts) * (len(labels) + 10) * BYTES_A_NUMBER)
        exchange.ticket.hold_answers(job.size)
        async for _ in self._submit(answers, exchange):
            pass

        def write() -> Response:
            written = map(job.form.answer, job.prompts, answers.requests)
            found = (next(written).classification if text.strip() else None for text in texts)
            items = (classified(each or Classification()) for each in found)
            return json_response(listing(items, self._cfg.model, answers.usage.prompt))

        return await in_thread(write)

    async def _answer(
        self, kind: type[Generating], read: Callable[[Any], Job], form: type[Reply], exchange: Exchange
    ) -> Response:
        answers = await exchange.read(kind, lambda body: Answers(read(body), self._logprobs))
        exchange.hold_bytes(answers.job.bytes)
        exchange.ticket.hold_answers(answers.job.size)
        reply, steps = form(answers.job.body, self._cfg.model, answers.job.size), self._submit(answers, exchange)
        if answers.job.body.stream:
            return stream_response(_events(reply, answers, steps, exchange))
        endings = [ending async for several in steps for ending in several]
        return await in_thread(lambda: json_response(reply.whole(answers.deltas(endings), answers.usage)))

    def _submit(self, answers: Answers, exchange: Exchange) -> AsyncIterator[list[Progress]]:
        """Give the engine the requests. They are cancelled when the exchange closes, if they have not ended."""
        loop, has_news, visit = asyncio.get_running_loop(), asyncio.Event(), exchange.visit
        news: list[Progress] = []

        def hear(progress: Progress) -> None:
            if progress.is_finished:
                exchange.ticket.end_answer()
            news.append(progress)
            has_news.set()

        def tell(progress: Progress) -> None:
            visit.first_token_at = visit.first_token_at or time.monotonic()
            if progress.is_finished or answers.job.body.stream:  # waking the loop takes a core from the engine
                with contextlib.suppress(RuntimeError):  # the event loop has ended
                    loop.call_soon_threadsafe(hear, progress)

        self._worker.add(answers.requests, tell, answers.job.body.stream)
        exchange.held.callback(lambda: setattr(visit, "usage", answers.usage))
        exchange.held.callback(self._worker.cancel, answers.requests)
        exchange.hang_up.add_done_callback(lambda _: has_news.set())

        async def steps() -> AsyncIterator[list[Progress]]:
            unfinished = len(answers.requests)
            while unfinished:
                await (asyncio.sleep(0) if news else has_news.wait())
                has_news.clear()
                if exchange.hang_up.done():
                    raise ClientDisconnect
                several, news[:_STEPS_A_WRITE] = news[:_STEPS_A_WRITE], []
                for progress in several:
                    if progress.is_finished and progress.request.failure:
                        raise progress.request.failure
                unfinished -= sum(progress.is_finished for progress in several)
                yield several

        return steps()


async def _events(
    reply: Reply, answers: Answers, steps: AsyncIterator[list[Progress]], exchange: Exchange
) -> AsyncIterator[str]:
    def written(several: list[Progress]) -> str:
        return "".join(event for delta in answers.deltas(several) for event in reply.step(delta))

    is_parsed = answers.job.form.grammar or answers.job.prompts[0].may_call
    yield "".join(reply.opening())
    try:
        async for several in steps:
            # An ending may be searched for calls or checked against a schema. An echo may list thousands of tokens.
            is_slow = answers.job.echoes or (is_parsed and any(each.is_finished for each in several))
            yield await in_thread(written, several) if is_slow else written(several)
    except ClientDisconnect:
        raise
    except Exception as error:
        refusal = as_refusal(error)
        exchange.visit.status = refusal.status
        yield "".join(reply.failure(refusal))
    else:
        yield "".join(reply.closing(answers.usage))
