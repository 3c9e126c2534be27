"""The kinds of file that selfcond writes for its user. Each may replace only a file of its own kind.

Call `KIND.check(path, inputs)` before slow work, and write inside `with KIND.write(path) as partial`.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfcond.errors import SelfcondError
from selfcond.io.files import atomic_write, check_writable, is_read_only
from selfcond.io.reading import PathLike

HEAD_BYTES = 100_000
MAX_JSON_BYTES = 500_000_000
# A file with any other column or key holds somebody's additions, such as labels.
EXPERTS_COLUMNS = {"layer", "unit", "ap", "auroc", "on_mean", "on_p50", "on_p90", "off_mean"}
EXPERTS_COLUMNS |= {"concept", "group", "model", "selfcond"}
TEXT_KEYS = {"prompt", "text", "concept", "k"}
OPTIONAL_TEXT_KEYS = {"seed", "method", "strength", "presence", "repetition", "perplexity"}
OPTIONAL_TEXT_KEYS |= {"reasoning", "logprobs"}


@dataclass(frozen=True)
class Output:
    """A kind of file, known by its content."""

    about: str
    recognises: Callable[[Path], bool]  # may raise on a file that is not of the format at all
    suffixes: tuple[str, ...] = ()  # that the name may end in; any, if there are none

    def check(self, path: PathLike, inputs: Iterable[PathLike | None] = (), size: int = 0) -> Path:
        """Refuse a path that cannot take `size` bytes of this kind, or that is one of the run's `inputs`.

        Returns the path with `~` expanded.
        """
        path = Path(path).expanduser()
        if self.suffixes and path.suffix.lower() not in self.suffixes:
            endings = " or ".join(self.suffixes)
            raise SelfcondError(f"cannot save {self.about} as {path}; end its name in {endings}")
        check_writable(path, size)
        if not path.exists():
            return path
        if any(other and os.path.exists(other) and path.samefile(other) for other in inputs):
            raise SelfcondError(f"{path} is one of the inputs and would be overwritten; choose another path")
        if is_read_only(path):
            raise SelfcondError(f"{path} is read-only; choose another path, or make it writable")
        if path.stat().st_size and not self.holds(path):
            raise SelfcondError(
                f"{path} exists and is not {self.about} as selfcond writes it, so it is not overwritten; "
                "choose another path, or remove it"
            )
        return path

    @contextmanager
    def write(self, path: PathLike) -> Iterator[Path]:
        """Yield a path to fill. It takes the place of `path` if the block succeeds and that is allowed."""
        with atomic_write(self.check(path)) as partial:
            yield partial
            self.check(path)  # a large file takes a while

    def holds(self, path: Path) -> bool:
        try:
            return self.recognises(path)
        except Exception:  # each format's reader has errors of its own, and all mean "not ours"
            return False


def parquet_output(kind: str, about: str = "") -> Output:
    """The files of `write_parquet` with this `kind`."""

    def recognises(path: Path) -> bool:
        import pyarrow.parquet as pq

        with path.open("rb") as file:
            return json.loads(pq.read_schema(file).metadata[b"selfcond"])["kind"] == kind

    return Output(about or f"a file of kind {kind!r}", recognises)


def json_output(about: str, recognises: Callable[[Any], bool], suffixes: tuple[str, ...] = ()) -> Output:
    """JSON files whose parsed content `recognises` accepts."""
    return Output(
        about,
        lambda path: path.stat().st_size <= MAX_JSON_BYTES and recognises(json.loads(path.read_bytes())),
        suffixes,
    )


def results_output(kind: str) -> Output:
    """The files of `write_results` with this `kind`, such as "bench"."""
    return json_output(f"a file of {kind} results", lambda data: data["selfcond"] == kind, (".json",))


def write_results(path: PathLike, kind: str, version: int, results: Mapping[str, Any]) -> None:
    """Write a JSON object that says what it is."""
    text = json.dumps({"selfcond": kind, "version": version, **results}, indent=2, allow_nan=False)
    with results_output(kind).write(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def write_texts(path: PathLike, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write generated texts as JSON Lines. Each row has `TEXT_KEYS`, and any of `OPTIONAL_TEXT_KEYS`."""
    with TEXTS.write(path) as partial, partial.open("w", encoding="utf-8") as file:
        for row in rows:
            assert _is_text(row), f"a later run would not recognise a row with {list(row)}"
            file.write(json.dumps(row) + "\n")


def head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def _is_experts(path: Path) -> bool:
    if parquet_output("experts").holds(path):
        return True
    names = set(re.findall(r'[^",;\t]+', head(path).splitlines()[0].decode("utf-8-sig")))
    return {"layer", "unit", "ap", "selfcond"} <= names <= EXPERTS_COLUMNS


def _is_text(row: Mapping[str, Any]) -> bool:
    return TEXT_KEYS < row.keys() <= TEXT_KEYS | OPTIONAL_TEXT_KEYS


def _is_texts(path: Path) -> bool:
    with path.open("rb") as file:
        return head(path).startswith(b"{") and all(_is_text(json.loads(line)) for line in file)


EXPERTS = Output("a table of experts", _is_experts, (".parquet", ".csv"))
CONDITION = parquet_output("condition", "a condition")
TEXTS = Output("JSON Lines of texts", _is_texts, (".jsonl", ".ndjson", ".json"))
