"""The engine's account of the conditions that the workers hold, so that their tables never overflow."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from selfcond.conditions.condition import Condition
from selfcond.vllm.admission import Admitted

TICKET = "selfcond_ticket"  # in a request's extra arguments, from the engine on


class Ticket(NamedTuple):
    """All that travels with a request: which entries, at the positions [start, stop)."""

    digest: str
    start: int
    stop: int

    def block_key(self, end: int) -> str | None:
        """What, besides its tokens, the cached state up to position `end` depends on."""
        return f"{self.digest}@{self.start}:{min(self.stop, end)}" if end > self.start else None


class Changes(NamedTuple):
    dropped: list[str]
    added: dict[str, Condition]


class Ledger:
    """A condition is sent once, and stays until its room is needed."""

    def __init__(self, slots: int, units: int) -> None:
        self._slots, self._free = slots, units
        self._held: OrderedDict[str, Condition] = OrderedDict()  # the least recently used first
        self._changes = Changes([], {})

    def hold(self, admitted: Admitted, running: Callable[[], Iterable[str]]) -> bool:
        """Whether it has a place, or could be given one beside the digests that are `running`."""
        condition, digest = admitted
        if digest in self._held:
            self._held.move_to_end(digest)
            return True
        if len(self._held) == self._slots or len(condition) > self._free:
            busy = set(running())
            idle = [other for other in self._held if other not in busy]
            if not idle or len(condition) > self._free + sum(len(self._held[other]) for other in idle):
                return False
            for other in idle:
                self._drop(other)
                if len(condition) <= self._free:
                    break
        self._held[digest] = self._changes.added[digest] = condition
        self._free -= len(condition)
        return True

    def take_changes(self) -> Changes:
        """What the workers must do to catch up: first drop, then add."""
        changes, self._changes = self._changes, Changes([], {})
        return changes

    def _drop(self, digest: str) -> None:
        self._free += len(self._held.pop(digest))
        if self._changes.added.pop(digest, None) is None:
            self._changes.dropped.append(digest)
