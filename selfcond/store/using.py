"""A run's use of a store: read what is there, and under the entry's lock add the rest."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from selfcond.errors import SelfcondError
from selfcond.io.files import atomic_write
from selfcond.responses.blocks import BLOCK, Responses
from selfcond.responses.recorder import Survey
from selfcond.responses.sentences import Sentence
from selfcond.store.folder import FIRST_KEY, KEY, Entry, Store
from selfcond.store.search import Responder, Search
from selfcond.store.shard import VERSION, DamagedShard
from selfcond.store.stored import StoredResponses

T = TypeVar("T")


def use_stored(store: Store, model: Responder, sentences: Sequence[Sentence], work: Callable[[Any], T]) -> T:
    """Call `work` on the responses to distinct sentences, and again if it meets a damaged shard.

    It is given StoredResponses, or what `model.fill` holds. A run that finds everything takes no lock.
    """
    entry = store.entry(model.key)
    search = Search([entry, *_in_first_format(store, model)], model, sentences)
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


def _complete(store: Store, search: Search, work: Callable[[Responses], T]) -> T:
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


def _manifest(survey: Survey) -> dict[str, object]:
    return {
        "version": VERSION,
        "model": survey.identity.name,
        "dtype": str(survey.dtype).removeprefix("torch."),
        "pool": survey.pool,
        "units": survey.units,
        "sites": survey.sites,
    }
