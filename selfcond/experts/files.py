"""Loading a table of experts, and saving over an earlier one without losing what was added to it."""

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

SCHEMA = pa.schema([("layer", pa.string()), ("unit", pa.int32()), *((c, pa.float32()) for c in COLUMNS)])


def load_experts(path: str | os.PathLike[str]) -> Experts:
    """Read a .parquet or .csv table of ours, or ml-selfcond's expertise.csv.

    Args:
        path: the table's file. A CSV table may since have been gzipped, or saved as .xlsx.

    Example:
        condition = load_experts("football.parquet").top(30)
    """
    path = Path(path).expanduser()
    facts: dict[str, Any] | None
    if suffix_of(path) in (".csv", ".xlsx"):
        table, facts = read_csv(path, VERSION)
    else:
        check_suffix(path)
        table, facts = read_parquet(path, "experts", VERSION)
    table = _checked(path, table)
    facts = {"concept": unpacked_name(path).stem} | (facts or {})
    if len(table) != (rows := facts.pop("rows", len(table))):
        message = f"{path} was saved with {rows:,} rows and holds {len(table):,}: it was cut or edited"
        warnings.warn(message, SelfcondWarning, stacklevel=2)
    if "ranked" not in facts and Experts(table, "").extent.looks_complete:
        facts["ranked"] = len(table)
    try:
        identity = facts.pop("identity", None)
        skipped = tuple(facts.pop("skipped", ()))
        experts = Experts(table, identity=identity and Identity(**identity), skipped=skipped, **facts)
    except (TypeError, ValueError) as error:
        raise SelfcondError(f"the record of the model in {path} is damaged; save the table again") from error
    if experts.identity is None:
        message = f"{path} does not record its model, so only the names and sizes of its layers are checked"
        warnings.warn(message, SelfcondWarning, stacklevel=2)
    return experts


def _checked(path: Path, table: pa.Table) -> pa.Table:
    """The table's known columns in their types, best first."""
    if missing := [name for name in ("layer", "unit", "ap") if name not in table.column_names]:
        raise SelfcondError(f"{path} has no column {missing[0]}; give a table of experts")
    if not len(table):
        raise SelfcondError(f"{path} has no rows; find the experts again")
    schema = pa.schema([field for field in SCHEMA if field.name in table.column_names])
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
        raise SelfcondError(f"{path} lists a unit twice, or a negative one; give one concept's table")
    ap = table["ap"].to_numpy()
    return table if (ap[1:] <= ap[:-1]).all() else table.take(np.argsort(-ap, kind="stable"))


RECORD = ("concept", "group", "identity", "ranked", "pool")


def update_experts(experts: Experts, path: Path) -> None:
    """A file that holds this table is left alone. Otherwise, a tuned k stays if it means the same units."""
    old = _earlier(path)
    if old is None:
        experts.save(path)
        return
    if old.table.equals(experts.table) and all(getattr(old, n) == getattr(experts, n) for n in RECORD):
        return
    comparable = (old.identity, old.pool) == (experts.identity, experts.pool)
    kept = {key: k for key, k in old.tuned.items() if comparable and _best(old, k) == _best(experts, k)}
    replace(experts, tuned=kept).save(path)
    if lost := [f"{k} for {key}" for key, k in old.tuned.items() if key not in kept]:
        message = f"the experts in {path} changed, so its tuned k ({'; '.join(lost)}) is gone; tune it again"
        warnings.warn(message, SelfcondWarning, stacklevel=2)


def _earlier(path: Path) -> Experts | None:
    try:
        with warnings.catch_warnings(action="ignore", category=SelfcondWarning):
            return load_experts(path)
    except SelfcondError:  # absent, or not a table
        return None


def _best(experts: Experts, k: int) -> set[tuple[str, int]]:
    rows = experts.table.slice(0, k)
    return set(zip(rows["layer"].to_pylist(), rows["unit"].to_pylist(), strict=True))
