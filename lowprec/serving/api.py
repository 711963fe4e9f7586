"""The HTTP side of a server, as an ASGI application. It runs on one event loop, beside the model's thread."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from http import HTTPStatus

from prometheus_client.exposition import choose_encoder
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lowprec.serving.access import Access
from lowprec.serving.admission import Admission, Ticket
from lowprec.serving.exchange import Endpoint, Exchange, json_response
from lowprec.serving.monitor import Monitor, Visit
from lowprec.serving.refusal import STOPPING, Refusal, as_refusal
from lowprec.serving.settings import ServerConfig


class Api:
    """`endpoints` are those that take a body, by their paths within /v1."""

    def __init__(self, cfg: ServerConfig, access: Access, endpoints: Mapping[str, Endpoint]) -> None:
        self._cfg, self._access, self._endpoints = cfg, access, endpoints
        self._admission = Admission(cfg)
        self.monitor = Monitor(self._admission)
        self._model = {"id": cfg.model, "object": "model", "created": int(time.time()), "owned_by": "lowprec"}
        self._unanswered: set[asyncio.Timeout] = set()
        self._is_stopping = False

    def stop(self) -> None:
        """On the event loop. Each request whose reply has not begun is refused now."""
        self._is_stopping = True
        for limit in self._unanswered:
            limit.reschedule(0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        visit = Visit(request.client.host if request.client else "-", request.method)
        exchange = Exchange(request, self._cfg, Ticket(self._admission), visit)
        try:
            with contextlib.closing(exchange):
                try:
                    response = await self._until_stopped(exchange)
                except ClientDisconnect:
                    return
                except Exception as error:
                    refusal = as_refusal(error)
                    response = json_response(refusal.body(), refusal.status)
                visit.status = response.status_code
                response.headers.update(self._access.cors_headers(request.headers))
                await exchange.send(response, send)
        finally:
            self.monitor.record(visit)

    async def _until_stopped(self, exchange: Exchange) -> Response:
        try:
            async with asyncio.timeout(0 if self._is_stopping else None) as limit:
                self._unanswered.add(limit)
                try:
                    return await self._respond(exchange)
                finally:
                    self._unanswered.discard(limit)
        except TimeoutError:
            raise Refusal(STOPPING, HTTPStatus.SERVICE_UNAVAILABLE) from None

    async def _respond(self, exchange: Exchange) -> Response:
        request = exchange.request
        path = request.scope["path"].removeprefix("/v1").removesuffix("/")  # a base URL works with or without it
        if path == f"/models/{self._cfg.model}".removesuffix("/"):
            exchange.visit.path = "/v1/models"
        elif path in ("/health", "/metrics"):
            exchange.visit.path = path
        elif path == "/models" or path in self._endpoints:
            exchange.visit.path = f"/v1{path}"

        self._access.check_names(request.headers)
        if request.method == "OPTIONS":  # a browser's preflight, which carries no key
            return Response(status_code=HTTPStatus.NO_CONTENT)
        if path == "/health":
            return json_response({"status": "ok", "answers": self._admission.answers})
        self._access.check_key(request.headers)
        if exchange.visit.path == "-":
            paths = ", ".join(f"/v1{path}" for path in ("/models", *self._endpoints))
            raise Refusal(
                f"There is nothing at this path. For this model, the server has {paths}.", HTTPStatus.NOT_FOUND
            )
        if request.method != (method := "POST" if path in self._endpoints else "GET"):
            raise Refusal(f"This path takes {method}, not {request.method:.10}.", HTTPStatus.METHOD_NOT_ALLOWED)
        if path in self._endpoints:
            return await self._endpoints[path](exchange)
        if path == "/metrics":
            encode, content_type = choose_encoder(request.headers.get("accept", ""))
            return Response(encode(self.monitor.registry), headers={"Content-Type": content_type})
        return json_response({"object": "list", "data": [self._model]} if path == "/models" else self._model)
