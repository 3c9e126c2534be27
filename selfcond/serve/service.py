"""The server without HTTP: a `Service` owns the model, its conditions and its batcher.

The routes hand it parsed bodies. It checks them, turns them into the engine's requests and queues those.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePath
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

import torch

from selfcond.catalog.catalog import Catalog
from selfcond.catalog.control_vectors import ResidualStream
from selfcond.catalog.parsing import ConditionError, UnknownConcept, UnreadableFolder
from selfcond.conditions.bank import Capacity
from selfcond.conditions.condition import Condition
from selfcond.conditions.recipe import Recipe, Setting
from selfcond.engine.base import Engine
from selfcond.engine.loop import DecodeLoop
from selfcond.engine.opening import open_engine
from selfcond.engine.request import Request
from selfcond.errors import SelfcondError, TooLong
from selfcond.generation.prompts import template_variables
from selfcond.generation.reasoning import Splitter, special_tokens
from selfcond.generation.requests import RequestBuilder
from selfcond.model.anatomy import Tokenizer, embedding_weight, input_device, longest_text, unwrap
from selfcond.serve.batcher import Batcher, Event, Events, Job, ServedRow, Ticket, log
from selfcond.serve.detokenizer import Detokenizer, open_ended_tokens
from selfcond.serve.errors import ApiError
from selfcond.serve.metrics import Metrics
from selfcond.serve.protocol import MAX_CHOICES, Body, Conversation, refusal
from selfcond.serve.replies import TokenDecoder
from selfcond.serve.settings import Settings, check_folder

DEFAULT_TOKENS = 16  # This is OpenAI's default for a completion. A chat reply runs to its end.
PROMPT_ENDING_FIELDS = {"continue_final_message", "add_generation_prompt"}
MAX_LOGPROBS = 1 << 20  # The most log-probabilities in one reply, alternatives included.

# Handing a request to a thread costs more than preparing one that is no larger than this.
SMALL_BYTES, FEW_CHOICES = 2048, 4
THREADS_PER_CONCEPT = 2  # The event loop's thread pool has at least 5, so some stay free.
SHORTEST_DELAY = 0.001  # In seconds. The event loop's timers are no finer than this.
RESERVED_UNITS = 1 << 20  # On CUDA, room for this many units lets conditions change without a new CUDA graph.

Prepared = TypeVar("Prepared")


class ModelNames:
    """The names that a request's `model` field accepts: the served name, alone or as NAME:CONCEPT."""

    def __init__(self, served: str, catalog: Catalog) -> None:
        self.served, self.catalog = served, catalog

    def concept(self, model: str | None) -> str | None:
        """Return the concept in NAME:CONCEPT, or None for the plain model. Both parts may contain colons."""
        accepted = self.served, PurePath(self.served).name
        if model is None or model in accepted:
            return None
        for name in accepted:
            if model.startswith(f"{name}:") and (concept := model[len(name) + 1 :]):
                return concept
        raise self.unknown(model)

    def full(self, model: str | None) -> str:
        return f"{self.served}:{concept}" if (concept := self.concept(model)) else self.served

    def recipes(self, model: str | None, condition: tuple[Recipe, ...]) -> tuple[Recipe, ...]:
        if (concept := self.concept(model)) and condition:
            message = f"the model {model!r} names a condition already; leave condition out, or use "
            raise ApiError(400, f"{message}{self.served!r}", "condition")
        return (Recipe(concept),) if concept else condition

    def offered(self) -> list[str]:
        """Return the names that /v1/models lists. This may read tables from disk."""
        summaries: list[dict[str, Any]] = []
        with suppress(UnreadableFolder):  # The plain model is offered even then.
            summaries = self.catalog.summaries()
        keys = {Setting().key, Setting(chat=True).key}
        ready = [s for s in summaries if s["object"] == "condition" or keys & s.get("tuned", {}).keys()]
        return [self.served, *(f"{self.served}:{summary['id']}" for summary in ready)]

    def unknown(self, model: str | None) -> ApiError:
        message = f"the model {model!r} is not served here; use {self.served!r}, or another of /v1/models"
        return ApiError(404, message, "model", "model_not_found")


def _make_requests(
    builder: RequestBuilder,
    engine: Engine,
    settings: Settings,
    body: Body,
    condition: Condition | None,
    seed: int,
) -> list[Request]:
    """Check a body against the server's limits, and return an engine request for each of its choices."""
    chat, asked, most = isinstance(body, Conversation), body.new_tokens, settings.max_tokens
    if asked and asked > most:
        message = f"{body.length_field} is past this server's limit of {most:,}; ask for fewer tokens"
        raise ApiError(400, message, body.length_field)
    if body.stop_token_ids and max(body.stop_token_ids) >= (known := len(embedding_weight(builder.model))):
        message = f"stop_token_ids names token {max(body.stop_token_ids)}; the vocabulary ends at {known - 1}"
        raise ApiError(400, message, "stop_token_ids")
    variables = dict(settings.chat_template_kwargs or {})
    if isinstance(body, Conversation):
        variables |= template_variables(builder.tokenizer, body.chat_template_kwargs, body.effort)
        variables |= body.model_dump(include=PROMPT_ENDING_FIELDS, exclude_none=True)
    sampling, owner, requests = body.sampling, object(), list[Request]()
    for prompt in body.prompts:
        ids = builder.encode(prompt, variables=variables)
        default = min(most, max(builder.limit - len(ids), 1), most if chat else DEFAULT_TOKENS)
        length, group = default if asked is None else asked, object() if body.n > 1 else None
        for request in builder.requests(
            [ids] * body.n, length, condition, sampling, seed + len(requests), chat
        ):
            request.owner, request.prompt_group = owner, group
            requests.append(request)
        engine.check(requests[-1])
    if body.alternatives is not None:
        tokens = sum(request.max_new_tokens + body.echo * len(request.prompt) for request in requests)
        if (count := tokens * (1 + body.alternatives)) > MAX_LOGPROBS:
            message = f"that makes {count:,} log-probabilities, past the limit of {MAX_LOGPROBS:,}"
            raise ApiError(400, f"{message}; ask for fewer choices, tokens or alternatives", "logprobs")
    return requests


class Service:
    """Serves one model, which nothing else may use until `close`. All its jobs run on one event loop.

    Example:
        with selfcond.Service(model, tokenizer, "experts", selfcond.Settings(max_rows=32)) as service:
            app = selfcond.create_app(service)
    """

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
        self.token_decoder = TokenDecoder(tokenizer, self._specials)
        template_variables(tokenizer, self.settings.chat_template_kwargs)
        self._jobs: set[Ticket[Any]] = set()
        self._ready: list[Job] = []  # These jobs were prepared in this iteration of the event loop.
        self._semaphores: WeakValueDictionary[frozenset[str], asyncio.Semaphore] = WeakValueDictionary()
        self._loop: asyncio.AbstractEventLoop
        lengths = list(filter(None, [longest_text(inner), self.settings.max_context]))
        # A control vector may be added to the folder at any time, and needs this to be placed. It runs the
        # model, so it must come before the engine claims it.
        stream = ResidualStream(model)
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
        if isinstance(engine, DecodeLoop):
            lengths.append(engine.max_row_tokens + 1)  # A row's last token is never cached.
        self.context = min(lengths)
        self._builder = RequestBuilder(model, tokenizer, limit=self.context)
        self._builder.encode("")  # The first call changes the tokenizer's state, so it must run alone.
        self.capacity = engine.max_rows + self.settings.max_queue
        self.catalog = Catalog(folder, engine.checker, self.settings.any_model, stream)
        self.names = ModelNames(self.name, self.catalog)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.batcher.close()

    @contextmanager
    def admit(self, ticket: Ticket[Any]) -> Iterator[None]:
        """Reserve room in the queue for a request's choices, and free their rows when the block ends."""
        if (choices := ticket.unfinished) > (most := min(MAX_CHOICES, self.capacity)):
            raise ApiError(
                400, f"that makes {choices:,} choices, past the limit of {most}; ask for fewer choices", "n"
            )
        if choices + sum(job.unfinished for job in self._jobs) > self.capacity:
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full")
        self._loop = asyncio.get_running_loop()
        self._jobs.add(ticket)
        try:
            yield
        finally:
            self._jobs.remove(ticket)
            if ticket.unfinished and ticket.rows:
                self.batcher.cancel(ticket.rows)
            # The rows refer to the job, and such a cycle would wait for the garbage collector.
            ticket.rows = []

    async def prepare(self, concepts: Iterable[str], field: str, work: Callable[[], Prepared]) -> Prepared:
        """Run `work` in a thread, because tokenising the body's `field` and reading tables can be slow."""
        self.batcher.preparing += 1
        try:
            # Requests for the same tables share a few threads, so that a slow table cannot block all.
            async with self._semaphores.setdefault(
                frozenset(concepts), asyncio.Semaphore(THREADS_PER_CONCEPT)
            ):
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
                job.detokenizers = self._detokenizers(job, known)
        else:
            job.detokenizers = await self.prepare(
                (recipe.concept for recipe in recipes),
                body.prompt_field,
                lambda: self._detokenizers(job, self._condition(job, recipes)),
            )
        for index, detokenizer in enumerate(job.detokenizers):
            listener = partial(self._follow, job, index)
            is_followed = job.body.stream or bool(detokenizer.stops)
            job.rows.append(ServedRow(detokenizer.request, is_followed, job.arrived, listener))
            self.metrics.prompt_tokens.inc(len(detokenizer.request.prompt))
        if not self._ready:  # A burst of requests wakes the batcher only once.
            self._loop.call_soon(self._submit)
        self._ready.append(job)

    def interrupt(self) -> None:
        """End every running request with an error."""
        for job in self._jobs:
            job.put(ApiError(503, "the server is shutting down; try again", code="shutting_down"))

    @contextmanager
    def _refusing(self, field: str) -> Iterator[None]:
        """Turn the library's errors into API errors. `field` names the body's field that holds the text."""
        try:
            yield
        except TooLong as error:
            # LiteLLM and LangChain recognise a context overflow by these two phrases.
            known = f"the prompt is too long: this model's maximum context length is {self.context} tokens"
            raise ApiError(400, f"{known}, and {error}", field, "context_length_exceeded") from None
        except SelfcondError as error:
            raise refusal(error) if isinstance(error, ConditionError) else ApiError(400, str(error)) from None

    def _submit(self) -> None:
        jobs, self._ready = self._ready, []
        self.batcher.submit([row for job in jobs for row in job.rows])  # A finished job has no rows.

    def _condition(self, job: Job, recipes: Sequence[Recipe]) -> Condition | None:
        try:
            return self.catalog.condition(recipes, isinstance(job.body, Conversation))
        except UnknownConcept as error:
            raise (error if job.body.condition else self.names.unknown(job.body.model)) from None

    def _detokenizers(self, job: Job, condition: Condition | None) -> list[Detokenizer]:
        """Return a detokenizer for each choice, which holds the choice's request."""
        body, chat = job.body, isinstance(job.body, Conversation)
        requests = _make_requests(
            self._builder, self.batcher.engine, self.settings, body, condition, job.seed
        )
        # Decoded text leaves special tokens out, so stop strings that contain them need their ids.
        specials = {i: text for stop in body.stop for i, text in self._specials.items() if text in stop}
        stop_tokens = {*body.stop_token_ids, *(i for i, text in specials.items() if text in body.stop)}
        reply_format, continued_text, detokenizers = (
            self._builder.reply_format if chat else None,
            body.continued_text,
            [],
        )
        for request in requests:
            request.stop_tokens = stop_tokens.union(request.stop_tokens)
            splitter = Splitter(reply_format, request.prompt, continued_text) if reply_format else None
            detokenizers.append(
                Detokenizer(
                    self.tokenizer,
                    self._open_ended,
                    request,
                    body.stop,
                    splitter,
                    specials,
                    bool(continued_text),
                )
            )
        return detokenizers

    def _follow(self, job: Job, choice: int, event: Event) -> None:
        """Decode a row's new tokens. This runs on the event loop, so the batch does not wait for it."""
        detokenizer = job.detokenizers[choice]
        if detokenizer.finish or job not in self._jobs:
            return
        if isinstance(event, ApiError):
            return job.put(event)
        try:
            detokenizer.advance(*event)
        except Exception:
            log.exception("a row's tokens cannot be decoded")
            return job.put(ApiError(500, "the server failed; see its log"))
        if detokenizer.finish and not event.finish:  # The text has met a stop string.
            self.batcher.cancel([job.rows[choice]], detokenizer.finish)
        job.unfinished -= bool(detokenizer.finish)
        if detokenizer.finish or (job.body.stream and detokenizer.has_news):
            job.put(choice)

    def _publish(self, events: Events, delay: float) -> None:
        def deliver() -> None:
            for row, event in events:
                row.listener(event)

        with suppress(RuntimeError):  # The event loop has closed, so nobody is listening.
            if delay < SHORTEST_DELAY:
                self._loop.call_soon_threadsafe(deliver)
            else:
                self._loop.call_soon_threadsafe(self._loop.call_later, delay, deliver)
