"""The files in a study's folder, and the journal of results from which an interrupted study resumes."""

import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import xxhash

from selfcond.errors import SelfcondError
from selfcond.io.files import check_writable
from selfcond.io.outputs import Output, head, json_output, parquet_output
from selfcond.io.plotting import check_plotting
from selfcond.io.printing import progress_bar

VERSION = 1  # This is part of every key. Raise it when the same inputs start to give another result.
SCHEMA = "results (key TEXT PRIMARY KEY, value TEXT NOT NULL)"
# The file is recognised by its bytes. After a kill, SQLite would repair a database on opening it, and this
# one may not be ours.
JOURNAL = Output(
    "a study's journal",
    lambda path: (
        head(path).startswith(b"SQLite format 3") and f"CREATE TABLE {SCHEMA}".encode() in head(path)
    ),
)

SUMMARY_NAME, JOURNAL_NAME = "summary.json", "progress.sqlite"
SUMMARY = json_output(
    "a study's summary", lambda data: data.keys() >= {"version", "model", "judge", "settings", "methods"}
)
TABLES = ("curves", "points", "texts")
FIGURES = ("delta_p", "parity_points", "perplexity", "bias")


class Journal:
    """Stores each result under a hash of all that decides it, so other settings can never find it."""

    def __init__(self, database: sqlite3.Connection, progress: bool | None, schema: str = "main") -> None:
        self.database, self.progress, self._table = database, progress, f"{schema}.results"
        database.execute(f"CREATE TABLE IF NOT EXISTS {schema}.{SCHEMA}")

    def temporary(self) -> "Journal":
        """Return a journal that neither reads nor writes the file, and ends when this one is closed."""
        return Journal(self.database, self.progress, "temp")

    def fetch(
        self,
        label: str,
        context: object,
        rows: Sequence[Any],
        compute: Callable[[list[Any]], Sequence[Any]],
        batch: int,
        order: Callable[[Any], Any] = len,
    ) -> list[Any]:
        """Return a result for each row, and compute only those that are not stored.

        Missing rows are sorted by `order` and computed up to `batch` at a time. `context`, the rows and the
        results must be JSON values.
        """
        shared = json.dumps([VERSION, context])
        keys = [xxhash.xxh3_128_hexdigest((shared + json.dumps(row)).encode()) for row in rows]
        missing = {key: row for key, row in zip(keys, rows, strict=True) if self._find(key) is None}
        waiting = sorted(missing, key=lambda key: order(missing[key]))
        # The batches have about the same size, because a small one would use the matmuls poorly.
        batches = -(-len(waiting) // batch)
        with progress_bar(label, len(waiting), "row", self.progress if waiting else False) as bar:
            for number in range(batches):
                part = waiting[number * len(waiting) // batches : (number + 1) * len(waiting) // batches]
                values = [json.dumps(result) for result in compute([missing[key] for key in part])]
                with self.database:
                    self.database.executemany(
                        f"INSERT OR IGNORE INTO {self._table} VALUES (?, ?)", zip(part, values, strict=True)
                    )
                bar.update(len(part))
        return [json.loads(self._find(key)[0]) for key in keys]

    def _find(self, key: str) -> Any:
        return self.database.execute(f"SELECT value FROM {self._table} WHERE key = ?", (key,)).fetchone()


@contextmanager
def open_journal(path: Path, progress: bool | None = False) -> Iterator[Journal]:
    JOURNAL.check(path).parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path)) as database:
            yield Journal(database, progress)
    except sqlite3.Error as error:
        raise SelfcondError(f"cannot use {path}: {error}; fix that, or remove it to start anew") from error


def check_folder(folder: Path) -> None:
    """Refuse a folder in which any of the study's files could not be written, before the slow work."""
    check_writable(folder, folder=True)
    SUMMARY.check(folder / SUMMARY_NAME)
    JOURNAL.check(folder / JOURNAL_NAME)
    for name in TABLES:
        parquet_output(f"parity {name}").check(folder / f"{name}.parquet")
    for name in FIGURES:
        check_plotting(folder / f"{name}.png")
