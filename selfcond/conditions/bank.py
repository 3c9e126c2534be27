"""The conditions in use, packed as the kernels read them, and the rule that gives each token its slot."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from transformers import PreTrainedModel

from selfcond.conditions.checker import ConditionChecker
from selfcond.conditions.condition import Condition
from selfcond.errors import check_whole
from selfcond.model.sites import Layout, select_sites

MAX_UNITS = 2**30

UNFORCED = -1  # This is the slot of a token that no condition touches.


def slot_at(position: Any, slot: Any, start: Any, stop: Any, otherwise: Any = UNFORCED) -> Any:
    """Return `slot` where start <= position < stop, and `otherwise` elsewhere.

    Every engine turns positions into slots by this rule. It uses only operators, so that it takes numbers,
    NumPy arrays and tensors alike, and so that Numba can compile it.
    """
    return otherwise + ((start <= position) & (position < stop)) * (slot - otherwise)


def slots_of_row(positions: range, stages: Iterable[tuple[range, int]]) -> np.ndarray:
    """Return the int32 slot of each of a row's `positions`, given the span and slot of each stage."""
    at, slots = np.arange(positions.start, positions.stop), np.full(len(positions), UNFORCED)
    for span, slot in stages:
        slots = slot_at(at, slot, span.start, span.stop, slots)
    return slots.astype(np.int32)


@dataclass(frozen=True)
class Capacity:
    """Room to reserve, so that conditions can change without a recompile or a new CUDA graph.

    Conditions take 12 bytes for each forced unit, and 8 for each site and row. Capture a CUDA graph again if
    you exceed the capacity, or switch to a combination whose parts have different positions. A compiled call
    under a `reply` condition needs `reply_start`, `labels` or a cache.

    Args:
        units: Forced units, summed over the distinct conditions in use at one time.
        sites: Globs over the sites that they may lie in; None reserves no site.

    Example:
        selfcond.conditioned(model, experts.top(30), capacity=selfcond.Capacity(10_000, "*.mlp.*"))
    """

    units: int = 0
    sites: str | Sequence[str] | None = "*"

    def __post_init__(self) -> None:
        check_whole("the capacity's units", self.units, 0, MAX_UNITS)


class Tables(NamedTuple):
    spans: torch.Tensor  # int32 [sites, slots, 2]: a slot's [begin, end) among the entries, for each site
    units: torch.Tensor  # int32 [entries]
    scale: torch.Tensor  # float32 [entries]
    shift: torch.Tensor  # float32 [entries]


@dataclass
class _Held:
    slot: int
    users: int
    sites: list[int]


class Bank:
    """Gives each distinct condition a slot. Memory grows with the forced units, not the model's width.

    The tables are written in place, so compiled code and CUDA graphs see new conditions. `version` goes
    up when that no longer holds: when the tables grow and so move, or another site comes into use.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        slots: int,
        capacity: Capacity | None = None,
        layout: Layout | None = None,
    ) -> None:
        self.checker = ConditionChecker(model, layout)
        self.sites = list(self.checker.layout.sites.values())
        # It holds the numbers of the sites that are reserved or were ever forced.
        self.in_use: set[int] = set()
        if capacity and capacity.sites is not None:
            reserved = set(select_sites(self.sites, capacity.sites))
            self.in_use = {number for number, site in enumerate(self.sites) if site in reserved}
            self.in_use -= self.checker.unforcible
        self.version = 0
        self._held: dict[Condition, _Held] = {}
        self._checked: WeakKeyDictionary[Condition, list[int]] = WeakKeyDictionary()
        self._live: set[int] | None = None
        self._free = list(reversed(range(slots)))
        self._end = 0  # The entries from this index on are free.
        self._changed_from: int | None = None  # This is the first entry that the devices lack.
        # The tables are built on the host, and then copied to every device that holds a site.
        self._host = _tables(len(self.sites), slots, capacity.units if capacity else 0)
        self.tables = {torch.device("cpu"): self._host}
        for device in {weight.device for weight in model.parameters()} - {torch.device("meta")}:
            self.on(device)

    @property
    def live(self) -> set[int]:
        """The numbers of the sites that a held condition forces."""
        if self._live is None:
            self._live = set[int]().union(*(held.sites for held in self._held.values()))
        return self._live

    def on(self, device: torch.device) -> Tables:
        if device not in self.tables:
            with torch.inference_mode(False):
                self.tables[device] = Tables(*(table.to(device) for table in self._host))
        return self.tables[device]

    def acquire(self, condition: Condition | None) -> int:
        """Return the condition's slot. Call `upload` before the next forward pass."""
        if condition is None or not len(condition):
            return UNFORCED
        if condition not in self._held:
            self.reserve([condition])
            self._held[condition] = _Held(self._free.pop(), 0, self._sites_of(condition))
            self._live = None
            self._write(condition)
        self._held[condition].users += 1
        return self._held[condition].slot

    def release(self, condition: Condition | None) -> None:
        if condition is not None and (held := self._held.get(condition)):
            held.users -= 1
            if not held.users:
                self._free.append(self._held.pop(condition).slot)
                self._live = None

    def declare(self, conditions: Iterable[Condition]) -> None:
        """Check conditions, and bring their sites into use."""
        numbers = {n for condition in dict.fromkeys(conditions) for n in self._sites_of(condition)}
        if not numbers <= self.in_use:
            self.in_use |= numbers
            self.version += 1

    def reserve(self, conditions: Iterable[Condition]) -> None:
        """Declare conditions that are about to be acquired, and make room for all of them."""
        new = [condition for condition in dict.fromkeys(conditions) if condition not in self._held]
        self.declare(new)
        new = list(filter(len, new))  # An empty condition takes no slot.
        slots, entries = self._host.spans.shape[1], len(self._host.units)
        lacks_slots = len(new) > len(self._free)
        if not lacks_slots and self._end + sum(map(len, new)) <= entries:
            return
        needed = sum(map(len, [*self._held, *new]))
        if lacks_slots or needed > entries:
            more = max(2 * slots, len(self._held) + len(new)) if lacks_slots else slots
            self._free[:0] = reversed(range(slots, more))
            devices = list(self.tables)
            self._host = _tables(len(self.sites), more, max(needed, entries))
            self.tables = {torch.device("cpu"): self._host}
            for device in devices:
                self.on(device)
            self.version += 1
        self._end = 0  # Writing the conditions again closes the gaps that released ones left.
        for condition in self._held:
            self._write(condition)

    def upload(self) -> None:
        if self._changed_from is None:
            return
        changed, self._changed_from = slice(self._changed_from, self._end), None
        for mirror in self.tables.values():
            if mirror is not self._host:
                _send(self._host.spans, mirror.spans)
                for target, source in zip(mirror[1:], self._host[1:], strict=True):
                    _send(source[changed], target[changed])

    def _sites_of(self, condition: Condition) -> list[int]:
        """Return the numbers of the condition's sites. It is checked only the first time."""
        if (sites := self._checked.get(condition)) is None:
            sites = self._checked[condition] = self.checker.check(condition).tolist()
        return sites

    def _write(self, condition: Condition) -> None:
        spans, units, scale, shift = (table.numpy() for table in self._host)
        slot, entries = self._held[condition].slot, slice(self._end, self._end + len(condition))
        units[entries], scale[entries], shift[entries] = condition.units, condition.scale, condition.shift
        offsets = self._end + condition.offsets
        spans[:, slot] = 0
        spans[self._held[condition].sites, slot] = np.stack([offsets[:-1], offsets[1:]], axis=1)
        self._changed_from = min(self._end, self._end if self._changed_from is None else self._changed_from)
        self._end = entries.stop


def _send(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copy through pinned memory, since CUDA may wait for its stream before it takes pageable memory."""
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def _tables(sites: int, slots: int, entries: int) -> Tables:
    entries = max(1024, 1 << (entries - 1).bit_length())  # Few sizes mean few recompiles.
    with torch.inference_mode(False), torch.device("cpu"):
        return Tables(
            torch.zeros(sites, slots, 2, dtype=torch.int32),
            torch.zeros(entries, dtype=torch.int32),
            torch.zeros(entries, dtype=torch.float32),
            torch.zeros(entries, dtype=torch.float32),
        )
