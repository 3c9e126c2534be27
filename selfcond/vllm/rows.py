"""A worker's record of each running request's condition, from which it finds each token's slot."""

from collections.abc import Iterable, Mapping
from typing import Any

import numba
import numpy as np

from selfcond.conditions.bank import UNFORCED, Bank, slot_at
from selfcond.conditions.condition import Condition
from selfcond.vllm.condition_cache import SPANS, Changes


class RunningRequests:
    """Fills the slots for each step from counts on the host, so it never waits for the device."""

    def __init__(self, bank: Bank, rows: int, tokens: int) -> None:
        self.bank = bank
        self.slots = np.full(tokens, UNFORCED, np.int32)  # Each token's slot, as the device needs it.
        self._held: dict[str, Condition] = {}  # by digest
        self._slot_of: dict[str, int] = {}
        self._counts = np.zeros(rows, np.int32)  # Each row's number of stages. A plain row has none.
        self._set_stages(np.zeros((3, 1, rows), np.int32))
        nothing = np.zeros(0, np.int32)
        # This compiles the kernel, so that no request waits for that.
        self.update(nothing.astype(np.intp), nothing, nothing, 0)

    def apply(self, changes: Changes) -> None:
        for digest in changes.dropped:
            self.bank.release(self._held.pop(digest))
            del self._slot_of[digest]
        self.bank.reserve(changes.added.values())
        for digest, condition in changes.added.items():
            self._held[digest], self._slot_of[digest] = condition, self.bank.acquire(condition)
        self.bank.upload()

    def assign(self, requests: Iterable[Any], row_of: Mapping[str, int]) -> None:
        """Note the conditions of new requests, and of those that are back after a preemption."""
        counts, views, slot_of = self._counts.data, self._views, self._slot_of
        for request in requests:
            row, arguments = row_of[request.req_id], request.sampling_params.extra_args
            count = 0
            for digest, start, stop in arguments.get(SPANS, ()) if arguments else ():
                if count == len(views):
                    self._set_stages(np.concatenate([self._stages, self._stages], axis=1))
                    views = self._views
                slots, starts, stops = views[count]
                slots[row], starts[row], stops[row] = slot_of[digest], start, stop
                count += 1
            counts[row] = count

    def update(self, rows: np.ndarray, done: np.ndarray, counts: np.ndarray, padded: int) -> bool:
        """Set slots[:padded] for a step in which rows[i] has done[i] tokens cached and runs counts[i] more.

        Returns whether any slot changed. In most decode steps none does.
        """
        return bool(_update(self.slots, self._stages, self._counts, rows, done, counts, padded))

    def _set_stages(self, stages: np.ndarray) -> None:
        self._stages = stages  # int32 [(slot, start, stop), stages, rows]
        # Memory views take a number faster than arrays do.
        self._views = [[column.data for column in stage] for stage in stages.swapaxes(0, 1)]


_slot_at = numba.njit(slot_at)


@numba.njit(boundscheck=True)
def _update(
    slots: Any, stages: Any, stage_counts: Any, rows: Any, done: Any, counts: Any, padded: int
) -> bool:
    """This is compiled because a step leaves the caches cold, which makes each call of NumPy slow."""
    token, changed = 0, False
    for i in range(len(rows)):
        row = rows[i]
        for position in range(done[i], done[i] + counts[i]):
            wanted = UNFORCED
            for stage in range(stage_counts[row]):
                slot, start, stop = stages[0, stage, row], stages[1, stage, row], stages[2, stage, row]
                wanted = _slot_at(position, slot, start, stop, wanted)
            changed |= slots[token] != wanted
            slots[token] = wanted
            token += 1
    for padding in range(token, padded):
        changed |= slots[padding] != UNFORCED
        slots[padding] = UNFORCED
    return changed
