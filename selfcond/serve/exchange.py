"""The HTTP side of the routes that use the model. They speak ASGI, to notice when their client has left."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope

from selfcond.serve.errors import ApiError
from selfcond.serve.job import Ticket

BODY_SECONDS = 30
CLIENT_LEFT = 499  # only ever seen in the metrics
TURN_SECONDS = 0.01  # of writing one reply, before the others and the batch get as long


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    request = Request(scope, receive)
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


@contextmanager
def watching_client(receive: Receive, ticket: Ticket[Any]) -> Iterator[None]:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        ticket.hear(ApiError(CLIENT_LEFT, "the client left"))

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


async def joined(parts: Iterable[bytes]) -> bytes:
    """A reply with many log-probabilities takes seconds to write, during which no other thread would run."""
    done, start = [], time.monotonic()
    for part in parts:
        done.append(part)
        if (spent := time.monotonic() - start) > TURN_SECONDS:
            await asyncio.sleep(spent)
            start = time.monotonic()
    return b"".join(done)


async def json_in_parts(parts: Iterable[bytes]) -> Response:
    return Response(await joined(parts), media_type="application/json")
