"""The routes that generate."""

from starlette.types import Receive, Scope, Send

from selfcond.serve.errors import ApiError
from selfcond.serve.exchange import joined, json_in_parts, read_body, watching_client
from selfcond.serve.job import Job
from selfcond.serve.protocol import Body
from selfcond.serve.replies import Reply
from selfcond.serve.responses import ResponseReply
from selfcond.serve.service import Service

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Completions:
    def __init__(self, service: Service, kind: type[Body], reply: type[Reply | ResponseReply]) -> None:
        self.service, self.kind, self.reply = service, kind, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self.service
        data = await read_body(scope, receive, service.settings.max_body)
        job = Job(self.kind.parse(data))
        with service.admit(job), watching_client(receive, job):
            await service.start(job, len(data))
            reply = self.reply(service.names.full(job.body.model), job, service.speller)
            if job.body.stream:
                return await _stream(job, reply, send)
            pieces = []
            while not job.done:
                pieces += await job.pieces()
            response = await json_in_parts(reply.whole(pieces))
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
            data = await joined(reply.chunks(pieces))
            if is_last:
                return await write(data + reply.closing(), more=False)
            await write(data)
    except ApiError as error:  # the status has gone out; OpenAI's clients raise on this event
        await write(reply.failure(error), more=False)
