"""Keeping a tuned k: inside its table of experts, or in the cache where there is no table to hold it."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, urlencode

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from selfcond.concepts import Concept
from selfcond.errors import SelfcondError, check_whole
from selfcond.io.files import atomic_write, cache_folder
from selfcond.model.anatomy import unwrap
from selfcond.model.identity import Identity
from selfcond.model.sites import find_sites, select_sites
from selfcond.tuning.setting import Setting

if TYPE_CHECKING:
    import torch

    from selfcond.experts.table import Experts

VERSION = 1
CSV_RECORD = re.compile(rb"version=\d+&[\w%&=.+~-]*")  # a cell of the `selfcond` column


def record_in_table(path: str | os.PathLike[str], setting: Setting, k: int) -> bool:
    """Set `tuned` in a table's file, and keep all else in it, columns that a user added included.

    Returns False, and changes nothing, where the file is read-only or not as selfcond writes tables.
    """
    check_whole("k", k, 1)
    path = Path(path)
    writable = os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK)
    record = _record_in_csv if path.suffix.lower() == ".csv" else _record_in_parquet
    return writable and record(path, setting.key, int(k))


def _record_in_parquet(path: Path, key: str, k: int) -> bool:
    with path.open("rb") as file:
        table = pq.ParquetFile(file, page_checksum_verification=True).read()
    metadata = table.schema.metadata or {}
    if b"selfcond" not in metadata:
        return False
    facts = json.loads(metadata[b"selfcond"])
    facts["tuned"] = facts.get("tuned", {}) | {key: k}
    table = table.replace_schema_metadata(metadata | {b"selfcond": json.dumps(facts)})
    with atomic_write(path) as partial:
        pq.write_table(table, partial, write_page_checksum=True)
    return True


def _record_in_csv(path: Path, key: str, k: int) -> bool:
    # The record is ASCII and needs no quotes, so every other byte can stay as the user's tools wrote it.
    data = path.read_bytes()
    cells = set(CSV_RECORD.findall(data))
    if len(cells) != 1:
        return False
    old = cells.pop()
    facts = dict(parse_qsl(old.decode(), keep_blank_values=True))
    if "pool" not in facts:
        return False
    with atomic_write(path) as partial:
        partial.write_bytes(data.replace(old, urlencode(facts | {f"k_{key}": k}).encode()))
    return True


@dataclass(frozen=True)
class CachedK:
    """A file that holds the k for one model, one source of experts and one setting."""

    path: Path

    @classmethod
    def of(
        cls,
        model: torch.nn.Module,
        source: Concept | Experts,
        setting: Setting,
        sites: str | None = None,
        pool: str = "max",
    ) -> CachedK:
        """`sites` and `pool` are those with which a concept's experts are found."""
        layout = find_sites(inner := unwrap(model))
        identity = Identity.of(inner, layout)
        if isinstance(source, Concept):
            names = [site.name for site in select_sites(list(layout.sites.values()), sites)]
            content: object = [source.positives, source.negatives, names, pool]
        else:
            content = table_digest(source)
        key = json.dumps([VERSION, identity.shapes, identity.signs, content, setting.key])
        return cls(cache_folder() / "tuned" / f"{xxhash.xxh3_128_hexdigest(key.encode())}.json")

    def read(self) -> int | None:
        try:
            record = json.loads(self.path.read_bytes())
            check_whole("k", record["k"], 1)
            return record["k"] if record["version"] == VERSION else None
        except (OSError, ValueError, KeyError, TypeError, SelfcondError):
            return None  # absent or damaged: tuning again mends both

    def write(self, k: int) -> None:
        with atomic_write(self.path) as partial:
            partial.write_text(json.dumps({"version": VERSION, "k": k}))


def table_digest(experts: Experts) -> str:
    """A hash of the table's rows."""
    layers = pc.dictionary_encode(experts.table["layer"].combine_chunks())
    digest = xxhash.xxh3_128(json.dumps([experts.table.column_names, layers.dictionary.to_pylist()]).encode())
    for column in (layers.indices, *experts.table.drop_columns("layer").columns):
        digest.update(np.ascontiguousarray(column.to_numpy()).tobytes())
    return digest.hexdigest()
