"""The one writer of tables of experts: a whole table, or a tuned k into its file."""

import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import pyarrow as pa
import pyarrow.parquet as pq

from selfcond.errors import SelfcondError
from selfcond.experts.csv_format import write_csv
from selfcond.io.files import atomic_write, is_read_only
from selfcond.io.outputs import EXPERTS, open_parquet
from selfcond.io.parquet import write_parquet

VERSION = 1
CSV_RECORD = re.compile(rb"version=\d+&[\w%&=.+~-]*")  # a cell of the `selfcond` column


def check_suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in (".parquet", ".csv"):
        raise SelfcondError(f"{path} cannot be a table of experts; give a name that ends in .parquet or .csv")
    return suffix


def table_bytes(rows: int, path: Path) -> int:
    """About how much disk a table takes."""
    return rows * (320 if path.suffix.lower() == ".csv" else 32)


def write_table(path: Path, table: pa.Table, facts: dict[str, Any]) -> None:
    suffix = check_suffix(path)
    EXPERTS.check(path)
    if suffix == ".csv":
        write_csv(path, table, VERSION, facts)
    else:
        write_parquet(path, table, "experts", VERSION, facts)


def write_tuned(path: Path, key: str, k: int) -> bool:
    """Change one tuned k and nothing else. False where the file is read-only or holds no record of ours."""
    writable = not (is_read_only(path) or is_read_only(path.resolve().parent))
    edit = {".csv": _tuned_in_csv, ".parquet": _tuned_in_parquet}.get(path.suffix.lower())  # not .gz or .xlsx
    return writable and edit is not None and edit(path, key, k)


def _tuned_in_parquet(path: Path, key: str, k: int) -> bool:
    with open_parquet(path) as file:
        table, metadata = file.read(), file.metadata.metadata or {}
    metadata.pop(b"ARROW:schema", None)  # The writer makes this one again.
    facts = json.loads(metadata.get(b"selfcond", "{}"))
    if facts.get("kind") != "experts":
        return False
    facts["tuned"] = facts.get("tuned", {}) | {key: k}
    table = table.replace_schema_metadata(metadata | {b"selfcond": json.dumps(facts)})
    with atomic_write(path) as partial:
        pq.write_table(table, partial, write_page_checksum=True)
    return True


def _tuned_in_csv(path: Path, key: str, k: int) -> bool:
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
