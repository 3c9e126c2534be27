"""The HTTP layer: `create_app` puts a `Service` behind FastAPI, and `Server` runs that app in uvicorn.

`_Guard` controls access: a client needs the API key or, if the server has none, must be on this machine.
"""

import asyncio
import base64
import gc
import hashlib
import hmac
import re
import signal
import socket
import time
from collections.abc import Callable, Collection
from importlib.resources import files
from string import Template
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from selfcond.catalog.parsing import ConditionError
from selfcond.model.tokens import can_chat
from selfcond.serve.errors import ApiError, json_response, model_failed
from selfcond.serve.metrics import Metrics
from selfcond.serve.openai_responses import ResponseBody, ResponseReply
from selfcond.serve.protocol import ChatBody, CompletionBody, refusal
from selfcond.serve.replies import Reply
from selfcond.serve.routes import Completions, ScoreRoute
from selfcond.serve.service import Service
from selfcond.serve.settings import KEY_VARIABLE, is_loopback

OPEN_ROUTES = ("/", "/health")  # These need no key, since they reveal nothing about the model or its tables.
SCRIPTS = ("api.js", "pane.js", "page.js")
POLICY = ("default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'")

GOODBYE_SECONDS = 2  # After the drain, error replies get this long to arrive at their clients.
LAST_SECONDS = 30  # After the drain, requests get this long to notice that their connections are gone.
# This is longer than clients keep an idle connection, so that none sends a request on one that is closing.
KEEP_ALIVE_SECONDS = 75
# The garbage collector runs after this many allocations. At Python's default, it would run in every step of a
# full batch.
YOUNG_OBJECTS = 50_000


def _playground() -> tuple[str, dict[str, str]]:
    """Return the playground's HTML and its response headers."""
    parts = {"style": _asset("page.css"), "script": "\n".join(['"use strict";', *map(_asset, SCRIPTS)])}
    own = [
        f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
        for tag, code in parts.items()
    ]
    return Template(_asset("page.html")).substitute(parts), {
        "content-security-policy": "; ".join([*POLICY, *own])
    }


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def create_app(service: Service) -> FastAPI:
    """Return the ASGI app that serves the API, the metrics and the playground for a service.

    POST /v1/completions, /v1/chat/completions and /v1/responses generate text. Choice i is sampled with seed
    + i, and the reply reports its `seed`. `usage` counts each prompt once, and leaves out the token that ends
    a text. Reasoning counts towards `max_tokens`, but ordinary stop strings act only on the answer. In
    log-probabilities, part of a character is written as "bytes:" and its escaped bytes, and minus infinity as
    -9999. A response that reaches its token limit has the status "incomplete", which the OpenAI client's
    `get_final_response()` does not accept.

    GET /v1/models gives each model's `context_length`, `max_tokens` and `chat`. GET /v1/concepts gives each
    usable file's `id`, `object`, `units`, `tuned` k and, for a condition, `has_detector`. It lists other
    files under `unusable`, each with its `problem`. If two files share a name, Parquet is used before CSV,
    and CSV before GGUF. POST /v1/score takes `concept`, `input`, `k` and `by_token`.

    A server with no key refuses a request unless both its address and its Host header are loopback. Bodies
    must be JSON, and the server sends no CORS headers. These rules stop another site's page in a browser from
    using the server.

    Example:
        with selfcond.Service(model, tokenizer, "experts") as service:
            uvicorn.run(selfcond.create_app(service))
    """
    # FastAPI's own documentation pages would load scripts from another site.
    app = FastAPI(openapi_url=None)
    page, page_headers = _playground()
    card = {
        "object": "model",
        "created": service.started,
        "owned_by": "selfcond",
        "context_length": service.context,
        "max_tokens": service.settings.max_tokens,
        "chat": can_chat(service.tokenizer),
    }
    posts = {
        "/v1/completions": Completions(service, CompletionBody, Reply),
        "/v1/chat/completions": Completions(service, ChatBody, Reply),
        "/v1/responses": Completions(service, ResponseBody, ResponseReply),
        "/v1/score": ScoreRoute(service),
    }
    for path, endpoint in posts.items():
        app.router.add_route(path, endpoint, ["POST"])  # type: ignore[arg-type]

    # These three routes may read tables from disk, so they are not async and run in a thread.
    @app.get("/v1/models")
    def models() -> Response:
        cards = [{"id": name} | card for name in service.names.offered()]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    def model(name: str) -> Response:
        if (full := service.names.full(name)) != service.name and full not in service.names.offered():
            raise service.names.unknown(name)
        return json_response({"id": full} | card)

    @app.get("/v1/concepts")
    def concepts() -> Response:
        summaries = service.catalog.summaries()
        usable, unusable = ([s for s in summaries if ("problem" in s) == bad] for bad in (False, True))
        return json_response({"object": "list", "data": usable, "unusable": unusable})

    @app.get("/health")
    async def health() -> Response:
        if service.batcher.failure:
            raise model_failed()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def index() -> Response:
        return HTMLResponse(page, headers=page_headers)

    for kind in (ApiError, ConditionError, HTTPException, Exception):
        app.add_exception_handler(kind, _as_response)
    routes = {getattr(route, "path", "") for route in app.routes}
    app.add_middleware(_Guard, key=service.settings.api_key, metrics=service.metrics, routes=routes)
    return app


async def _as_response(request: Request, error: Any) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, ConditionError):
        return refusal(error).response()
    if isinstance(error, HTTPException):
        response = ApiError(
            error.status_code, f"{error.detail}: {request.method} {request.scope['path']}"
        ).response()
        response.headers.update(error.headers or {})
        return response
    return ApiError(500, "the server failed; see its log").response()  # Starlette logs the exception.


class _Guard:
    """ASGI middleware that refuses unauthorised requests, and counts every response by its status."""

    def __init__(self, app: ASGIApp, key: str | None, metrics: Metrics, routes: Collection[str]) -> None:
        self.app, self.key, self.metrics, self.routes = app, key, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        route = path if path in self.routes else "other"

        async def count(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.requests.labels(route, message["status"]).inc()
            await send(message)

        refusal = self._refusal(scope, route)
        try:
            await (refusal.response() if refusal else self.app)(scope, receive, count)
        except Exception:  # Starlette's outer middleware sends the 500.
            self.metrics.requests.labels(route, 500).inc()
            raise

    def _refusal(self, scope: Scope, route: str) -> ApiError | None:
        headers = Headers(scope=scope)
        if self.key is None:
            # The peer's address matters when another program, such as Ray, chose where to listen. The Host
            # header reveals a web page that uses DNS rebinding.
            peer = (scope.get("client") or [""])[0]
            host = re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")
            if is_loopback(peer) and is_loopback(host):
                return None
            message = f"without an API key this server answers only on loopback; start it with {KEY_VARIABLE}"
            return ApiError(403, message, code="not_loopback")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode(), self.key.encode())
        if route in OPEN_ROUTES or (matches and scheme.lower() == "bearer"):
            return None
        problem = "wrong" if given.strip() and scheme.lower() == "bearer" else "missing"
        message = f"the API key is {problem}; send the header Authorization: Bearer KEY"
        return ApiError(401, message, code="invalid_api_key")


class Server(uvicorn.Server):
    """A uvicorn server that also stops when the model has failed for good, so a supervisor can restart it."""

    def __init__(self, service: Service, on_ready: Callable[[], object]) -> None:
        self.service, self.on_ready = service, on_ready
        self._hurried = False  # A second Ctrl-C skips the drain.
        # For each connection, this holds its unsent bytes and the time when it last sent any.
        self._unsent: dict[asyncio.Transport, tuple[int, float]] = {}
        super().__init__(
            uvicorn.Config(
                create_app(service),
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=service.settings.drain_seconds + LAST_SECONDS,
            )
        )

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        thresholds = gc.get_threshold()
        # Otherwise each full collection walks all of torch and transformers while every row waits.
        gc.freeze()
        gc.set_threshold(YOUNG_OBJECTS)
        try:
            super().run(sockets)
        finally:
            gc.set_threshold(*thresholds)
            gc.unfreeze()  # Otherwise Triton reports its frozen objects as leaks at exit.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start draining. Unlike uvicorn, do not raise the signal again, since a clean stop is a success."""
        self._hurried |= self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        self._drop_stalled()
        return await super().on_tick(counter) or self.service.batcher.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.service.settings.drain_seconds
        draining = asyncio.create_task(super().shutdown(sockets))
        while not (await asyncio.wait([draining], timeout=0.1))[0]:
            self._drop_stalled()
            deadline = min(deadline, loop.time()) if self._hurried else deadline
            if loop.time() >= deadline:
                self.service.interrupt()
            # Close the last connections here, because uvicorn would cancel them with tracebacks.
            if loop.time() >= deadline + GOODBYE_SECONDS:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        await draining

    def _drop_stalled(self) -> None:
        """Cut off clients that have stopped reading. Their requests then end as if they had left."""
        now, before, self._unsent = time.monotonic(), self._unsent, {}
        for transport in [connection.transport for connection in self.server_state.connections]:
            if size := transport.get_write_buffer_size():
                last, since = before.get(transport, (0, now))
                self._unsent[transport] = size, (since := now if size < last else since)
                if now - since > self.service.settings.stall_seconds:
                    transport.abort()
