"""What the builders' readers share."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from selfcond.concepts.concept import MAX_SENTENCES
from selfcond.concepts.folders import folder_entries, is_notice
from selfcond.concepts.tables import read_records
from selfcond.errors import SelfcondError
from selfcond.io.delimited import normalise_header
from selfcond.io.reading import PathLike, excerpt


def files_in(paths: Iterable[PathLike]) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was named rather than found in a folder, where notices are passed over."""
    for path in map(Path, paths):
        if os.path.isdir(path):
            yield from ((file, False) for file in _walk(path))
        else:
            yield path, True


def read_cells(path: Path, columns: Sequence[str], blanks: bool = False) -> Iterator[list[str]]:
    """Each row's cells as text. A cell may be blank only with `blanks`."""
    if len(set(map(normalise_header, columns))) < len(columns):
        raise SelfcondError(f"the columns {', '.join(columns)} repeat one; name each once")
    records = read_records(path, columns)
    for number, *values in records.rows:
        cells = []
        for column, value in zip(columns, values, strict=True):
            if isinstance(value, list | dict | bytes):
                raise SelfcondError(
                    f"{path}, {records.unit} {number}: the {column} is {excerpt(value)}; give one plain value"
                )
            cells.append("" if value is None or value != value else str(value))  # NaN is pandas' blank
        empty = [column for column, cell in zip(columns, cells, strict=True) if not cell.strip()]
        if len(empty) == len(cells):
            continue
        if empty and not blanks:
            raise SelfcondError(
                f"{path}, {records.unit} {number}: the {empty[0]} is blank; fill it in or remove the row"
            )
        yield cells


def check_size(sentences: int) -> None:
    if sentences > MAX_SENTENCES:
        raise SelfcondError(f"the corpus is past the limit of {MAX_SENTENCES:,} sentences; use a part of it")


def _walk(folder: Path) -> Iterator[Path]:
    for entry in folder_entries(folder):
        if entry.is_dir() and not entry.is_symlink():
            yield from _walk(entry)
        elif entry.is_file() and not is_notice(entry):
            yield entry
