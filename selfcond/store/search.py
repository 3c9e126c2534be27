"""Finding the stored responses that a run can trust."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Protocol

from torch import Tensor

from selfcond.errors import SelfcondWarning
from selfcond.responses.blocks import Responses
from selfcond.responses.recorder import Survey
from selfcond.responses.sentences import Sentence
from selfcond.store.folder import Entry
from selfcond.store.origin import Origin, distance
from selfcond.store.shard import DamagedShard, Shard
from selfcond.store.stored import StoredResponses

MORE_SAMPLES = 8
SAMPLES_AT_ONCE = 64  # bounds the memory for a store that thousands of runs have added to


class Responder(Protocol):
    """The model, as a store sees it."""

    key: str
    survey: Survey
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


class Search:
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
