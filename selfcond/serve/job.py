"""One request on its way through the batch. It lives on the event loop."""

import asyncio
import secrets
import time
from typing import Generic, NamedTuple, TypeVar

from selfcond.serve.batcher import Row
from selfcond.serve.errors import ApiError
from selfcond.serve.protocol import Body

News = TypeVar("News")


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
        self.events: asyncio.Queue[News | ApiError] = asyncio.Queue()

    def hear(self, event: News | ApiError) -> None:
        self.unfinished -= isinstance(event, Piece) and event.finish is not None
        self.events.put_nowait(event)

    async def news(self) -> list[News]:
        """All that has come, and at least one."""
        news: list[News] = []
        while not (news and self.events.empty()):
            if isinstance(event := await self.events.get(), ApiError):
                raise event
            news.append(event)
        return news


class Job(Ticket[Piece]):
    """Of a request that generates."""

    def __init__(self, body: Body) -> None:
        super().__init__(len(body.prompts) * body.n)
        self.body = body
        self.seed = secrets.randbits(48) if body.seed is None else body.seed  # exact in JavaScript too
        self.arrived = time.monotonic()

    @property
    def done(self) -> bool:
        return not self.unfinished and self.events.empty()
