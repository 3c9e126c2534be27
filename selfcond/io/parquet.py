"""Parquet files that say what they are: a kind, a format version and facts, in the schema's metadata."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from selfcond.errors import SelfcondError
from selfcond.io.outputs import open_parquet, parquet_output


def write_parquet(path: Path, table: pa.Table, kind: str, version: int, facts: dict[str, Any]) -> None:
    header = json.dumps({"kind": kind, "version": version, **facts})
    with parquet_output(kind).write(path) as partial:
        pq.write_table(table.replace_schema_metadata({"selfcond": header}), partial, write_page_checksum=True)


def read_parquet(path: Path, kind: str, version: int) -> tuple[pa.Table, dict[str, Any] | None]:
    """The table and its facts, which are None in a file that another program wrote."""
    try:
        with open_parquet(path) as file:
            table = file.read()
        header = (table.schema.metadata or {}).get(b"selfcond")
        facts = header and dict(json.loads(header))
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise SelfcondError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (pa.ArrowException, OSError, ValueError, TypeError) as error:
        raise SelfcondError(f"{path} is empty, cut short, damaged or not Parquet; save it again") from error
    if facts is not None:
        if (found := facts.pop("kind", None)) != kind:
            raise SelfcondError(f"{path} is a file of kind {found!r}; give one of kind {kind!r}")
        check_version(path, facts.pop("version", None), version)
    return table.replace_schema_metadata(), facts


def check_version(path: Path, found: object, known: int) -> None:
    if found not in range(1, known + 1):
        raise SelfcondError(f"{path} has format version {found}, and this selfcond reads {known}; upgrade it")
