"""A model, its tables and its batch: what the routes share. Requests are checked here, before they join."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

import torch

from selfcond.conditions.bank import Capacity
from selfcond.conditions.condition import Condition
from selfcond.conditions.recipe import Recipe
from selfcond.errors import SelfcondError, TooLong
from selfcond.generation.builder import RequestBuilder
from selfcond.generation.chat import template_variables
from selfcond.generation.loop import Loop
from selfcond.generation.opening import open_engine
from selfcond.generation.reasoning import Splitter, special_tokens
from selfcond.model.anatomy import Tokenizer, input_device, longest_text, unwrap
from selfcond.serve.batcher import Batcher, Event, Events, Row, log
from selfcond.serve.errors import ApiError
from selfcond.serve.fields import refusal
from selfcond.serve.job import Job, Ticket
from selfcond.serve.logprobs import Speller
from selfcond.serve.metrics import Metrics
from selfcond.serve.names import Names
from selfcond.serve.preparing import make_requests
from selfcond.serve.protocol import MAX_CHOICES, Conversation
from selfcond.serve.settings import Settings, check_folder
from selfcond.serve.transcript import Transcript, open_ended_tokens
from selfcond.steering.catalog import Catalog
from selfcond.steering.errors import ConditionError, UnknownConcept

# Handing a request to a thread costs more than preparing one that is no larger than this.
SMALL_BYTES, FEW_CHOICES = 2048, 4
THREADS_PER_CONCEPT = 2  # of the event loop's pool, which has at least 5
SHORTEST_DELAY = 0.001  # seconds; the event loop's timers are no finer
RESERVED_UNITS = 1 << 20  # on CUDA, so that conditions come and go without a new graph

Prepared = TypeVar("Prepared")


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
        self._specials = special_tokens(tokenizer)
        self.speller = Speller(tokenizer, self._specials)
        template_variables(tokenizer, self.settings.chat_template_kwargs)
        self._jobs: set[Ticket[Any]] = set()
        self._ready: list[Job] = []  # prepared in this turn of the event loop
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
        self.names = Names(self.name, self.catalog)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.batcher.close()

    @contextmanager
    def admit(self, ticket: Ticket[Any]) -> Iterator[None]:
        """Hold places for a request's choices. However the block ends, their rows are freed."""
        if (choices := ticket.unfinished) > (most := min(MAX_CHOICES, self.places)):
            raise ApiError(
                400, f"that makes {choices:,} choices, past the limit of {most}; ask for fewer", "n"
            )
        if choices + sum(job.unfinished for job in self._jobs) > self.places:
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full")
        self._loop = asyncio.get_running_loop()
        self._jobs.add(ticket)
        try:
            yield
        finally:
            self._jobs.remove(ticket)
            if ticket.unfinished and ticket.rows:
                self.batcher.cancel(ticket.rows)
            ticket.rows = []  # they refer to the job, and a cycle would wait for the collector

    async def prepare(self, concepts: Iterable[str], field: str, work: Callable[[], Prepared]) -> Prepared:
        """Tokenising `field` and reading tables can be slow, so neither runs on the loop or in the batch."""
        self.batcher.preparing += 1
        try:
            # Requests for the same tables take turns, or those that wait for a slow one take every thread.
            async with self._turns.setdefault(frozenset(concepts), asyncio.Semaphore(THREADS_PER_CONCEPT)):
                with self._refusing(field):
                    return await asyncio.to_thread(work)
        finally:
            self.batcher.preparing -= 1

    async def start(self, job: Job, size: int) -> None:
        """Prepare a job whose body had `size` bytes, and queue its rows."""
        body = job.body
        recipes = self.names.recipes(body.model, body.condition)
        is_small = size <= SMALL_BYTES and job.unfinished <= FEW_CHOICES
        known = self.catalog.recall(recipes, isinstance(body, Conversation)) if is_small and recipes else None
        if is_small and (known is not None or not recipes):
            with self._refusing(body.prompt_field):
                job.transcripts = self._transcripts(job, known)
        else:
            job.transcripts = await self.prepare(
                (recipe.concept for recipe in recipes),
                body.prompt_field,
                lambda: self._transcripts(job, self._condition(job, recipes)),
            )
        for index, transcript in enumerate(job.transcripts):
            listener = partial(self._follow, job, index)
            is_followed = job.body.stream or bool(transcript.stops)
            job.rows.append(Row(transcript.request, is_followed, job.arrived, listener))
            self.metrics.prompt_tokens.inc(len(transcript.request.prompt))
        if not self._ready:  # a burst wakes the batcher only once
            self._loop.call_soon(self._submit)
        self._ready.append(job)

    def interrupt(self) -> None:
        """End every request under way with an error."""
        for job in self._jobs:
            job.hear(ApiError(503, "the server is shutting down; try again", code="shutting_down"))

    @contextmanager
    def _refusing(self, field: str) -> Iterator[None]:
        """Turn the library's errors into the API's. `field` holds the text."""
        try:
            yield
        except TooLong as error:
            # LiteLLM and LangChain know an overflow by these two phrases.
            known = f"the prompt is too long: this model's maximum context length is {self.context} tokens"
            raise ApiError(400, f"{known}, and {error}", field, "context_length_exceeded") from None
        except SelfcondError as error:
            raise refusal(error) if isinstance(error, ConditionError) else ApiError(400, str(error)) from None

    def _submit(self) -> None:
        jobs, self._ready = self._ready, []
        self.batcher.submit([row for job in jobs for row in job.rows])  # a job that has ended has none

    def _condition(self, job: Job, recipes: Sequence[Recipe]) -> Condition | None:
        try:
            return self.catalog.condition(recipes, isinstance(job.body, Conversation))
        except UnknownConcept as error:
            raise (error if job.body.condition else self.names.unknown(job.body.model)) from None

    def _transcripts(self, job: Job, condition: Condition | None) -> list[Transcript]:
        """One for each choice, with its request."""
        body, chat = job.body, isinstance(job.body, Conversation)
        requests = make_requests(self._builder, self.batcher.engine, self.settings, body, condition, job.seed)
        # A text leaves special tokens out, so the stop strings that spell them need their ids.
        specials = {i: text for stop in body.stop for i, text in self._specials.items() if text in stop}
        stop_tokens = {*body.stop_token_ids, *(i for i, text in specials.items() if text in body.stop)}
        layout, begun, transcripts = self._builder.reply_format if chat else None, body.begun, []
        for request in requests:
            request.stop_tokens = stop_tokens.union(request.stop_tokens)
            splitter = Splitter(layout, request.prompt, begun) if layout else None
            transcripts.append(
                Transcript(
                    self.tokenizer, self._open_ended, request, body.stop, splitter, specials, bool(begun)
                )
            )
        return transcripts

    def _follow(self, job: Job, choice: int, event: Event) -> None:
        """Make text of a row's new tokens. It runs on the event loop, so the batch does not wait for it."""
        transcript = job.transcripts[choice]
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
        job.unfinished -= bool(transcript.finish)
        if transcript.finish or (job.body.stream and transcript.has_news):
            job.hear(choice)

    def _publish(self, events: Events, delay: float) -> None:
        def deliver() -> None:
            for row, event in events:
                row.listener(event)

        with suppress(RuntimeError):  # the loop has closed, and nobody listens
            if delay < SHORTEST_DELAY:
                self._loop.call_soon_threadsafe(deliver)
            else:
                self._loop.call_soon_threadsafe(self._loop.call_later, delay, deliver)
