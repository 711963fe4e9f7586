"""The HTTP side of a server, as an ASGI application. It runs on one event loop, beside the engine's thread."""

import asyncio
import contextlib
import json
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from http import HTTPStatus
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from lowprec.errors import ConfigError
from lowprec.notices import notice
from lowprec.serving.access import Access
from lowprec.serving.jobs import Job, JobReader
from lowprec.serving.logprobs import LogprobWriter
from lowprec.serving.refusal import Refusal
from lowprec.serving.replies import Reply
from lowprec.serving.settings import ServerConfig
from lowprec.serving.worker import Progress, Worker

_SECONDS_FOR_A_BODY = 30


def _json(value: Any, status: int = HTTPStatus.OK) -> Response:
    """In ASCII, since a message may quote half a character from the request."""
    return Response(json.dumps(value), status, media_type="application/json")


def _event(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _expect(request: Request, method: str) -> None:
    if request.method != method:
        raise Refusal(f"This path takes {method}, not {request.method}.", HTTPStatus.METHOD_NOT_ALLOWED)


async def _hang_up(request: Request) -> None:
    """Returns once the client has gone."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


class Api:
    """`reading` is the one thread on which `reader` runs, so that a long request holds up no stream."""

    def __init__(
        self,
        cfg: ServerConfig,
        name: str,
        access: Access,
        reader: JobReader,
        reading: Executor,
        worker: Worker,
        logprobs: LogprobWriter,
    ) -> None:
        self._cfg, self._name, self._access, self._worker, self._logprobs = cfg, name, access, worker, logprobs
        self._endpoints = {"/chat/completions": reader.chat, "/completions": reader.completion}
        self._reading = reading
        self._model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "lowprec"}
        self._answers = 0  # that have been asked for and not yet sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect), contextlib.ExitStack() as held:  # until the reply has been sent
            try:
                response = await self._respond(Request(scope, receive), held)
            except Refusal as refusal:
                response = _json(refusal.body(), refusal.status)
            except ClientDisconnect:
                raise
            except Exception:
                notice(f"A request failed:\n{traceback.format_exc()}")
                failure = Refusal(
                    "The request failed. The server's log has the cause.", HTTPStatus.INTERNAL_SERVER_ERROR
                )
                response = _json(failure.body(), failure.status)
            await response(scope, receive, send)

    async def _respond(self, request: Request, held: contextlib.ExitStack) -> Response:
        self._access.check_names(request.headers)
        path = request.scope["path"].removeprefix("/v1").removesuffix("/")  # a base URL works with or without it
        if path == "/health":
            return _json({"status": "ok", "answers": self._answers})
        self._access.check_key(request.headers)
        if path in self._endpoints:
            _expect(request, "POST")
            return await self._answer(request, self._endpoints[path], held)
        if path in ("/models", f"/models/{self._name}".removesuffix("/")):
            _expect(request, "GET")
            return _json({"object": "list", "data": [self._model]} if path == "/models" else self._model)
        paths = "/v1/models, /v1/chat/completions and /v1/completions"
        raise Refusal(f"There is nothing at this path. The server has {paths}.", HTTPStatus.NOT_FOUND)

    @contextlib.contextmanager
    def _places(self, count: int) -> Iterator[None]:
        """Room for so many answers, in the batch or in the queue before it."""
        if self._answers + count > self._cfg.batch_size + self._cfg.max_queue:
            message = f"The queue is full (max_queue={self._cfg.max_queue}). Try again shortly."
            raise Refusal(message, HTTPStatus.TOO_MANY_REQUESTS, code="rate_limit_exceeded")
        self._answers += count
        try:
            yield
        finally:
            self._answers -= count

    async def _body(self, request: Request) -> bytes:
        body, limit = bytearray(), self._cfg.max_body_bytes
        too_large = Refusal(f"The body is over max_body_bytes={limit:,}.", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                async for piece in request.stream():
                    body += piece
                    if len(body) > limit:
                        raise too_large
        except TimeoutError:
            raise Refusal(f"The body took over {_SECONDS_FOR_A_BODY} seconds.", HTTPStatus.REQUEST_TIMEOUT) from None
        return bytes(body)

    async def _job(self, read: Callable[[bytes], Job], body: bytes) -> Job:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._reading, read, body)
        except ConfigError as error:
            raise Refusal(str(error)) from None
        except RecursionError:
            raise Refusal("The body is nested too deeply.") from None

    async def _answer(self, request: Request, read: Callable[[bytes], Job], held: contextlib.ExitStack) -> Response:
        held.enter_context(self._places(1))  # before the body is read, so that the queue bounds those too
        job = await self._job(read, await self._body(request))
        held.enter_context(self._places(job.size - 1))
        reply = Reply(job, self._name, self._logprobs)
        steps = self._submit(request, reply, job.streams, held)
        if job.streams:
            events = self._events(reply, steps, job.streams_usage)
            return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        return _json(reply.whole([ending async for ending in steps]))

    def _submit(
        self, request: Request, reply: Reply, each_step: bool, held: contextlib.ExitStack
    ) -> AsyncIterator[Progress]:
        """Give the engine the reply's requests. They are cancelled when `held` closes, if they have not finished."""
        news: asyncio.Queue[Progress | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        self._worker.add(
            reply.requests, lambda progress: loop.call_soon_threadsafe(news.put_nowait, progress), each_step
        )
        held.callback(self._worker.cancel, reply.requests)
        watcher = asyncio.create_task(_hang_up(request))
        watcher.add_done_callback(lambda _: news.put_nowait(None))
        held.callback(watcher.cancel)

        async def steps() -> AsyncIterator[Progress]:
            unfinished = len(reply.requests)
            while unfinished:
                if (progress := await news.get()) is None:
                    raise ClientDisconnect
                unfinished -= progress.is_finished
                yield progress

        return steps()

    async def _events(self, reply: Reply, steps: AsyncIterator[Progress], with_usage: bool) -> AsyncIterator[str]:
        for opening in reply.opening_chunks():
            yield _event(opening)
        try:
            async for progress in steps:
                if chunk := reply.chunk(progress):
                    yield _event(chunk)
            if with_usage:
                yield _event(reply.usage_chunk())
        except Refusal as refusal:  # the status has been sent, so clients look for this
            yield _event(refusal.body())
        except ClientDisconnect:
            return
        yield "data: [DONE]\n\n"
