"""The thread that owns the model, and each request's progress through its batch."""

import asyncio
import logging
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from selfcond.conditions.condition import Condition
from selfcond.engine.base import Engine
from selfcond.engine.request import Request
from selfcond.errors import SelfcondError
from selfcond.sampling import Sampling
from selfcond.serve.detokenizer import Detokenizer
from selfcond.serve.errors import ApiError, model_failed
from selfcond.serve.metrics import Metrics
from selfcond.serve.protocol import Body

# A step for one row costs nearly as much as one for many, so an empty batch waits for the rest of a burst:
# while requests are being prepared or follow each other within the gap, up to a limit.
BURST_GAP, BURST_SECONDS = 0.004, 0.05
# Writing a chunk costs the host several times as much as generating a token. When tokens come faster than
# this, the rows take turns, and a row's chunk holds all that it has generated since its last turn.
CHUNKS_PER_SECOND = 2000
NOT_FINITE = "the model's logits are not finite under this condition; lower k or the strength"

log = logging.getLogger(__name__)


class Progress(NamedTuple):
    """A row after a step. Its listener makes text of the tokens, while the next step runs."""

    tokens: int
    finish: str | None


Event = Progress | ApiError


@dataclass(eq=False)
class ServedRow:
    request: Request
    is_followed: bool  # else its listener hears only of its end
    arrived: float  # by time.monotonic
    listener: Callable[[Event], None]
    tokens: int = 0  # that the metrics have counted


class Errand(NamedTuple):
    """Short work with the model, between two steps. Its listener hears the result, or an ApiError."""

    work: Callable[[Engine], object]
    listener: Callable[[Any], None]


Events = list[tuple[ServedRow | Errand, Any]]


class Batcher:
    """Every row gets an end, unless it is cancelled.

    `publish` is called on the batcher's thread, with events and the seconds after which to deliver them.
    """

    def __init__(
        self,
        opener: Callable[[], AbstractContextManager[Engine]],
        publish: Callable[[Events, float], None],
        metrics: Metrics,
    ) -> None:
        self._opener, self._publish, self._metrics = opener, publish, metrics
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None ends the thread
        self._rows: dict[Request, ServedRow] = {}
        self._behind: dict[ServedRow, None] = {}  # rows with tokens to report; the first has waited longest
        self._last_step = time.monotonic()
        self._errands: deque[Errand] = deque()
        self.preparing = 0  # requests that its owner is about to submit
        self.failure: Exception | None = None  # why it can generate no more
        self.engine: Engine  # other threads only check requests with it
        self._started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="selfcond-batcher", daemon=True)
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self.close()
            raise

    def submit(self, rows: Sequence[ServedRow]) -> None:
        self._inbox.put(partial(self._join, rows))

    def cancel(self, rows: Sequence[ServedRow], reason: str = "cancelled") -> None:
        self._inbox.put(partial(self._leave, rows, reason))

    def run(self, errand: Errand) -> None:
        self._inbox.put(partial(self._errands.append, errand))

    def close(self) -> None:
        """Stop after the step under way, and put the model back as it was."""
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._run_engine():
                pass
        except Exception as error:
            self.failure = error
            if not self._started.done():
                self._started.set_exception(error)
                return
            log.exception("the model cannot be started again")
            self._join(list(self._rows.values()))
            while True:
                while self._errands:
                    self._publish([(self._errands.popleft(), model_failed())], 0)
                if not (order := self._inbox.get()):
                    return
                order()

    def _run_engine(self) -> bool:
        """True once closed. False after a failed step, which leaves an engine that cannot be trusted."""
        with self._opener() as engine:
            _warm_up(engine)
            self.engine = engine
            if not self._started.done():
                self._started.set_result(None)
            self._join(list(self._rows.values()))  # those that were only waiting when a step failed
            try:
                while self._take_orders():
                    if not self.engine.idle:
                        self._step()
                    if self._errands:
                        self._run_errand(self._errands.popleft())
            except Exception:
                log.exception("a step failed; its requests get an error, and the engine starts again")
                self._metrics.failures.inc()
                spared = set(engine.waiting)
                # A failure with nothing in the batch must cost something, or it would recur forever.
                lost = [row for request, row in self._rows.items() if request not in spared]
                error = ApiError(500, "the model failed during this request; try again", code="step_failed")
                self._fail(lost or list(self._rows.values()), error)
                return False
        return True

    def _take_orders(self) -> bool:
        """Returns once there is work to do, or False when closed."""
        burst_ends = 0.0
        while True:
            self._metrics.running.set(self.engine.running)
            self._metrics.waiting.set(len(self.engine.waiting))
            idle = self.engine.idle and not self._errands
            patience = max(0.0, min(BURST_GAP, burst_ends - time.monotonic()))
            try:
                order = self._inbox.get(timeout=None if idle else patience)
            except Empty:
                if patience and self.preparing:
                    continue
                return True
            if order is None:
                return False
            if idle:
                burst_ends = time.monotonic() + BURST_SECONDS
            order()

    def _join(self, rows: Sequence[ServedRow]) -> None:
        self._rows.update((row.request, row) for row in rows)
        if self.failure:
            return self._fail(rows, model_failed())
        for row in rows:
            try:
                self.engine.submit(row.request)
            except SelfcondError as error:  # it was checked against an engine that had more memory
                self._fail([row], ApiError(400, str(error)))

    def _leave(self, rows: Sequence[ServedRow], reason: str) -> None:
        for row in rows:
            if row.request in self._rows:
                self._end(row, reason)
                self.engine.cancel(row.request)

    def _step(self) -> None:
        start, start_cpu = time.monotonic(), time.thread_time()
        advanced = self.engine.step()
        now, busy, generated = time.monotonic(), time.thread_time() - start_cpu, 0
        events: Events = []
        ended = []
        for request in advanced:
            row, tokens = self._rows[request], len(request.tokens)
            if not row.tokens:
                self._metrics.first_token.observe(now - row.arrived)
            if request.finish:
                ended.append(row)
            elif row.is_followed and row.tokens:
                self._behind[row] = None
            elif row.is_followed:  # a first token never waits for a turn
                events.append((row, Progress(tokens, None)))
            generated += tokens - row.tokens
            row.tokens = tokens
        for row in ended:  # forgotten last, so that an exception above still finds them to tell
            if (finish := str(row.request.finish)) == "error":
                events.append((row, ApiError(400, NOT_FINITE, "condition", "not_finite")))
            else:
                events.append((row, Progress(row.tokens, finish)))
            self._end(row, finish)
        self._metrics.step.observe(now - start)
        self._metrics.generated_tokens.inc(generated)
        if events:
            self._publish(events, 0)
        # The event loop shares the GIL with the next step, so it writes while that waits for its device.
        self._give_turns(now, delay=min(busy, now - start - busy))

    def _give_turns(self, now: float, delay: float) -> None:
        turns, self._last_step = math.ceil((now - self._last_step) * CHUNKS_PER_SECOND), now
        if rows := list(islice(self._behind, turns)):
            for row in rows:
                del self._behind[row]
            self._publish([(row, Progress(row.tokens, None)) for row in rows], delay)

    def _run_errand(self, errand: Errand) -> None:
        try:
            result = errand.work(self.engine)
        except SelfcondError as error:
            result = ApiError(400, str(error))
        except Exception:
            log.exception("the model failed between two steps")
            result = ApiError(500, "the model failed during this request; try again")
        self._publish([(errand, result)], 0)

    def _fail(self, rows: Sequence[ServedRow], error: ApiError) -> None:
        for row in rows:
            self._end(row, "error")
        if rows:
            self._publish([(row, error) for row in rows], 0)

    def _end(self, row: ServedRow, reason: str) -> None:
        del self._rows[row.request]
        self._behind.pop(row, None)
        self._metrics.finished.labels(reason).inc()


def _warm_up(engine: Engine) -> None:
    """Compile the kernels before a client has to wait for it, and prove that the model runs."""
    site = engine.fit.forcible[0]
    unchanged = Condition.from_entries([site], [0], [1.0], [0.0])
    list(engine.run([Request([0], 2, unchanged, Sampling(top_p=0.9))]))
    engine.capture()


News = TypeVar("News")

# Seeds and ids are no secrets, and asking the system for them would hand the GIL to another thread.
_random = random.Random()


def new_id(prefix: str) -> str:
    return f"{prefix}{_random.getrandbits(128):032x}"


class Piece(NamedTuple):
    choice: int
    text: str
    finish: str | None
    tokens: int  # of the choice, so far
    reasoning: str = ""


class Ticket(Generic[News]):
    """A request's places in the queue, and what it hears: news of its work, or the error that ends it."""

    def __init__(self, places: int) -> None:
        self.unfinished = places
        self.rows: list[ServedRow] = []
        self._heard: list[News] = []
        self._error: ApiError | None = None
        self._has_heard = asyncio.Event()

    def hear(self, event: News | ApiError) -> None:
        if isinstance(event, ApiError):
            self._error = self._error or event
        else:
            self._heard.append(event)
        self._has_heard.set()

    async def news(self) -> list[News]:
        """All that has come, and at least one."""
        await self._has_heard.wait()
        if self._error:
            raise self._error
        self._has_heard.clear()
        news, self._heard = self._heard, []
        return news


class Job(Ticket[int]):
    """Of a request that generates. It hears the numbers of the choices that have new text."""

    def __init__(self, body: Body) -> None:
        super().__init__(len(body.prompts) * body.n)
        self.body = body
        self.seed = _random.getrandbits(48) if body.seed is None else body.seed  # exact in JavaScript too
        self.arrived = time.monotonic()
        self.transcripts: list[Detokenizer] = []  # by choice

    @property
    def done(self) -> bool:
        return not (self.unfinished or self._heard)

    async def pieces(self) -> list[Piece]:
        """One for each choice that has new text, however many tokens the client is behind."""
        found = ((choice, self.transcripts[choice]) for choice in dict.fromkeys(await self.news()))
        return [Piece(choice, t.take(), t.finish, t.tokens, t.take_reasoning()) for choice, t in found]
