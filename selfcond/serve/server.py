"""Running the app under uvicorn until a signal, and then draining."""

import asyncio
import gc
import signal
import socket
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from selfcond.serve.app import create_app
from selfcond.serve.service import Service

GOODBYE_SECONDS = 2  # after the drain, for the errors to reach their clients
LAST_SECONDS = 30  # after the drain, for requests that have lost their connections to notice
# Longer than clients keep an idle connection, so that none sends on one that we are just closing.
KEEP_ALIVE_SECONDS = 75
YOUNG_OBJECTS = 50_000  # between two collections; at Python's default, each step of a full batch starts one


class Server(uvicorn.Server):
    """It also stops when the model has failed for good, so that a supervisor can start it afresh."""

    def __init__(self, service: Service, on_ready: Callable[[], object]) -> None:
        self.service, self.on_ready = service, on_ready
        self._hurried = False  # by a second Ctrl-C
        self._unsent: dict[asyncio.Transport, tuple[int, float]] = {}  # bytes, and since when none have left
        super().__init__(
            uvicorn.Config(
                create_app(service),
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=service.settings.drain_seconds + LAST_SECONDS,
            )
        )

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        thresholds = gc.get_threshold()
        gc.freeze()  # or each full collection walks all of torch and transformers while every row waits
        gc.set_threshold(YOUNG_OBJECTS)
        try:
            super().run(sockets)
        finally:
            gc.set_threshold(*thresholds)
            gc.unfreeze()  # or Triton reports its frozen objects as leaks at exit

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not raise the signal again afterwards: a drained server has succeeded."""
        self._hurried |= self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        self._drop_stalled()
        return await super().on_tick(counter) or self.service.batcher.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.service.settings.drain_seconds
        draining = asyncio.create_task(super().shutdown(sockets))
        while not (await asyncio.wait([draining], timeout=0.1))[0]:
            self._drop_stalled()
            deadline = min(deadline, loop.time()) if self._hurried else deadline
            if loop.time() >= deadline:
                self.service.interrupt()
            if loop.time() >= deadline + GOODBYE_SECONDS:  # or uvicorn would cancel them, with tracebacks
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        await draining

    def _drop_stalled(self) -> None:
        """Cut off clients that have stopped reading. Their requests then end as if they had left."""
        now, before, self._unsent = time.monotonic(), self._unsent, {}
        for transport in [connection.transport for connection in self.server_state.connections]:
            if size := transport.get_write_buffer_size():
                last, since = before.get(transport, (0, now))
                self._unsent[transport] = size, (since := now if size < last else since)
                if now - since > self.service.settings.stall_seconds:
                    transport.abort()
