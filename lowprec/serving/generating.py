"""The endpoints of a model that generates text."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse

from lowprec.serving.bodies import ChatBody, CompletionBody, Generating, ResponsesBody
from lowprec.serving.exchange import Endpoint, Exchange, in_thread, json_response
from lowprec.serving.jobs import Job, JobReader
from lowprec.serving.logprobs import LogprobWriter
from lowprec.serving.refusal import as_refusal
from lowprec.serving.replies import ChatReply, CompletionReply, Reply
from lowprec.serving.responses import ResponseReply
from lowprec.serving.worker import Progress, Worker

_STEPS_A_WRITE = 64  # before other requests get the event loop


class Generator:
    def __init__(self, name: str, reader: JobReader, worker: Worker, logprobs: LogprobWriter) -> None:
        self._name, self._worker, self._logprobs = name, worker, logprobs
        self.endpoints: dict[str, Endpoint] = {
            "/chat/completions": functools.partial(self._answer, ChatBody, reader.chat, ChatReply),
            "/completions": functools.partial(self._answer, CompletionBody, reader.completion, CompletionReply),
            "/responses": functools.partial(self._answer, ResponsesBody, reader.response, ResponseReply),
        }

    async def _answer(
        self, kind: type[Generating], read: Callable[[Any], Job], form: type[Reply], exchange: Exchange
    ) -> Response:
        reply = await exchange.read(kind, lambda body: form(read(body), self._name, self._logprobs))
        exchange.hold_bytes(reply.job.bytes)
        exchange.ticket.hold_answers(reply.job.size)
        steps = self._submit(reply, exchange)
        if reply.job.body.stream:
            events = _events(reply, steps, exchange)
            return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        endings = [ending async for several in steps for ending in several]
        return await in_thread(lambda: json_response(reply.whole(endings)))

    def _submit(self, reply: Reply, exchange: Exchange) -> AsyncIterator[list[Progress]]:
        """Give the engine the reply's requests. They are cancelled when the exchange closes, if they have not ended."""
        loop, has_news, visit = asyncio.get_running_loop(), asyncio.Event(), exchange.visit
        news: list[Progress] = []

        def hear(progress: Progress) -> None:
            visit.first_token_at = visit.first_token_at or time.monotonic()
            if progress.is_finished:
                exchange.ticket.end_answer()
            if progress.is_finished or reply.job.body.stream:
                news.append(progress)
                has_news.set()

        def tell(progress: Progress) -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has ended
                loop.call_soon_threadsafe(hear, progress)

        self._worker.add(reply.requests, tell, reply.job.body.stream)
        exchange.held.callback(lambda: setattr(visit, "usage", reply.usage))
        exchange.held.callback(self._worker.cancel, reply.requests)
        exchange.hang_up.add_done_callback(lambda _: has_news.set())

        async def steps() -> AsyncIterator[list[Progress]]:
            unfinished = len(reply.requests)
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


async def _events(reply: Reply, steps: AsyncIterator[list[Progress]], exchange: Exchange) -> AsyncIterator[str]:
    def written(several: list[Progress]) -> str:
        return "".join(event for progress in several for event in reply.step(progress))

    yield "".join(reply.opening())
    try:
        async for several in steps:
            # An ending may be checked against a schema, and an echo may list thousands of tokens.
            is_slow = reply.job.echoes or (reply.job.form.grammar and any(each.is_finished for each in several))
            yield await in_thread(written, several) if is_slow else written(several)
    except ClientDisconnect:
        raise
    except Exception as error:
        refusal = as_refusal(error)
        exchange.visit.status = refusal.status
        yield "".join(reply.failure(refusal))
    else:
        yield "".join(reply.closing())
