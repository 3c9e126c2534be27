"""The one answer to which k was tuned. It lies in the table, or in the cache where no table can hold it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
    """The tuned k of one table or concept on one model, for any setting. It holds none of a table's rows."""

    name: str
    identity: Identity  # of the model in use, which may be a fine-tune of the table's
    content: object  # what the experts depend on, as JSON; the cache's file names are made from it
    in_table: Mapping[str, int]

    @classmethod
    def of_table(cls, identity: Identity, experts: Experts) -> TunedK:
        for key, k in experts.tuned.items():
            check_whole(f"the tuned k for {key}", k, 0)
        return cls(experts.concept, identity, table_digest(experts), experts.tuned)

    @classmethod
    def of_concept(cls, identity: Identity, concept: Concept, sites: Sequence[str], pool: str) -> TunedK:
        """`sites` names every site in which the experts are sought."""
        return cls(concept.name, identity, [concept.positives, concept.negatives, list(sites), pool], {})

    def get(self, *settings: Setting) -> int:
        """The k of the first of the settings that has one."""
        for setting in settings:
            if not setting.recipe.is_control and (k := self._find(setting.key)) is not None:
                return k
        raise settings[0].untuned(self.name)

    def known(self) -> dict[str, int]:
        """By key: that of the default settings, and of the others that the table lists."""
        keys = dict.fromkeys([*self.in_table, Setting().key, Setting(chat=True).key])
        return {key: k for key in keys if (k := self._find(key)) is not None}

    def cache(self, setting: Setting, k: int) -> Path:
        """Keep k in the cache, and return the file."""
        with atomic_write(path := self._path(setting.key)) as partial:
            partial.write_text(json.dumps({"version": VERSION, "k": k}))
        return path

    def uncache(self, setting: Setting) -> None:
        self._path(setting.key).unlink(missing_ok=True)

    def _find(self, key: str) -> int | None:
        # The cache comes first: it is for this very model, and recording a k in the table clears it.
        try:
            record = json.loads(self._path(key).read_bytes())
            check_whole("k", record["k"], 1)
            if record["version"] == VERSION:
                return int(record["k"])
        except (OSError, ValueError, KeyError, TypeError, SelfcondError):
            pass  # absent or damaged: tuning again mends both
        return self.in_table.get(key)

    def _path(self, key: str) -> Path:
        facts = json.dumps([VERSION, self.identity.shapes, self.identity.signs, self.content, key])
        return cache_folder() / "tuned" / f"{xxhash.xxh3_128_hexdigest(facts.encode())}.json"


def table_digest(experts: Experts) -> str:
    """A hash of the table's rows."""
    layers = pc.dictionary_encode(experts.table["layer"].combine_chunks())
    digest = xxhash.xxh3_128(json.dumps([experts.table.column_names, layers.dictionary.to_pylist()]).encode())
    for column in (layers.indices, *experts.table.drop_columns("layer").columns):
        digest.update(np.ascontiguousarray(column.to_numpy()).tobytes())
    return digest.hexdigest()
