"""The engine's record of the conditions that the workers hold, so that their tables never overflow."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from selfcond.conditions.condition import Condition

SPANS = "selfcond_spans"  # The engine adds this key to a request's extra arguments.

# This is all that travels with a request. Most conditions have one stage. For each stage it holds the digest
# of the entries and the positions [start, stop). Plain tuples pickle faster than named ones.
ForcedSpans = tuple[tuple[str, int, int], ...]


def block_key(spans: ForcedSpans, end: int) -> str:
    """Return what a request's cache up to position `end` depends on besides its tokens. It may be empty."""
    return ",".join([f"{digest}@{start}:{min(stop, end)}" for digest, start, stop in spans if end > start])


class Changes(NamedTuple):
    dropped: list[str]
    added: dict[str, Condition]


class ConditionCache:
    """A least-recently-used cache. A condition is sent once, and stays until its room is needed."""

    def __init__(self, slots: int, units: int) -> None:
        self._slots, self._free = slots, units
        # It maps each digest to its number of units, least recently used first.
        self._held: OrderedDict[str, int] = OrderedDict()
        self._changes = Changes([], {})

    def hold(self, conditions: Mapping[str, Condition], running: Callable[[], Iterable[str]]) -> bool:
        """Make room for a request's conditions beside the `running` digests, and return whether they fit."""
        for digest in conditions:
            if digest not in self._held:
                return self._add(conditions, running)
            self._held.move_to_end(digest)
        return True

    def take_changes(self) -> Changes | None:
        """Return the changes that the workers lack, or None. They must drop before they add."""
        if not any(self._changes):
            return None
        changes, self._changes = self._changes, Changes([], {})
        return changes

    def _add(self, conditions: Mapping[str, Condition], running: Callable[[], Iterable[str]]) -> bool:
        new = {digest: condition for digest, condition in conditions.items() if digest not in self._held}
        slots, units = self._slots - len(self._held) - len(new), self._free - sum(map(len, new.values()))
        dropped = []
        if slots < 0 or units < 0:
            busy = {*running(), *conditions}
            for digest in (digest for digest in self._held if digest not in busy):
                dropped.append(digest)
                slots, units = slots + 1, units + self._held[digest]
                if slots >= 0 and units >= 0:
                    break
            else:
                return False
        for digest in dropped:
            del self._held[digest]
            if self._changes.added.pop(digest, None) is None:
                self._changes.dropped.append(digest)
        for digest, own in new.items():
            self._held[digest] = len(own)
            # The engine has checked the condition against the model, so the workers need only its entries.
            self._changes.added[digest] = Condition(own.layers, own.offsets, own.units, own.scale, own.shift)
        self._free = units
        return True
