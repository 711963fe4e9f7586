"""One request and its reply: what it holds of the server, and whether its client is still there."""

import asyncio
import contextlib
import json
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from lowprec.notices import notice_once
from lowprec.serving.admission import Ticket
from lowprec.serving.bodies import Body
from lowprec.serving.monitor import HUNG_UP, Visit
from lowprec.serving.refusal import Refusal
from lowprec.serving.settings import PARSED_BYTES, ServerConfig

Parsed = TypeVar("Parsed", bound=Body)
Result = TypeVar("Result")
Endpoint = Callable[["Exchange"], Awaitable[Response]]

_PIECE_BYTES = 2**16
_SMALL_BYTES = 2**12


def json_response(value: Any, status: int = HTTPStatus.OK) -> Response:
    """In ASCII, since a message may quote half a character."""
    return Response(json.dumps(value), status, media_type="application/json")


def stream_response(events: AsyncIterator[str]) -> Response:
    return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


def _settle(future: asyncio.Future, result: Any, error: BaseException | None) -> None:
    if future.done():  # its request has ended
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)


def promise() -> tuple[asyncio.Future, Callable[[Any, BaseException | None], None]]:
    """A future, and a function by which any thread gives it a result or an error."""
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def settle(result: Any, error: BaseException | None) -> None:
        with contextlib.suppress(RuntimeError):  # the server has stopped
            loop.call_soon_threadsafe(_settle, future, result, error)

    return future, settle


async def in_thread(function: Callable[..., Result], *arguments: Any) -> Result:
    """On a thread of its own. In a pool, slow requests would hold up the others, and the end of the process."""
    future, settle = promise()

    def run() -> None:
        try:
            settle(function(*arguments), None)
        except Exception as error:
            settle(None, error)

    threading.Thread(target=run, daemon=True).start()
    return await future


class Exchange:
    """`held` is closed, with the ticket, once the reply has been sent or given up."""

    def __init__(self, request: Request, cfg: ServerConfig, ticket: Ticket, visit: Visit) -> None:
        self.request, self.ticket, self.visit, self._cfg = request, ticket, visit, cfg
        self.held = contextlib.ExitStack()
        self.held.callback(ticket.close)
        self._body_bytes = 0
        self.hang_up: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def close(self) -> None:
        self.held.close()

    def hold_bytes(self, count: int) -> None:
        """So many beside its body."""
        self.ticket.hold_bytes(self._body_bytes + count)

    async def read(self, kind: type[Parsed], prepare: Callable[[Parsed], Result], is_quick: bool = False) -> Result:
        """What `prepare` makes of the body. A request takes a place only once its body is whole.

        It runs off the event loop, unless it `is_quick` and the body is small.
        """
        body = await self._body()
        self.ticket.hold_answers(1)
        self._body_bytes = PARSED_BYTES * len(body)
        self.hold_bytes(0)
        self.hang_up = asyncio.create_task(self._wait_for_hang_up())
        self.held.callback(self.hang_up.cancel)

        def parse() -> Result:
            parsed = kind.parse(body)
            if parsed.model not in (None, self._cfg.model):
                notice_once(f"A request named another model. Whatever the name, {self._cfg.model} answers.")
            for name in parsed.ignored:
                notice_once(f"A request's {name} is not used.")
            return prepare(parsed)

        if is_quick and len(body) <= _SMALL_BYTES:
            return parse()
        prepared = await in_thread(parse)  # to its end even after a hang-up, since it holds memory until then
        if self.hang_up.done():
            raise ClientDisconnect
        return prepared

    async def while_connected(self, future: "asyncio.Future[Result]") -> Result:
        self.held.callback(future.cancel)
        await asyncio.wait([future, self.hang_up], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if not future.done():
            raise ClientDisconnect
        return future.result()

    async def _wait_for_hang_up(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass

    async def _body(self) -> bytes:
        body, limit, seconds = bytearray(), self._cfg.max_body_bytes, self._cfg.client_timeout
        too_large = Refusal(f"The body is over max_body_bytes={limit:,}.", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        if int(self.request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(seconds):
                async for piece in self.request.stream():
                    body += piece
                    if len(body) > limit:
                        raise too_large
                    self.hold_bytes(len(body))
        except TimeoutError:
            raise Refusal(
                f"The body took over client_timeout={seconds:g} seconds.", HTTPStatus.REQUEST_TIMEOUT
            ) from None
        return bytes(body)

    async def send(self, response: Response, send: Send) -> None:
        """In pieces, each of which waits until the client has taken the last."""

        async def write(data: bytes) -> None:
            for start in range(0, len(data), _PIECE_BYTES):
                if start:
                    await asyncio.sleep(0)  # `send` lets no other task run unless it has to wait
                if self.hang_up.done():
                    raise ClientDisconnect
                await send(
                    {"type": "http.response.body", "body": data[start : start + _PIECE_BYTES], "more_body": True}
                )

        await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
        try:
            if isinstance(response, StreamingResponse):
                async for events in response.body_iterator:
                    await write(str(events).encode())
            else:
                await write(bytes(response.body))
        except ClientDisconnect:
            self.visit.status = HUNG_UP
        await send({"type": "http.response.body"})
