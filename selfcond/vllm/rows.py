"""In a worker: the condition of each running request, and from that the slot of each token in a step."""

from collections.abc import Mapping

import numpy as np

from selfcond.conditions.bank import Bank
from selfcond.conditions.condition import Condition
from selfcond.model.steps import UNFORCED
from selfcond.vllm.ledger import Changes, Ticket


class Rows:
    """It works on the host's own counts, so it never waits for the device."""

    def __init__(self, bank: Bank, rows: int) -> None:
        self.bank = bank
        self._held: dict[str, tuple[Condition, int]] = {}  # with its slot, by digest
        self._rows = np.zeros((3, rows), np.int32)  # slot, start and stop; an empty range is a plain row

    def apply(self, changes: Changes) -> None:
        for digest in changes.dropped:
            self.bank.release(self._held.pop(digest)[0])
        self.bank.reserve(changes.added.values())
        for digest, condition in changes.added.items():
            self._held[digest] = condition, self.bank.acquire(condition)
        self.bank.upload()

    def seat(self, tickets: Mapping[int, Ticket | None]) -> None:
        """Give rows to new requests, and to those that are back after a preemption."""
        slots, starts, stops = (row.data for row in self._rows)  # these take a number faster than arrays do
        for row, ticket in tickets.items():
            if ticket:
                slots[row], starts[row], stops[row] = self._held[ticket.digest][1], ticket.start, ticket.stop
            else:
                stops[row] = 0

    def slots(self, rows: np.ndarray, done: np.ndarray, counts: np.ndarray, padded: int) -> np.ndarray:
        """int32 [padded], for a step in which rows[i] has done[i] tokens cached and runs counts[i] more."""
        slot, start, stop = self._rows.take(rows, axis=1).repeat(counts, axis=1)
        positions = np.arange(len(slot)) + (done - (counts.cumsum() - counts)).repeat(counts)
        slots = np.full(padded, UNFORCED, np.int32)
        np.copyto(slots[: len(slot)], slot, where=(start <= positions) & (positions < stop))
        return slots
