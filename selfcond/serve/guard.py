"""Access control: a client needs the API key or, if the server has none, must be on this machine."""

import hmac
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from selfcond.serve.errors import ApiError
from selfcond.serve.metrics import Metrics
from selfcond.serve.settings import KEY_VARIABLE, is_loopback

OPEN_ROUTES = ("/", "/health")  # These need no key, since they reveal nothing about the model or its tables.


class Guard:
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
