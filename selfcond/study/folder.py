"""The files in a study's folder, and how each is told from somebody else's file of the same name."""

from pathlib import Path

from selfcond.io.files import check_writable
from selfcond.io.outputs import json_output, parquet_output
from selfcond.io.plotting import check_plotting
from selfcond.study.journal import JOURNAL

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
