"""The study's folder, and its journal of results, from which an interrupted study goes on."""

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

VERSION = 1  # part of every key: raise it when the same inputs come to give another result
SCHEMA = "results (key TEXT PRIMARY KEY, value TEXT NOT NULL)"
# Read as bytes: after a kill, SQLite opens a database only to mend it, and this one may not be ours.
JOURNAL = Output(
    "a study's journal",
    lambda path: (
        head(path).startswith(b"SQLite format 3") and f"CREATE TABLE {SCHEMA}".encode() in head(path)
    ),
)


class Journal:
    """A result is filed under a hash of all that decides it, so other settings can never find it."""

    def __init__(self, database: sqlite3.Connection, progress: bool | None) -> None:
        self.database, self.progress = database, progress
        database.execute(f"CREATE TABLE IF NOT EXISTS {SCHEMA}")

    def fetch(
        self,
        label: str,
        context: object,
        rows: Sequence[Any],
        compute: Callable[[list[Any]], Sequence[Any]],
        batch: int,
        order: Callable[[Any], Any] = len,
    ) -> list[Any]:
        """A result for each row. Those not on file are computed, `batch` at a time as sorted by `order`.

        `context`, the rows and the results are JSON.
        """
        shared = json.dumps([VERSION, context])
        keys = [xxhash.xxh3_128_hexdigest((shared + json.dumps(row)).encode()) for row in rows]
        missing = {key: row for key, row in zip(keys, rows, strict=True) if self._find(key) is None}
        waiting = sorted(missing, key=lambda key: order(missing[key]))
        batches = -(-len(waiting) // batch)  # all of about one size: a small one would waste the matmuls
        with progress_bar(label, len(waiting), "row", self.progress if waiting else False) as bar:
            for number in range(batches):
                part = waiting[number * len(waiting) // batches : (number + 1) * len(waiting) // batches]
                values = [json.dumps(result) for result in compute([missing[key] for key in part])]
                with self.database:
                    self.database.executemany(
                        "INSERT OR IGNORE INTO results VALUES (?, ?)", zip(part, values, strict=True)
                    )
                bar.update(len(part))
        return [json.loads(self._find(key)[0]) for key in keys]

    def _find(self, key: str) -> Any:
        return self.database.execute("SELECT value FROM results WHERE key = ?", (key,)).fetchone()


@contextmanager
def open_journal(path: Path, progress: bool | None = False) -> Iterator[Journal]:
    JOURNAL.check(path).parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path)) as database:
            yield Journal(database, progress)
    except sqlite3.Error as error:
        raise SelfcondError(f"cannot use {path}: {error}; mend that, or remove it to start anew") from error


SUMMARY_NAME, JOURNAL_NAME = "summary.json", "progress.sqlite"
SUMMARY = json_output(
    "a study's summary", lambda data: data.keys() >= {"version", "model", "judge", "settings", "methods"}
)
TABLES = ("curves", "points", "texts")
FIGURES = ("delta_p", "parity_points", "perplexity", "bias")


def check_folder(folder: Path) -> None:
    """Refuse, before slow work, a folder in which any of the files could not be written."""
    check_writable(folder, folder=True)
    SUMMARY.check(folder / SUMMARY_NAME)
    JOURNAL.check(folder / JOURNAL_NAME)
    for name in TABLES:
        parquet_output(f"parity {name}").check(folder / f"{name}.parquet")
    for name in FIGURES:
        check_plotting(folder / f"{name}.png")
