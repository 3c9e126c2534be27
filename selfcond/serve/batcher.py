"""Continuous batching: the `Batcher` thread steps the engine, and a `Job` receives a request's results."""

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

# A step for one row costs nearly as much as a step for many, so an empty batch waits for the rest of a burst.
# It waits while requests are being prepared or arrive within the gap, and for BURST_SECONDS at most.
BURST_GAP, BURST_SECONDS = 0.004, 0.05
# Writing a chunk costs the host several times as much as generating a token. When tokens come faster than
# this, the rows take turns, and a row's chunk holds all that it has generated since its last turn.
CHUNKS_PER_SECOND = 2000
NOT_FINITE = "the model's logits are not finite under this condition; lower k or the strength"

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Seeds and ids are not secret, and asking the system for them would hand the GIL to another thread.
_random = random.Random()


class Progress(NamedTuple):
    """The state of a row after a step. The row's listener decodes the tokens while the next step runs."""

    tokens: int
    finish: str | None


Event = Progress | ApiError


@dataclass(eq=False)
class ServedRow:
    """An engine request, with the listener that receives its progress."""

    request: Request
    is_followed: bool  # If this is false, the listener is called only when the row ends.
    arrived: float  # This is a value of time.monotonic.
    listener: Callable[[Event], None]
    tokens: int = 0  # The metrics have counted this many tokens.


class Task(NamedTuple):
    """Short work with the model between two steps. Its listener gets the result or an ApiError."""

    work: Callable[[Engine], object]
    listener: Callable[[Any], None]


Events = list[tuple[ServedRow | Task, Any]]


class Batcher:
    """Runs the engine in its own thread. Every row gets a final event, unless it is cancelled.

    `publish` is called on the batcher's thread, with events and the seconds after which to deliver them.
    """

    def __init__(
        self,
        opener: Callable[[], AbstractContextManager[Engine]],
        publish: Callable[[Events, float], None],
        metrics: Metrics,
    ) -> None:
        self._opener, self._publish, self._metrics = opener, publish, metrics
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None ends the thread.
        self._rows: dict[Request, ServedRow] = {}
        # These rows have new tokens to report. The first one has waited longest.
        self._unreported: dict[ServedRow, None] = {}
        self._last_step = time.monotonic()
        self._tasks: deque[Task] = deque()
        self.preparing = 0  # The service is about to submit this many requests.
        self.failure: Exception | None = None  # This is set when the engine cannot be restarted.
        self.engine: Engine  # Other threads may use it only to check requests.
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

    def run(self, task: Task) -> None:
        self._inbox.put(partial(self._tasks.append, task))

    def close(self) -> None:
        """Stop after the current step, and put the model back as it was."""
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
                while self._tasks:
                    self._publish([(self._tasks.popleft(), model_failed())], 0)
                if not (command := self._inbox.get()):
                    return
                command()

    def _run_engine(self) -> bool:
        """Open an engine and run it. Return True when closed, or False if a failed step needs a new one."""
        with self._opener() as engine:
            _warm_up(engine)
            self.engine = engine
            if not self._started.done():
                self._started.set_result(None)
            self._join(list(self._rows.values()))  # These rows were still queued when a step failed.
            try:
                while self._read_inbox():
                    if not self.engine.idle:
                        self._step()
                    if self._tasks:
                        self._run_task(self._tasks.popleft())
            except Exception:
                log.exception("a step failed; its requests get an error, and the engine starts again")
                self._metrics.failures.inc()
                spared = set(engine.waiting)
                # If the batch was empty, the queued rows fail instead, or the failure would recur forever.
                lost = [row for request, row in self._rows.items() if request not in spared]
                error = ApiError(500, "the model failed during this request; try again", code="step_failed")
                self._fail(lost or list(self._rows.values()), error)
                return False
        return True

    def _read_inbox(self) -> bool:
        """Run the commands in the inbox. Return True once there is work to do, or False when closed."""
        burst_ends = 0.0
        while True:
            self._metrics.running.set(self.engine.running)
            self._metrics.waiting.set(len(self.engine.waiting))
            idle = self.engine.idle and not self._tasks
            timeout = max(0.0, min(BURST_GAP, burst_ends - time.monotonic()))
            try:
                command = self._inbox.get(timeout=None if idle else timeout)
            except Empty:
                if timeout and self.preparing:
                    continue
                return True
            if command is None:
                return False
            if idle:
                burst_ends = time.monotonic() + BURST_SECONDS
            command()

    def _join(self, rows: Sequence[ServedRow]) -> None:
        self._rows.update((row.request, row) for row in rows)
        if self.failure:
            return self._fail(rows, model_failed())
        for row in rows:
            try:
                self.engine.submit(row.request)
            except SelfcondError as error:  # The request was checked against an engine with more memory.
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
                self._unreported[row] = None
            elif row.is_followed:  # A first token is reported at once.
                events.append((row, Progress(tokens, None)))
            generated += tokens - row.tokens
            row.tokens = tokens
        # These rows are removed last, so that they still get an error if the code above raises.
        for row in ended:
            if (finish := str(row.request.finish)) == "error":
                events.append((row, ApiError(400, NOT_FINITE, "condition", "not_finite")))
            else:
                events.append((row, Progress(row.tokens, finish)))
            self._end(row, finish)
        self._metrics.step.observe(now - start)
        self._metrics.generated_tokens.inc(generated)
        if events:
            self._publish(events, 0)
        # The event loop shares the GIL with the next step, so the delay makes it write while that step waits
        # for the device.
        self._report_waiting_rows(now, delay=min(busy, now - start - busy))

    def _report_waiting_rows(self, now: float, delay: float) -> None:
        turns, self._last_step = math.ceil((now - self._last_step) * CHUNKS_PER_SECOND), now
        if rows := list(islice(self._unreported, turns)):
            for row in rows:
                del self._unreported[row]
            self._publish([(row, Progress(row.tokens, None)) for row in rows], delay)

    def _run_task(self, task: Task) -> None:
        try:
            result = task.work(self.engine)
        except SelfcondError as error:
            result = ApiError(400, str(error))
        except Exception:
            log.exception("the model failed between two steps")
            result = ApiError(500, "the model failed during this request; try again")
        self._publish([(task, result)], 0)

    def _fail(self, rows: Sequence[ServedRow], error: ApiError) -> None:
        for row in rows:
            self._end(row, "error")
        if rows:
            self._publish([(row, error) for row in rows], 0)

    def _end(self, row: ServedRow, reason: str) -> None:
        del self._rows[row.request]
        self._unreported.pop(row, None)
        self._metrics.finished.labels(reason).inc()


def _warm_up(engine: Engine) -> None:
    """Compile the kernels before a client has to wait for it, and prove that the model runs."""
    site = engine.checker.forcible[0]
    unchanged = Condition.from_entries([site], [0], [1.0], [0.0])
    list(engine.run([Request([0], 2, unchanged, Sampling(top_p=0.9))]))
    engine.capture()


def new_id(prefix: str) -> str:
    return f"{prefix}{_random.getrandbits(128):032x}"


class Piece(NamedTuple):
    """The new text of one choice."""

    choice: int
    text: str
    finish: str | None
    tokens: int  # The choice has this many tokens so far.
    reasoning: str = ""


class Ticket(Generic[Result]):
    """A request's room in the queue, and the mailbox for its results or for the error that ends it."""

    def __init__(self, choices: int) -> None:
        self.unfinished = choices
        self.rows: list[ServedRow] = []
        self._results: list[Result] = []
        self._error: ApiError | None = None
        self._has_arrived = asyncio.Event()

    def put(self, event: Result | ApiError) -> None:
        if isinstance(event, ApiError):
            self._error = self._error or event
        else:
            self._results.append(event)
        self._has_arrived.set()

    async def get(self) -> list[Result]:
        """Wait for at least one result, and return all that have arrived."""
        await self._has_arrived.wait()
        if self._error:
            raise self._error
        self._has_arrived.clear()
        results, self._results = self._results, []
        return results


class Job(Ticket[int]):
    """The ticket of a request that generates. Its results are the indices of the choices with new text."""

    def __init__(self, body: Body) -> None:
        super().__init__(len(body.prompts) * body.n)
        self.body = body
        # JavaScript's numbers hold a seed of 48 bits exactly.
        self.seed = _random.getrandbits(48) if body.seed is None else body.seed
        self.arrived = time.monotonic()
        self.detokenizers: list[Detokenizer] = []  # There is one for each choice.

    @property
    def done(self) -> bool:
        return not (self.unfinished or self._results)

    async def pieces(self) -> list[Piece]:
        """Return one piece for each choice that has new text, however far behind the client is."""
        found = ((choice, self.detokenizers[choice]) for choice in dict.fromkeys(await self.get()))
        return [Piece(choice, t.take(), t.finish, t.tokens, t.take_reasoning()) for choice, t in found]
