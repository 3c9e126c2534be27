"""Reading and writing a table of experts as Parquet or CSV. docs/reference.md describes both formats."""

import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from selfcond.errors import SelfcondError
from selfcond.io.delimited import Table, read_rows
from selfcond.io.files import atomic_write, is_read_only
from selfcond.io.outputs import EXPERTS, check_version, open_parquet, write_parquet
from selfcond_kernels.scoring import COLUMNS

VERSION = 2  # Only a table that records `longest` needs version 2.
_CSV_RECORD = re.compile(rb"version=\d+&[\w%&=.+~-]*")  # a cell of the `selfcond` column
MAX_BYTES = 2_000_000_000
_COUNTS = ("rows", "ranked", "non_finite", "longest")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")  # A spreadsheet would run such a cell.


def check_suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in (".parquet", ".csv"):
        raise SelfcondError(f"{path} cannot be a table of experts; give a name that ends in .parquet or .csv")
    return suffix


def table_bytes(rows: int, path: Path) -> int:
    """Estimate how many bytes a table of this many rows takes on disk."""
    return rows * (320 if path.suffix.lower() == ".csv" else 32)


def write_table(path: Path, table: pa.Table, metadata: dict[str, Any]) -> None:
    suffix = check_suffix(path)
    EXPERTS.check(path)
    if suffix == ".csv":
        _write_csv(path, table, metadata)
    else:
        write_parquet(path, table, "experts", _version(metadata), metadata)


def _version(metadata: dict[str, Any]) -> int:
    return VERSION if "longest" in metadata else 1


def _write_csv(path: Path, table: pa.Table, metadata: dict[str, Any]) -> None:
    # The metadata is repeated on every row, so that it survives sorting and filtering in other tools.
    identity = metadata["identity"] or {}
    record = {
        "version": _version(metadata),
        **{name: identity[name] for name in ("shapes", "signs") if identity},
        **{name: metadata[name] for name in _COUNTS if metadata.get(name) is not None},
        **{f"k_{mode}": k for mode, k in metadata["tuned"].items()},
        "pool": metadata["pool"],
    }
    texts = {"concept": metadata["concept"], "group": metadata["group"], "model": identity.get("name", "")}
    for name, text in (texts | {"selfcond": urlencode(record)}).items():
        cell = "'" + text if text.startswith(_FORMULA_STARTS) else text
        constant = pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int8), [cell])
        table = table.append_column(name, constant)
    with EXPERTS.write(path) as partial:
        pyarrow.csv.write_csv(table, partial)


def read_csv(path: Path) -> tuple[pa.Table, dict[str, Any]]:
    """Return the table and its metadata. The file may come from selfcond, ml-selfcond or a spreadsheet."""
    rows = read_rows(path, ["layer", "unit", "ap"], max_bytes=MAX_BYTES)
    cells = rows.columns
    # ml-selfcond names a layer's first output "layer:0".
    columns: dict[str, Any] = {"layer": [layer.strip().removesuffix(":0") for layer in cells["layer"]]}
    columns |= {name: _numbers(path, rows, name) for name in ("unit", *COLUMNS) if name in cells}
    texts = {}
    for name in ("concept", "group", "model", "selfcond"):
        distinct = {cell.strip() for cell in cells.get(name, [])}
        if len(distinct) > 1:
            raise SelfcondError(
                f"{path} has different values in its {name} column: it is cut short or holds two tables; "
                "save one table whole"
            )
        texts[name] = distinct.pop().removeprefix("'") if distinct else ""
    metadata: dict[str, Any] = {name: texts[name] for name in ("concept", "group") if texts[name]}
    if record := dict(parse_qsl(texts["selfcond"], keep_blank_values=True)):
        try:
            check_version(path, int(record["version"]), VERSION)
            metadata |= {name: int(record[name]) if name in record else None for name in _COUNTS}
            metadata["tuned"] = {name[2:]: int(k) for name, k in record.items() if name.startswith("k_")}
            metadata["pool"] = record["pool"]
            if "shapes" in record:
                metadata["identity"] = {
                    "name": texts["model"],
                    "shapes": record["shapes"],
                    "signs": record["signs"],
                }
        except (KeyError, ValueError) as error:
            raise SelfcondError(f"the selfcond column of {path} is damaged; save the table again") from error
    return pa.table(columns), metadata


def _numbers(path: Path, rows: Table, name: str) -> np.ndarray:
    cells = rows.columns[name]
    # Every AP lies between 0 and 1, so that column shows whether the decimal mark is a comma.
    decimal_comma = any("," in cell for cell in rows.columns["ap"][:1000])
    numbers = np.empty(len(cells))
    for i, cell in enumerate(cells):
        try:
            if decimal_comma and "." in cell:
                raise ValueError(cell)
            numbers[i] = float(cell.replace(",", ".") if decimal_comma else cell)
        except ValueError:
            raise SelfcondError(
                f"{path}, line {rows.lines[i]}: {name} is {cell[:40]!r}; write it as a plain number"
            ) from None
    return numbers


def write_tuned(path: Path, key: str, k: int) -> bool:
    """Change one tuned k and nothing else. Return False if the file is read-only or lacks our metadata."""
    writable = not (is_read_only(path) or is_read_only(path.resolve().parent))
    # A .gz or .xlsx file is not edited.
    edit = {".csv": _tuned_in_csv, ".parquet": _tuned_in_parquet}.get(path.suffix.lower())
    return writable and edit is not None and edit(path, key, k)


def _tuned_in_parquet(path: Path, key: str, k: int) -> bool:
    with open_parquet(path) as file:
        table, metadata = file.read(), file.metadata.metadata or {}
    metadata.pop(b"ARROW:schema", None)  # `write_table` adds this entry again.
    ours = json.loads(metadata.get(b"selfcond", "{}"))
    if ours.get("kind") != "experts":
        return False
    ours["tuned"] = ours.get("tuned", {}) | {key: k}
    table = table.replace_schema_metadata(metadata | {b"selfcond": json.dumps(ours)})
    with atomic_write(path) as partial:
        pq.write_table(table, partial, write_page_checksum=True)
    return True


def _tuned_in_csv(path: Path, key: str, k: int) -> bool:
    # The record is ASCII and needs no quotes, so every other byte can stay as the user's tools wrote it.
    data = path.read_bytes()
    cells = set(_CSV_RECORD.findall(data))
    if len(cells) != 1:
        return False
    old = cells.pop()
    metadata = dict(parse_qsl(old.decode(), keep_blank_values=True))
    if "pool" not in metadata:
        return False
    with atomic_write(path) as partial:
        partial.write_bytes(data.replace(old, urlencode(metadata | {f"k_{key}": k}).encode()))
    return True
