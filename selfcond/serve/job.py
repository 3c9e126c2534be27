"""One request's choices on their way through the batch."""

import asyncio
import secrets
import time
from typing import NamedTuple

from selfcond.serve.batcher import Row
from selfcond.serve.errors import ApiError
from selfcond.serve.protocol import Body


class Piece(NamedTuple):
    choice: int
    text: str
    finish: str | None
    tokens: int  # of the choice, so far


class Job:
    """It lives on the event loop."""

    def __init__(self, body: Body, choices: int) -> None:
        self.body, self.unfinished = body, choices
        self.seed = secrets.randbits(48) if body.seed is None else body.seed  # exact in JavaScript too
        self.arrived = time.monotonic()
        self.rows: list[Row] = []
        self.events: asyncio.Queue[Piece | ApiError] = asyncio.Queue()

    def hear(self, event: Piece | ApiError) -> None:
        self.unfinished -= isinstance(event, Piece) and event.finish is not None
        self.events.put_nowait(event)

    async def pieces(self) -> list[Piece]:
        """All that have come, and at least one."""
        pieces: list[Piece] = []
        while not (pieces and self.events.empty()):
            if isinstance(event := await self.events.get(), ApiError):
                raise event
            pieces.append(event)
        return pieces

    @property
    def done(self) -> bool:
        return not self.unfinished and self.events.empty()
