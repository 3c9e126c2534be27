"""A run's use of a store: finding the responses that it can trust, reading them, and adding the rest."""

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
from selfcond.store.folder import FIRST_KEY, KEY, Entry, Store
from selfcond.store.shard import VERSION, DamagedShard, Origin, Shard, copy_blocks, distance


class StoredResponses:
    """The responses to those of `digests` that `shards` hold. Rows follow the shards, not `digests`."""

    def __init__(
        self, shards: Iterable[Shard], digests: Sequence[bytes], units: int, dtype: torch.dtype
    ) -> None:
        self.units, self.dtype = units, dtype
        self.rows = np.full(len(digests), -1)  # of each digest in a block; -1 where it is missing
        self.piece_rows = self.rows.copy()  # the same among all the rows of the shards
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

    def places(self) -> Iterator[tuple[int, tuple[Shard, int]]]:
        """(index into `digests`, (its shard, its row there))."""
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
        """The same units where they lie in the mapped files, a piece for each shard."""
        index, offset = divmod(first, BLOCK)
        return [as_piece(shard.block(index), offset, count) for shard, _, _ in self._parts]


MORE_SAMPLES = 8
SAMPLES_AT_ONCE = 64  # bounds the memory for a store that thousands of runs have added to


class Responder(Protocol):
    """The model, as a store sees it."""

    key: str
    survey: ResponseLayout
    origin: Origin
    rounding: float

    def first_key(self) -> str:
        """The key in format 1, which is slow to compute."""

    def respond(self, sentences: Sequence[Sentence]) -> Tensor:
        """[sentences, units] on the host."""

    def fill(
        self, entry: Entry, sentences: Sequence[Sentence], stored: StoredResponses
    ) -> AbstractContextManager[Responses | None]:
        """By the block's end, what `stored` lacks is in the locked entry. May give all of it from memory."""


class Lookup:
    """Looks for distinct `sentences` in some entries, and tests what it finds against the model."""

    def __init__(self, entries: Sequence[Entry], model: Responder, sentences: Sequence[Sentence]) -> None:
        self.entries, self.model, self.sentences = entries, model, sentences
        self._open: dict[Path, Shard | None] = {}  # None if it is damaged
        self._agrees = {model.origin: True}

    def look(self) -> StoredResponses:
        survey, digests = self.model.survey, [sentence.digest for sentence in self.sentences]
        while True:
            stored = StoredResponses(self._shards(), digests, survey.units, survey.dtype)
            if self._passes(stored):
                return stored

    def discard(self, path: Path) -> None:
        warnings.warn(f"{path} is damaged; its sentences are computed again", SelfcondWarning, stacklevel=2)
        self._open[path] = None
        with suppress(OSError):  # a store that we may only read
            path.unlink()

    def wrote(self, path: Path) -> bool:
        shard = self._open.get(path)
        return shard is not None and shard.origin == self.model.origin

    def _shards(self) -> list[Shard]:
        """Those that may serve. Where two hold a sentence, the first is taken."""
        stats = {path: stat for entry in self.entries for path, stat in entry.shards().items()}
        for path in stats.keys() - self._open.keys():
            try:
                self._open[path] = Shard(path)
            except DamagedShard:
                self.discard(path)
            except (FileNotFoundError, PermissionError):  # just evicted, or another user's
                pass
        ours, shards = self.model.origin, filter(None, map(self._open.get, stats))
        usable = [s for s in shards if ours.may_read(s.origin) and self._agrees.get(s.origin, True)]
        return sorted(usable, key=lambda s: (-stats[s.path].st_mtime, s.path))

    def _passes(self, stored: StoredResponses) -> bool:
        """Compute a sample again. A run with one response that differs loses all of its shards' trust."""
        allowed, widths = self.model.rounding, list(self.model.survey.sites.values())
        sample, failed = self._sample(stored), set()
        for first in range(0, len(sample), SAMPLES_AT_ONCE):
            part = sample[first : first + SAMPLES_AT_ONCE]
            computed = self.model.respond([sentence for sentence, _, _ in part])
            for (_, shard, row), responses in zip(part, computed, strict=True):
                if shard.origin not in failed and distance(shard.row(row), responses, widths) > allowed:
                    shard.verify()  # damage is another matter
                    failed.add(shard.origin)
        self._agrees |= {shard.origin: shard.origin not in failed for _, shard, _ in sample}
        if failed:
            message = (
                f"some responses in {self.entries[0].folder.parent} are not what this model gives, so they "
                "are not used; it, or the model that wrote them, was changed after loading"
            )
            warnings.warn(message, SelfcondWarning, stacklevel=2)
        return not failed

    def _sample(self, stored: StoredResponses) -> list[tuple[Sentence, Shard, int]]:
        """(sentence, shard, row): each untested run's longest, and more of format 1."""
        places = {i: place for i, place in stored.places() if place[0].origin not in self._agrees}
        by_length = sorted(places, key=lambda i: len(self.sentences[i].ids))
        taken = set({places[i][0].origin.run or places[i][0].path: i for i in by_length}.values())
        unnamed = [i for i in by_length if not places[i][0].origin.run]  # A hook may have written these.
        taken.update(unnamed[:: len(unnamed) // MORE_SAMPLES + 1])
        return [(self.sentences[i], *places[i]) for i in sorted(taken)]


T = TypeVar("T")


def use_stored(store: Store, model: Responder, sentences: Sequence[Sentence], work: Callable[[Any], T]) -> T:
    """Call `work` on the responses to distinct sentences, and again if it meets a damaged shard.

    It is given StoredResponses, or what `model.fill` holds. A run that finds everything takes no lock.
    """
    entry = store.entry(model.key)
    search = Lookup([entry, *_in_first_format(store, model)], model, sentences)
    if entry.folder.is_dir():
        with suppress(SelfcondError):  # a store that we may only read
            entry.describe(_manifest(model.survey))
    while True:
        try:
            stored = search.look()
            return _complete(store, search, work) if len(stored.missing) else work(_touched(stored))
        except DamagedShard as damaged:
            if search.wrote(damaged.path):
                damaged.path.unlink(missing_ok=True)
                raise SelfcondError(
                    f"{damaged.path} is damaged though just written; check the disk"
                ) from None
            search.discard(damaged.path)


def _complete(store: Store, search: Lookup, work: Callable[[Responses], T]) -> T:
    entry, survey = search.entries[0], search.model.survey
    with entry.locked():  # a second process waits here, then finds the work done
        stored = _touched(search.look())
        if len(stored.missing):
            padded_units = -(-survey.units // BLOCK) * min(BLOCK, survey.units)
            size = len(stored.missing) * padded_units * survey.dtype.itemsize
            store.make_room(entry, size, set(stored.paths))
            entry.describe(_manifest(survey))
            with search.model.fill(entry, search.sentences, stored) as held:
                if held is not None:
                    return work(held)
            stored = search.look()
        if len(stored.missing):
            raise SelfcondError(f"responses just written to {entry.folder} cannot be read; check the disk")
    return work(stored)


def _touched(stored: StoredResponses) -> StoredResponses:
    for path in stored.paths:
        with suppress(OSError):  # another user's file
            os.utime(path)  # the time of last use decides what is evicted
    return stored


def _in_first_format(store: Store, model: Responder) -> Iterator[Entry]:
    """The model's entry in format 1. Its key is computed only if the store may hold one, and then noted."""
    wanted = _manifest(model.survey) | {"version": 1}
    del wanted["model"]
    manifests = (entry.manifest() for entry in store.entries() if entry.key != model.key)
    if not any(all(found.get(name, value) == value for name, value in wanted.items()) for found in manifests):
        return
    note, key = store.entry(model.key).folder.with_suffix(FIRST_KEY), ""
    with suppress(OSError, ValueError):
        key = note.read_text()
    if not KEY.fullmatch(key):
        key = model.first_key()
        with suppress(SelfcondError), atomic_write(note) as partial:
            partial.write_text(key)
    yield store.entry(key)


def _manifest(survey: ResponseLayout) -> dict[str, object]:
    return {
        "version": VERSION,
        "model": survey.identity.name,
        "dtype": str(survey.dtype).removeprefix("torch."),
        "pool": survey.pool,
        "units": survey.units,
        "sites": survey.sites,
    }
