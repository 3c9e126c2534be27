"""A model, its tables and its batch: what the routes share. Requests are checked here, before they join."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePath
from typing import Self
from weakref import WeakValueDictionary

import torch

from selfcond.conditions.bank import Capacity
from selfcond.errors import SelfcondError, TooLong
from selfcond.generation.builder import RequestBuilder
from selfcond.generation.loop import Loop
from selfcond.generation.opening import open_engine
from selfcond.generation.request import Request, Sampling
from selfcond.model.anatomy import Tokenizer, input_device, longest_text, unwrap
from selfcond.serve.batcher import Batcher, Event, Events, Row, log
from selfcond.serve.errors import ApiError
from selfcond.serve.job import Job, Piece
from selfcond.serve.metrics import Metrics
from selfcond.serve.protocol import MAX_CHOICES, Body, ChatBody, refusal
from selfcond.serve.settings import Settings, check_folder
from selfcond.serve.transcript import Transcript, open_ended_tokens
from selfcond.steering.catalog import Catalog
from selfcond.steering.errors import ConditionError

DEFAULT_TOKENS = 16  # of a completion, as in OpenAI's API; a chat reply runs to its end
THREADS_PER_CONCEPT = 2  # of the event loop's pool, which has at least 5
RESERVED_UNITS = 1 << 20  # on CUDA, so that conditions come and go without a new graph


class Service:
    """Has the model to itself until it is closed. Its jobs all run on one event loop."""

    def __init__(
        self,
        model: torch.nn.Module,
        tokenizer: Tokenizer,
        experts: str | os.PathLike[str],
        settings: Settings | None = None,
    ) -> None:
        folder, inner = check_folder(Path(experts)), unwrap(model)
        self.tokenizer, self.settings = tokenizer, settings or Settings()
        self.name = self.settings.name or str(inner.name_or_path) or type(inner).__name__
        self.started = int(time.time())
        self.metrics = Metrics()
        self._open_ended = open_ended_tokens(tokenizer)
        self._jobs: set[Job] = set()
        self._turns: WeakValueDictionary[frozenset[str], asyncio.Semaphore] = WeakValueDictionary()
        self._loop: asyncio.AbstractEventLoop
        lengths = list(filter(None, [longest_text(inner), self.settings.max_context]))
        opener = partial(
            open_engine,
            model,
            max_rows=self.settings.max_rows,
            cache_tokens=self.settings.cache_tokens,
            longest=min(lengths),
            weights=self.settings.weights,
            capacity=Capacity(RESERVED_UNITS) if input_device(inner).type == "cuda" else None,
        )
        self.batcher = Batcher(opener, self._publish, self.metrics)
        engine = self.batcher.engine
        if isinstance(engine, Loop):
            lengths.append(engine.most_tokens + 1)  # a row's last token takes no room
        self.context = min(lengths)
        self._builder = RequestBuilder(model, tokenizer, limit=self.context)
        self._builder.encode("")  # the first call changes the tokenizer's state, so it must run alone
        self.places = engine.max_rows + self.settings.max_queue
        self.catalog = Catalog(folder, engine.fit, self.settings.any_model)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.batcher.close()

    def check_name(self, model: str | None) -> None:
        if model not in (None, self.name, PurePath(self.name).name):
            message = f"the model {model!r} is not served here; use {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    @contextmanager
    def admit(self, body: Body) -> Iterator[Job]:
        """Hold places for a request's choices. However the block ends, their rows are freed."""
        self.check_name(body.model)
        choices, most = len(body.prompts) * body.n, min(MAX_CHOICES, self.places)
        if choices > most:
            raise ApiError(
                400, f"that makes {choices:,} choices, past the limit of {most}; ask for fewer", "n"
            )
        if choices + sum(job.unfinished for job in self._jobs) > self.places:
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full")
        self._loop = asyncio.get_running_loop()
        job = Job(body, choices)
        self._jobs.add(job)
        try:
            yield job
        finally:
            self._jobs.remove(job)
            if job.unfinished and job.rows:
                self.batcher.cancel(job.rows)
            job.rows = []  # they refer to the job, and a cycle would wait for the collector

    async def start(self, job: Job) -> None:
        """Tokenising and making a condition can be slow, so neither runs on the loop or in the batch."""
        # Requests for the same tables take turns, or those that wait for a slow one would take every thread.
        concepts = frozenset(spec.concept for spec in job.body.condition)
        self.batcher.preparing += 1
        try:
            async with self._turns.setdefault(concepts, asyncio.Semaphore(THREADS_PER_CONCEPT)):
                requests = await asyncio.to_thread(self._requests, job.body, job.seed)
        except TooLong as error:
            field = "messages" if isinstance(job.body, ChatBody) else "prompt"
            raise ApiError(400, str(error), field, "context_length_exceeded") from None
        except SelfcondError as error:
            raise refusal(error) if isinstance(error, ConditionError) else ApiError(400, str(error)) from None
        finally:
            self.batcher.preparing -= 1
        for index, request in enumerate(requests):
            transcript = Transcript(self.tokenizer, self._open_ended, request, job.body.stop)
            listener = partial(self._follow, job, index, transcript)
            job.rows.append(Row(request, job.body.stream or bool(transcript.stops), job.arrived, listener))
            self.metrics.prompt_tokens.inc(len(request.prompt))
        self.batcher.submit(job.rows)

    def interrupt(self) -> None:
        """End every request under way with an error."""
        for job in self._jobs:
            job.hear(ApiError(503, "the server is shutting down; try again", code="shutting_down"))

    def _requests(self, body: Body, seed: int) -> list[Request]:
        chat, asked, most = isinstance(body, ChatBody), body.new_tokens, self.settings.max_tokens
        if asked and asked > most:
            message = f"max_tokens is past this server's limit of {most:,}; ask for fewer"
            raise ApiError(400, message, "max_tokens")
        sampling = Sampling(body.temperature, max(body.top_k, 0), body.top_p, body.repetition_penalty)
        condition = self.catalog.condition(body.condition, chat)
        requests: list[Request] = []
        for prompt in body.prompts:
            ids = self._builder.encode(prompt)
            length = asked or min(most, max(self.context - len(ids), 1), most if chat else DEFAULT_TOKENS)
            requests += self._builder.requests(
                [ids] * body.n, length, condition, sampling, seed + len(requests), chat
            )
            self.batcher.engine.check(requests[-1])
        return requests

    def _follow(self, job: Job, choice: int, transcript: Transcript, event: Event) -> None:
        """Make text of a row's new tokens. It runs on the event loop, so the batch does not wait for it."""
        if transcript.finish or job not in self._jobs:
            return
        if isinstance(event, ApiError):
            return job.hear(event)
        try:
            transcript.advance(*event)
        except Exception:
            log.exception("a row's tokens cannot be decoded")
            return job.hear(ApiError(500, "the server failed; see its log"))
        if transcript.finish and not event.finish:  # it has met a stop string
            self.batcher.cancel([job.rows[choice]], transcript.finish)
        if (job.body.stream or transcript.finish) and ((text := transcript.take()) or transcript.finish):
            job.hear(Piece(choice, text, transcript.finish, transcript.tokens))

    def _publish(self, events: Events) -> None:
        def deliver() -> None:
            for row, event in events:
                row.listener(event)

        with suppress(RuntimeError):  # the loop has closed, and nobody listens
            self._loop.call_soon_threadsafe(deliver)
