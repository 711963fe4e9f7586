"""uvicorn's HTTP server, made to drop a client that stops sending or reading, and to stop promptly."""

import asyncio
import socket
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from lowprec.serving.api import Api

MAX_CONNECTIONS = 900  # within the usual limit of 1,024 open files
_SECONDS_TO_STOP = 1  # for clients to read their last replies
# Longer than clients keep an idle connection, so that none is closed just as a request is sent on it.
_SECONDS_KEPT_ALIVE = 75


class _Connection(H11Protocol):
    timeout: float

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that `pause_writing` tells of any byte that the client has not taken
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._waited_for: Any = None
        self._last_heard = self.loop.time()
        self._watch_sending()
        if len(self.connections) > MAX_CONNECTIONS:
            ours = [each for each in self.connections if isinstance(each, _Connection)]
            idle = [each for each in ours if each.conn.their_state is h11.IDLE and not each.transport.is_closing()]
            min(idle, key=lambda each: each._last_heard).transport.abort()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._last_heard = self.loop.time()
        self._watch_sending()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_after("reading", self.timeout)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._drop_after("reading", None)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in self._timers.values():
            timer.cancel()
        super().connection_lost(exc)

    def _watch_sending(self) -> None:
        """The headers have one limit in all, and so has the body. A slow body is first answered with a 408."""
        if (state := self.conn.their_state) is not self._waited_for:
            self._waited_for = state
            self._drop_after("sending", {h11.IDLE: self.timeout, h11.SEND_BODY: self.timeout + 1}.get(state))

    def _drop_after(self, fault: str, seconds: float | None) -> None:
        if timer := self._timers.pop(fault, None):
            timer.cancel()
        if seconds is not None:
            self._timers[fault] = self.loop.call_later(seconds, self.transport.abort)


class HttpServer(uvicorn.Server):
    def __init__(self, api: Api, client_timeout: float) -> None:
        self._api = api
        config = uvicorn.Config(
            api,
            http=type("Connection", (_Connection,), {"timeout": client_timeout}),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_SECONDS_KEPT_ALIVE,
            timeout_graceful_shutdown=5 * _SECONDS_TO_STOP,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._api.stop()
        asyncio.get_running_loop().call_later(_SECONDS_TO_STOP, self._drop_all)
        await super().shutdown(sockets)

    def _drop_all(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
