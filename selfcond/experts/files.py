"""Loading a table of experts, and saving a new table over an earlier one without losing its tuned k."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.experts.formats import VERSION, check_suffix, read_csv
from selfcond.experts.table import Experts
from selfcond.io.outputs import read_parquet
from selfcond.io.reading import suffix_of, unpacked_name
from selfcond.model.identity import Identity
from selfcond_kernels.scoring import COLUMNS

_SCHEMA = pa.schema([("layer", pa.string()), ("unit", pa.int32()), *((c, pa.float32()) for c in COLUMNS)])
_METADATA = ("concept", "group", "identity", "ranked", "pool", "longest")


def load_experts(path: str | os.PathLike[str]) -> Experts:
    """Read a .parquet or .csv table that selfcond saved, or ml-selfcond's expertise.csv.

    Args:
        path: The table's file. A CSV table may since have been gzipped, or saved as .xlsx.

    Example:
        condition = load_experts("experts/football.parquet").top(30)
    """
    path = Path(path).expanduser()
    metadata: dict[str, Any] | None
    if suffix_of(path) in (".csv", ".xlsx"):
        table, metadata = read_csv(path)
    else:
        check_suffix(path)
        table, metadata = read_parquet(path, "experts", VERSION)
    table = _validated(path, table)
    metadata = {"concept": unpacked_name(path).stem} | (metadata or {})
    if len(table) != (rows := metadata.pop("rows", len(table))):
        message = f"{path} was saved with {rows:,} rows and holds {len(table):,}: it was cut or edited"
        warnings.warn(message, SelfcondWarning, stacklevel=2)
    if "ranked" not in metadata and Experts(table, "").extent.looks_complete:
        metadata["ranked"] = len(table)
    try:
        identity = metadata.pop("identity", None)
        skipped = tuple(metadata.pop("skipped", ()))
        experts = Experts(table, identity=identity and Identity(**identity), skipped=skipped, **metadata)
    except (TypeError, ValueError) as error:
        raise SelfcondError(f"the record of the model in {path} is damaged; save the table again") from error
    if experts.identity is None:
        message = f"{path} does not record its model, so only the names and sizes of its layers are checked"
        warnings.warn(message, SelfcondWarning, stacklevel=2)
    return experts


def _validated(path: Path, table: pa.Table) -> pa.Table:
    """Check the table, and return its known columns in their proper types with the best unit first."""
    if missing := [name for name in ("layer", "unit", "ap") if name not in table.column_names]:
        raise SelfcondError(f"{path} has no column {missing[0]}; give a table of experts")
    if not len(table):
        raise SelfcondError(f"{path} has no rows; find the experts again")
    schema = pa.schema([field for field in _SCHEMA if field.name in table.column_names])
    try:
        table = table.select(schema.names).cast(schema)
    except pa.ArrowException as error:
        raise SelfcondError(f"{path} has a column of the wrong type ({error}); save it again") from error
    for name in schema.names:
        column = table[name]
        if column.null_count or (name in COLUMNS and not np.isfinite(column.to_numpy()).all()):
            raise SelfcondError(f"{path} has an empty, NaN or infinite {name}; remove those rows")
    units = table["unit"].to_numpy()
    layers = pc.dictionary_encode(table["layer"].combine_chunks()).indices.to_numpy()
    keys = np.sort(layers.astype(np.int64) << 32 | units)
    if units.min() < 0 or (keys[1:] == keys[:-1]).any():
        raise SelfcondError(f"{path} lists a unit twice, or a negative unit; give one concept's table")
    ap = table["ap"].to_numpy()
    return table if (ap[1:] <= ap[:-1]).all() else table.take(np.argsort(-ap, kind="stable"))


def update_experts(experts: Experts, path: Path) -> None:
    """Save the table, unless `path` already holds it. A tuned k is kept if it selects the same units."""
    old = _load_if_table(path)
    if old is None:
        experts.save(path)
        return
    if old.table.equals(experts.table) and all(getattr(old, n) == getattr(experts, n) for n in _METADATA):
        return
    comparable = (old.identity, old.pool) == (experts.identity, experts.pool)
    kept = {
        key: k for key, k in old.tuned.items() if comparable and _top_units(old, k) == _top_units(experts, k)
    }
    replace(experts, tuned=kept).save(path)
    if lost := [f"{k} for {key}" for key, k in old.tuned.items() if key not in kept]:
        message = f"the experts in {path} changed, so its tuned k ({'; '.join(lost)}) is gone; tune it again"
        warnings.warn(message, SelfcondWarning, stacklevel=2)


def _load_if_table(path: Path) -> Experts | None:
    try:
        with warnings.catch_warnings(action="ignore", category=SelfcondWarning):
            return load_experts(path)
    except SelfcondError:  # The file is missing or is not a table.
        return None


def _top_units(experts: Experts, k: int) -> set[tuple[str, int]]:
    rows = experts.table.slice(0, k)
    return set(zip(rows["layer"].to_pylist(), rows["unit"].to_pylist(), strict=True))
