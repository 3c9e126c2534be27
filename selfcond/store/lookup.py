"""Using a store in a run: find the stored responses, verify them against the model, and add the rest."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.files import atomic_write
from selfcond.responses.blocks import BLOCK, Responses, as_bytes, as_piece
from selfcond.responses.recorder import ResponseLayout
from selfcond.responses.sentences import Sentence
from selfcond.store.folder import KEY, V1_KEY_SUFFIX, Store, StoreEntry
from selfcond.store.shard import VERSION, DamagedShard, Origin, Shard, copy_blocks, distance

_V1_SAMPLES = 8  # About this many more sentences are verified in shards of format 1.
_SAMPLES_AT_ONCE = 64  # This bounds the memory if thousands of runs have added to a store.
T = TypeVar("T")


class StoredResponses:
    """The responses that `shards` hold for the sentences `digests`. Rows are in the shards' order."""

    def __init__(
        self, shards: Iterable[Shard], digests: Sequence[bytes], units: int, dtype: torch.dtype
    ) -> None:
        self.units, self.dtype = units, dtype
        self.rows = np.full(len(digests), -1)  # each sentence's row in a block; -1 if it is missing
        self.piece_rows = self.rows.copy()  # each sentence's row among all the rows of the shards
        self._parts: list[tuple[Shard, slice | np.ndarray, slice]] = []  # (shard, its rows, rows in a block)
        wanted, filled, passed = {digest: i for i, digest in enumerate(digests)}, 0, 0
        self._found: list[dict[int, int]] = []  # for each part, its row -> index into `digests`
        for shard in shards:
            found = {row: wanted.pop(digest) for row, digest in enumerate(shard.digests) if digest in wanted}
            if found:
                source = slice(None) if len(found) == len(shard.digests) else np.array(list(found))
                self.rows[list(found.values())] = filled + np.arange(len(found))
                self.piece_rows[list(found.values())] = passed + np.array(list(found))
                self._parts.append((shard, source, slice(filled, filled + len(found))))
                self._found.append(found)
                filled, passed = filled + len(found), passed + len(shard.digests)
        self.missing = np.flatnonzero(self.rows < 0)

    def locations(self) -> Iterator[tuple[int, tuple[Shard, int]]]:
        """Yield (index into `digests`, (its shard, its row in that shard))."""
        for (shard, _, _), found in zip(self._parts, self._found, strict=True):
            yield from ((index, (shard, row)) for row, index in found.items())

    @property
    def paths(self) -> list[Path]:
        return [shard.path for shard, _, _ in self._parts]

    def read(self, first: int, out: torch.Tensor) -> None:
        """Fill out, contiguous [sentences, n], with units first to first + n of one stored block."""
        index, offset = divmod(first, BLOCK)
        target, whole = as_bytes(out), {}
        for shard, source, rows in self._parts:
            if isinstance(source, slice) and out.shape[1] == BLOCK:
                whole[shard] = target[rows]
            else:
                target[rows] = shard.block(index)[source, offset : offset + out.shape[1]]
        copy_blocks(index, whole)

    def pieces(self, first: int, count: int) -> list[np.ndarray]:
        """Return views of these units in the mapped files, one for each shard."""
        index, offset = divmod(first, BLOCK)
        return [as_piece(shard.block(index), offset, count) for shard, _, _ in self._parts]


class Responder(Protocol):
    """What a store needs from a model, which may run in this process or on Ray workers."""

    key: str
    layout: ResponseLayout
    origin: Origin
    rounding: float  # the largest `distance` that rounding can explain

    def v1_key(self) -> str:
        """Return the key in format 1, which is slow to compute."""

    def respond(self, sentences: Sequence[Sentence]) -> Tensor:
        """Compute responses [sentences, units], and return them on the host."""

    def fill(
        self, entry: StoreEntry, sentences: Sequence[Sentence], stored: StoredResponses
    ) -> AbstractContextManager[Responses | None]:
        """Write what `stored` lacks into the locked entry, by the end of the `with` block.

        The block is given all the responses if they fit in memory, and otherwise None.
        """


def use_stored(
    store: Store, responder: Responder, sentences: Sequence[Sentence], work: Callable[[Any], T]
) -> T:
    """Call `work` on the responses to distinct sentences, and again if it meets a damaged shard.

    `work` is given `StoredResponses`, or the responses that `responder.fill` keeps in memory. A run that
    finds everything in the store takes no lock.
    """
    entry = store.entry(responder.key)
    lookup = _Lookup([entry, *_v1_entries(store, responder)], responder, sentences)
    if entry.folder.is_dir():
        with suppress(SelfcondError):  # The store may be read-only.
            entry.write_manifest(_manifest(responder.layout))
    while True:
        try:
            stored = lookup.find()
            return _add_missing(store, lookup, work) if len(stored.missing) else work(_mark_used(stored))
        except DamagedShard as damaged:
            if lookup.wrote(damaged.path):
                damaged.path.unlink(missing_ok=True)
                raise SelfcondError(
                    f"{damaged.path} is damaged, although it was just written; check the disk"
                ) from None
            lookup.discard(damaged.path)


def _add_missing(store: Store, lookup: "_Lookup", work: Callable[[Responses], T]) -> T:
    """Lock the entry, compute the responses that it lacks, and call `work` on all the responses."""
    entry, layout = lookup.entries[0], lookup.responder.layout
    with entry.locked():  # A second process waits here, and then finds the work done.
        stored = _mark_used(lookup.find())
        if len(stored.missing):
            padded_units = -(-layout.units // BLOCK) * min(BLOCK, layout.units)
            size = len(stored.missing) * padded_units * layout.dtype.itemsize
            store.make_room(entry, size, set(stored.paths))
            entry.write_manifest(_manifest(layout))
            with lookup.responder.fill(entry, lookup.sentences, stored) as held:
                if held is not None:
                    return work(held)
            stored = lookup.find()
        if len(stored.missing):
            raise SelfcondError(f"responses just written to {entry.folder} cannot be read; check the disk")
    return work(stored)


class _Lookup:
    """Finds distinct `sentences` in some entries, and verifies what it finds against the model."""

    def __init__(
        self, entries: Sequence[StoreEntry], responder: Responder, sentences: Sequence[Sentence]
    ) -> None:
        self.entries, self.responder, self.sentences = entries, responder, sentences
        self._open: dict[Path, Shard | None] = {}  # None if it is damaged
        self._agrees = {responder.origin: True}

    def find(self) -> StoredResponses:
        """Return the stored responses that can be trusted."""
        layout, digests = self.responder.layout, [sentence.digest for sentence in self.sentences]
        while True:
            stored = StoredResponses(self._shards(), digests, layout.units, layout.dtype)
            if self._verify(stored):
                return stored

    def discard(self, path: Path) -> None:
        warnings.warn(f"{path} is damaged; its sentences are computed again", SelfcondWarning, stacklevel=2)
        self._open[path] = None
        with suppress(OSError):  # The store may be read-only.
            path.unlink()

    def wrote(self, path: Path) -> bool:
        shard = self._open.get(path)
        return shard is not None and shard.origin == self.responder.origin

    def _shards(self) -> list[Shard]:
        """Return the usable shards, most recently used first. The first that holds a sentence supplies it."""
        stats = {path: stat for entry in self.entries for path, stat in entry.shards().items()}
        for path in stats.keys() - self._open.keys():
            try:
                self._open[path] = Shard(path)
            except DamagedShard:
                self.discard(path)
            except (FileNotFoundError, PermissionError):  # It was just evicted, or is another user's.
                pass
        ours, shards = self.responder.origin, filter(None, map(self._open.get, stats))
        usable = [s for s in shards if ours.may_read(s.origin) and self._agrees.get(s.origin, True)]
        return sorted(usable, key=lambda s: (-stats[s.path].st_mtime, s.path))

    def _verify(self, stored: StoredResponses) -> bool:
        """Recompute a sample. If one response differs, reject every shard from the run that wrote it."""
        allowed, widths = self.responder.rounding, list(self.responder.layout.sites.values())
        sample, failed = self._sample(stored), set()
        for first in range(0, len(sample), _SAMPLES_AT_ONCE):
            part = sample[first : first + _SAMPLES_AT_ONCE]
            computed = self.responder.respond([sentence for sentence, _, _ in part])
            for (_, shard, row), responses in zip(part, computed, strict=True):
                if shard.origin not in failed and distance(shard.row(row), responses, widths) > allowed:
                    shard.verify()  # A damaged shard raises here, and is discarded instead.
                    failed.add(shard.origin)
        self._agrees |= {shard.origin: shard.origin not in failed for _, shard, _ in sample}
        if failed:
            message = (
                f"some responses in {self.entries[0].folder.parent} are not what this model gives, so they "
                "are not used; this model, or the model that wrote them, was changed after loading"
            )
            warnings.warn(message, SelfcondWarning, stacklevel=2)
        return not failed

    def _sample(self, stored: StoredResponses) -> list[tuple[Sentence, Shard, int]]:
        """Return (sentence, shard, row) for each unverified run's longest sentence, and more in format 1."""
        locations = {i: place for i, place in stored.locations() if place[0].origin not in self._agrees}
        by_length = sorted(locations, key=lambda i: len(self.sentences[i].ids))
        taken = set({locations[i][0].origin.run or locations[i][0].path: i for i in by_length}.values())
        # Format 1 does not say which run wrote a shard, or whether it had hooks, so more of it is checked.
        unnamed = [i for i in by_length if not locations[i][0].origin.run]
        taken.update(unnamed[:: len(unnamed) // _V1_SAMPLES + 1])
        return [(self.sentences[i], *locations[i]) for i in sorted(taken)]


def _mark_used(stored: StoredResponses) -> StoredResponses:
    for path in stored.paths:
        with suppress(OSError):  # The file may be another user's.
            os.utime(path)  # The time of last use decides what is evicted.
    return stored


def _v1_entries(store: Store, responder: Responder) -> Iterator[StoreEntry]:
    """Yield the model's entry in format 1, if the store may hold one. Its key is computed once and saved."""
    wanted = _manifest(responder.layout) | {"version": 1}
    del wanted["model"]
    manifests = (entry.manifest() for entry in store.entries() if entry.key != responder.key)
    if not any(all(found.get(name, value) == value for name, value in wanted.items()) for found in manifests):
        return
    key_file, key = store.entry(responder.key).folder.with_suffix(V1_KEY_SUFFIX), ""
    with suppress(OSError, ValueError):
        key = key_file.read_text()
    if not KEY.fullmatch(key):
        key = responder.v1_key()
        with suppress(SelfcondError), atomic_write(key_file) as partial:
            partial.write_text(key)
    yield store.entry(key)


def _manifest(layout: ResponseLayout) -> dict[str, object]:
    return {
        "version": VERSION,
        "model": layout.identity.name,
        "dtype": str(layout.dtype).removeprefix("torch."),
        "pool": layout.pool,
        "units": layout.units,
        "sites": layout.sites,
    }
