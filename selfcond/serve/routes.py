"""The POST routes: `Completions` generates text for OpenAI's three APIs, and `ScoreRoute` scores texts."""

import asyncio
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from selfcond.conditions.condition import Condition
from selfcond.engine.base import Engine
from selfcond.errors import SelfcondError, TooLong
from selfcond.generation.prompts import check_unicode
from selfcond.io.reading import excerpt
from selfcond.responses.sentences import tokenise
from selfcond.serve.batcher import Job, Task, Ticket
from selfcond.serve.errors import ApiError, to_json
from selfcond.serve.openai_responses import ResponseReply
from selfcond.serve.protocol import Body, ScoreBody
from selfcond.serve.replies import Reply
from selfcond.serve.service import Service
from selfcond.steering.detector.probe import Detector, require_detector
from selfcond.steering.detector.scores import Scores
from selfcond.steering.detector.scoring import score

BODY_SECONDS = 30
CLIENT_LEFT = 499  # This status appears only in the metrics.
TURN_SECONDS = 0.01  # After writing one reply for this long, the route pauses for as long to let others run.

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx would buffer the events.
]

SCORE_BATCH_TOKENS = 512  # This many tokens are scored between two steps, unless one text has more.
LONGEST_TEXT = 4096  # In tokens. A text is scored in one forward pass, for which the batch waits.


async def _read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    request = Request(scope, receive)
    # A page on another site can post forms and plain text without a CORS preflight, but not JSON.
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
    raise ApiError(
        413, f"the body is past the limit of {limit:,} bytes; send a smaller request", code="body_too_large"
    )


@contextmanager
def _watching_client(receive: Receive, ticket: Ticket[Any]) -> Iterator[None]:
    """End the request with an error if its client disconnects during the block."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        ticket.put(ApiError(CLIENT_LEFT, "the client left"))

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


async def _joined(parts: Iterable[bytes]) -> bytes:
    """Join a reply's parts with pauses, since many log-probabilities would hold the GIL for seconds."""
    done, start = [], time.monotonic()
    for part in parts:
        done.append(part)
        if (spent := time.monotonic() - start) > TURN_SECONDS:
            await asyncio.sleep(spent)
            start = time.monotonic()
    return b"".join(done)


async def _json_in_parts(parts: Iterable[bytes]) -> Response:
    return Response(await _joined(parts), media_type="application/json")


class Completions:
    """An ASGI endpoint that parses a body of the class `kind`, and answers with the class `reply`."""

    def __init__(self, service: Service, kind: type[Body], reply: type[Reply | ResponseReply]) -> None:
        self.service, self.kind, self.reply = service, kind, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self.service
        data = await _read_body(scope, receive, service.settings.max_body)
        job = Job(self.kind.parse(data))
        with service.admit(job), _watching_client(receive, job):
            await service.start(job, len(data))
            reply = self.reply(service.names.full(job.body.model), job, service.token_decoder)
            if job.body.stream:
                return await _stream(job, reply, send)
            pieces = []
            while not job.done:
                pieces += await job.pieces()
            response = await _json_in_parts(reply.whole(pieces))
            await response(scope, receive, send)


async def _stream(job: Job, reply: Reply | ResponseReply, send: Send) -> None:
    async def write(data: bytes, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
    try:
        if opening := reply.opening():
            await write(opening)
        while True:
            pieces, is_last = await job.pieces(), job.done
            data = await _joined(reply.chunks(pieces))
            if is_last:
                return await write(data + reply.closing(), more=False)
            await write(data)
    except ApiError as error:  # The status is already sent. OpenAI's clients raise on this event.
        await write(reply.failure(error), more=False)


class ScoreRoute:
    """The ASGI endpoint of /v1/score."""

    def __init__(self, service: Service) -> None:
        self.service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, ticket = self.service, Ticket[Scores](1)
        body = ScoreBody.parse(await _read_body(scope, receive, service.settings.max_body))
        named = service.names.concept(body.model)
        if not (concepts := list(dict.fromkeys(body.concept or ([named] if named else [])))):
            raise ApiError(
                400, "concept: give the name of a table or a condition, or a list of names", "concept"
            )
        with service.admit(ticket), _watching_client(receive, ticket):
            detectors, lengths = await service.prepare(
                concepts, "input", partial(self._check, body, concepts)
            )
            scored = []
            for texts in _batches(body.input, lengths):
                service.batcher.run(Task(partial(self._score, body, detectors, texts), ticket.put))
                scored += await ticket.get()
            response = await _json_in_parts(self._reply(scored, concepts, sum(lengths)))
            await response(scope, receive, send)

    def _check(self, body: ScoreBody, concepts: list[str]) -> tuple[list[Detector], list[int]]:
        service, limit = self.service, min(self.service.context, LONGEST_TEXT)
        detectors = list(map(self._detector, concepts))
        texts = list(map(check_unicode, body.input))
        sentences = tokenise(service.batcher.engine.model, service.tokenizer, texts, False)
        for text, sentence in zip(body.input, sentences, strict=True):
            if len(sentence.ids) > limit:
                raise TooLong(f"the text {excerpt(text)} is past the limit of {limit:,} tokens; shorten it")
        return detectors, [len(sentence.ids) for sentence in sentences]

    def _detector(self, concept: str) -> Detector:
        saved = self.service.catalog.saved(concept)
        try:
            return require_detector(saved) if isinstance(saved, Condition) else saved
        except SelfcondError as error:
            raise ApiError(400, str(error), "concept") from None

    def _score(self, body: ScoreBody, detectors: list[Detector], texts: list[str], engine: Engine) -> Scores:
        return score(engine, self.service.tokenizer, detectors, texts, k=body.k, by_token=body.by_token)

    def _reply(self, scored: list[Scores], concepts: list[str], tokens: int) -> Iterator[bytes]:
        head = {"object": "list", "model": self.service.name, "usage": {"prompt_tokens": tokens}}
        yield f'{to_json(head)[:-1]},"data":['.encode()
        for index, (scores, row) in enumerate((s, row) for s in scored for row in range(len(s))):
            entry: dict[str, Any] = {"object": "score", "index": index}
            entry["scores"] = dict(zip(concepts, map(_number, scores[row].tolist()), strict=True))
            if scores.readings:
                _, entry["tokens"], values = scores.readings[row]
                by_concept = zip(concepts, values.T.tolist(), strict=True)
                entry["token_scores"] = {name: list(map(_number, own)) for name, own in by_concept}
            yield b"," * bool(index) + to_json(entry).encode()
        yield b"]}"


def _batches(texts: list[str], lengths: list[int]) -> Iterator[list[str]]:
    first = tokens = 0
    for index, length in enumerate(lengths):
        if tokens and tokens + length > SCORE_BATCH_TOKENS:
            yield texts[first:index]
            first, tokens = index, 0
        tokens += length
    yield texts[first:]


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None
