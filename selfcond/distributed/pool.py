"""A pool of Ray workers, which hands each task to a free worker, and to another if that one dies."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from selfcond.errors import SelfcondError, SelfcondWarning

Task = tuple[Any, ...]  # a method's name, then its arguments
DEATHS_PER_WORKER = 3
WARN_AFTER_SECONDS = 120.0  # The user is warned if no worker is ready after this long.


class WorkerPool:
    """Holds `size` actors from `spawn`. Each is ready once it has run the task `start`.

    Work begins with the first actor that is ready, so one that the cluster cannot schedule delays nothing.
    """

    def __init__(self, spawn: Callable[[], Any], size: int, start: Task) -> None:
        self.spawn, self.size, self.start = spawn, size, start
        self._idle: deque[Any] = deque()
        self._busy: dict[Any, tuple[Any, int | None]] = {}  # result -> (actor, task number; None if starting)
        self._first_result: Any = None
        self._deaths = 0
        for _ in range(size):
            self._give(spawn(), start, None)

    def close(self) -> None:
        for actor in [*self._idle, *(actor for actor, _ in self._busy.values())]:
            ray.kill(actor)

    def first_result(self) -> Any:
        """Return the first worker's result of `start`. All such results must have the same first item."""
        while self._first_result is None:
            self._collect(deque())
        return self._first_result

    def ask(self, *task: Any) -> Any:
        """Run one task on any free worker, and return its result."""
        ((_, result),) = self.run([task])
        return result

    def run(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        """Yield (task number, result) as they finish."""
        # A failed run may have left tasks.
        while any(number is not None for _, number in self._busy.values()):
            with suppress(Exception):
                self._collect(deque())
        waiting, left = deque(range(len(tasks))), len(tasks)
        while left:
            while waiting and self._idle:
                number = waiting.popleft()
                self._give(self._idle.popleft(), tasks[number], number)
            if done := self._collect(waiting):
                left -= 1
                yield done

    def _give(self, actor: Any, task: Task, number: int | None) -> None:
        self._busy[getattr(actor, task[0]).remote(*task[1:])] = actor, number

    def _collect(self, waiting: deque[int]) -> tuple[int, Any] | None:
        """Wait for one result. A dead worker's task goes back into `waiting`."""
        ready, _ = ray.wait(list(self._busy), timeout=WARN_AFTER_SECONDS)
        if not ready:
            if all(number is None for _, number in self._busy.values()):
                message = (
                    "no worker is ready yet: the model is loading, or the cluster is busy (see `ray status`)"
                )
                warnings.warn(message, SelfcondWarning, stacklevel=2)
            return None
        actor, number = self._busy.pop(ready[0])
        try:
            result = ray.get(ready[0])
        except RayTaskError as error:
            if number is not None:
                self._idle.append(actor)
            raise error.cause from None
        except (RayActorError, OutOfMemoryError) as error:
            self._replace(actor, error)
            waiting.extendleft([] if number is None else [number])
            return None
        self._idle.append(actor)
        if number is not None:
            return number, result
        self._first_result = self._first_result or result
        if result[0] != self._first_result[0]:
            raise SelfcondError(
                "the workers hold different models; give all nodes the same weights and versions"
            )
        return None

    def _replace(self, actor: Any, error: Exception) -> None:
        ray.kill(actor)
        self._deaths += 1
        if self._deaths > DEATHS_PER_WORKER * self.size:
            raise SelfcondError(
                f"workers died {self._deaths} times ({str(error).splitlines()[0]}); check their memory and "
                "that selfcond is installed on every node, then run again: finished responses are kept"
            ) from error
        warnings.warn("a worker died; its task goes to another worker", SelfcondWarning, stacklevel=2)
        self._give(self.spawn(), self.start, None)
