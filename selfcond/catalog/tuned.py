"""Looking up a tuned k. It is stored in the table, or in the user's cache if no table can hold it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.compute as pc
import xxhash

from selfcond.conditions.recipe import Setting
from selfcond.errors import SelfcondError, check_whole
from selfcond.io.files import atomic_write, cache_folder

if TYPE_CHECKING:
    from selfcond.concepts import Concept
    from selfcond.experts.table import Experts
    from selfcond.model.identity import Identity

VERSION = 1


@dataclass(frozen=True)
class TunedK:
    """The k that a table holds for each setting. Servers use only this, so that all hosts agree."""

    name: str
    in_table: Mapping[str, int]

    def __post_init__(self) -> None:
        for key, k in self.in_table.items():
            check_whole(f"the tuned k for {key}", k, 0)

    def get(self, *settings: Setting) -> int:
        """Return the k of the first setting that the table has, or else of the first that the cache has."""
        keys = [setting.key for setting in settings if not setting.recipe.is_control]
        for k in chain(map(self.in_table.get, keys), map(self._from_cache, keys)):
            if k is not None:
                return k
        chat_key = replace(settings[0], chat=True).key
        raise settings[0].untuned(self.name, chat_key in self.in_table or bool(self._from_cache(chat_key)))

    def _from_cache(self, key: str) -> int | None:
        return None


@dataclass(frozen=True)
class CachedK(TunedK):
    """The commands' lookup, which falls back to the user's cache if there is no table or it has no k."""

    identity: Identity  # This is the model in use, which may be a fine-tune of the table's model.
    content: Callable[[], object]  # It returns what the experts depend on, for the cache key.

    @classmethod
    def of_table(cls, identity: Identity, experts: Experts) -> CachedK:
        return cls(experts.concept, experts.tuned, identity, cache(partial(_table_digest, experts)))

    @classmethod
    def of_concept(cls, identity: Identity, concept: Concept, sites: Sequence[str], pool: str) -> CachedK:
        """`sites` names every site whose units are ranked."""
        content = [concept.positives, concept.negatives, list(sites), pool]
        return cls(concept.name, {}, identity, lambda: content)

    def keep(self, setting: Setting, k: int) -> Path:
        """Write k to the user's cache, and return the file's path."""
        with atomic_write(path := self._path(setting.key)) as file:
            file.write_text(json.dumps({"version": VERSION, "k": k}))
        return path

    def _from_cache(self, key: str) -> int | None:
        try:
            record = json.loads(self._path(key).read_bytes())
            check_whole("k", record["k"], 1)
            if record["version"] == VERSION:
                return int(record["k"])
        except (OSError, ValueError, KeyError, TypeError, SelfcondError):
            pass  # The file is absent or damaged. Tuning again fixes both.
        return None

    def _path(self, key: str) -> Path:
        facts = json.dumps([VERSION, self.identity.shapes, self.identity.signs, self.content(), key])
        return cache_folder() / "tuned" / f"{xxhash.xxh3_128_hexdigest(facts.encode())}.json"


def _table_digest(experts: Experts) -> str:
    """Return a hash of the table's rows."""
    layers = pc.dictionary_encode(experts.table["layer"].combine_chunks())
    digest = xxhash.xxh3_128(json.dumps([experts.table.column_names, layers.dictionary.to_pylist()]).encode())
    for column in (layers.indices, *experts.table.drop_columns("layer").columns):
        digest.update(np.ascontiguousarray(column.to_numpy()).tobytes())
    return digest.hexdigest()
