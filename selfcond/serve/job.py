"""One request on its way through the batch. It lives on the event loop."""

import asyncio
import random
import time
from typing import Generic, NamedTuple, TypeVar

from selfcond.serve.batcher import Row
from selfcond.serve.errors import ApiError
from selfcond.serve.protocol import Body
from selfcond.serve.transcript import Transcript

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
        self.rows: list[Row] = []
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
        self.transcripts: list[Transcript] = []  # by choice

    @property
    def done(self) -> bool:
        return not (self.unfinished or self._heard)

    async def pieces(self) -> list[Piece]:
        """One for each choice that has new text, however many tokens the client is behind."""
        found = ((choice, self.transcripts[choice]) for choice in dict.fromkeys(await self.news()))
        return [Piece(choice, t.take(), t.finish, t.tokens, t.take_reasoning()) for choice, t in found]
