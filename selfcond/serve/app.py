"""The routes."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from selfcond.model.chat_ids import can_chat
from selfcond.serve.completions import Completions
from selfcond.serve.errors import ApiError, json_response, model_failed
from selfcond.serve.fields import refusal
from selfcond.serve.guard import Guard
from selfcond.serve.playground import playground
from selfcond.serve.protocol import ChatBody, CompletionBody
from selfcond.serve.replies import Reply
from selfcond.serve.responses import ResponseBody, ResponseReply
from selfcond.serve.scoring import Scoring
from selfcond.serve.service import Service
from selfcond.steering.errors import ConditionError


def create_app(service: Service) -> FastAPI:
    # FastAPI's own documentation pages would load scripts from another site.
    app = FastAPI(openapi_url=None)
    page, page_headers = playground()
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
        "/v1/score": Scoring(service),
    }
    for path, endpoint in posts.items():
        app.router.add_route(path, endpoint, ["POST"])  # type: ignore[arg-type]

    # These three are not async: they may read tables.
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
    app.add_middleware(Guard, key=service.settings.api_key, metrics=service.metrics, routes=routes)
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
    return ApiError(500, "the server failed; see its log").response()  # Starlette then logs it
