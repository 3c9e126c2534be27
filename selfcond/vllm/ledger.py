"""The engine's account of the conditions that the workers hold, so that their tables never overflow."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from selfcond.conditions.condition import Condition

TICKET = "selfcond_ticket"  # in a request's extra arguments, from the engine on

# All that travels with a request. For each stage of its condition, of which most have one, it holds the
# digest of the entries and the positions [start, stop). Plain tuples pickle faster than named ones.
Ticket = tuple[tuple[str, int, int], ...]


def block_key(ticket: Ticket, end: int) -> str:
    """What, besides its tokens, a request's cached state up to position `end` depends on. It may be empty."""
    return ",".join([f"{digest}@{start}:{min(stop, end)}" for digest, start, stop in ticket if end > start])


class Changes(NamedTuple):
    dropped: list[str]
    added: dict[str, Condition]


class Ledger:
    """A condition is sent once, and stays until its room is needed."""

    def __init__(self, slots: int, units: int) -> None:
        self._slots, self._free = slots, units
        self._held: OrderedDict[str, int] = OrderedDict()  # counts of units, the least recently used first
        self._changes = Changes([], {})

    def hold(self, conditions: Mapping[str, Condition], running: Callable[[], Iterable[str]]) -> bool:
        """Whether a request's conditions, by digest, all get a place beside the `running` digests."""
        for digest in conditions:
            if digest not in self._held:
                return self._add(conditions, running)
            self._held.move_to_end(digest)
        return True

    def take_changes(self) -> Changes | None:
        """What the workers must do to catch up, if anything: first drop, then add."""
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
