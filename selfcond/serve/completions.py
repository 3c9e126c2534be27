"""The two routes that generate. They speak ASGI, to notice at any moment that their client has left."""

import asyncio

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from selfcond.serve.errors import ApiError, json_response
from selfcond.serve.job import Job
from selfcond.serve.protocol import Body
from selfcond.serve.replies import Reply, event
from selfcond.serve.service import Service

BODY_SECONDS = 30
CLIENT_LEFT = 499  # only ever seen in the metrics
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Completions:
    def __init__(self, service: Service, kind: type[Body]) -> None:
        self.service, self.kind = service, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self.kind.parse(await _read_body(Request(scope, receive), self.service.settings.max_body))
        with self.service.admit(body) as job:
            watcher = asyncio.create_task(_watch_client(receive, job))
            try:
                await self.service.start(job)
                reply = Reply(self.service.name, job)
                if body.stream:
                    return await _stream(job, reply, send)
                pieces = []
                while not job.done:
                    pieces += await job.pieces()
                await json_response(reply.whole(pieces))(scope, receive, send)
            finally:
                watcher.cancel()


async def _read_body(request: Request, limit: int) -> bytes:
    # A page on another site may post forms and plain text unasked, but not this type.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the body must be JSON; send the header Content-Type: application/json")
    data, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            parts = request.stream()
            while max(declared, len(data)) <= limit:
                if (part := await anext(parts, None)) is None:
                    return bytes(data)
                data += part
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "the client left") from None
    raise ApiError(413, f"the body is past the limit of {limit:,} bytes; send less", code="body_too_large")


async def _watch_client(receive: Receive, job: Job) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.hear(ApiError(CLIENT_LEFT, "the client left"))


async def _stream(job: Job, reply: Reply, send: Send) -> None:
    async def write(data: bytes, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
    try:
        await write(reply.opening())
        while not job.done:
            await write(reply.chunks(await job.pieces()))
    except ApiError as error:  # the status has gone out; OpenAI's clients raise on this event
        await write(event(error.body), more=False)
    else:
        await write(reply.closing(), more=False)
