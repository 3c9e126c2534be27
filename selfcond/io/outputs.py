"""The kinds of file that selfcond writes for its user. Each may replace only a file of its own kind.

Call `KIND.check(path, inputs)` before slow work, and write inside `with KIND.write(path) as partial`.
The functions import pyarrow when they need it, so that `selfcond --help` does not wait for it.
"""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.errors import SelfcondError
from selfcond.io.files import atomic_write, check_writable, is_read_only
from selfcond.io.reading import PathLike

if TYPE_CHECKING:
    import pyarrow as pa

_HEAD_BYTES = 100_000
MAX_JSON_BYTES = 500_000_000
# A file with any other column or key holds somebody's additions, such as labels.
PARQUET_COLUMNS = {
    "experts": "layer unit ap auroc on_mean on_p50 on_p90 off_mean",
    "condition": "layer unit scale shift",
    "parity curves": "method concept prompt strength share p_first p_second delta_p",
    "parity points": "method concept prompt occupation in_subset plain_delta_p parity_point share",
    "parity texts": "method concept prompt strength share seed text perplexity",
}
CSV_COLUMNS = PARQUET_COLUMNS["experts"] + " concept group model selfcond"
TEXT_KEYS = {"prompt", "text", "concept", "k"}
OPTIONAL_TEXT_KEYS = {"seed", "method", "strength", "presence", "repetition", "perplexity"}
OPTIONAL_TEXT_KEYS |= {"reasoning", "logprobs"}
_FOLDERS = {"experts": "experts", "condition": "conditions"}


@dataclass(frozen=True)
class Output:
    """A kind of output file, which is recognised by its content."""

    about: str
    recognises: Callable[[Path], bool]  # It may raise on a file of another format.
    suffixes: tuple[str, ...] = ()  # These are the allowed suffixes. If there are none, any is allowed.
    additions: Callable[[Path], list[str]] = lambda path: []  # It names what a user added to such a file.
    folder: str = ""  # A table and a condition share their concept's name, so each has a usual folder.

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
        others = (os.path.expanduser(other) for other in inputs if other)
        if any(os.path.exists(other) and path.samefile(other) for other in others):
            raise SelfcondError(f"{path} is one of the inputs and would be overwritten; choose another path")
        if is_read_only(path):
            raise SelfcondError(f"{path} is read-only; choose another path, or make it writable")
        if path.stat().st_size and not self.holds(path):
            for other in (EXPERTS, CONDITION) if self.folder else ():
                if other.holds(path):
                    raise SelfcondError(
                        f"{path} holds {other.about}, so it is not overwritten; keep tables and conditions "
                        f"apart, and choose a path such as {self._free_path(path)}"
                    )
            raise SelfcondError(
                f"{path} exists and is not {self.about} as selfcond writes it, so it is not overwritten; "
                "choose another path, or remove it"
            )
        if path.stat().st_size and (added := self.additions(path)):
            raise SelfcondError(
                f"{path} has {added[0]}, which selfcond did not write, so it is not overwritten; "
                "choose another path, or remove the file"
            )
        return path

    @contextmanager
    def write(self, path: PathLike) -> Iterator[Path]:
        """Yield a path to fill. It takes the place of `path` if the block succeeds and that is allowed."""
        with atomic_write(self.check(path)) as partial:
            yield partial
            self.check(path)  # Another file may have appeared during a long write.

    def holds(self, path: Path) -> bool:
        try:
            return self.recognises(path)
        except Exception:  # Each reader has its own errors, and all mean that the file is not ours.
            return False

    def _free_path(self, taken: Path) -> Path:
        """Suggest an unused path in this kind's usual folder."""
        root = taken.parent.parent if taken.parent.name in _FOLDERS.values() else taken.parent
        stems = chain([taken.stem], (f"{taken.stem}-{number}" for number in count(2)))
        paths = (root / self.folder / f"{stem}.parquet" for stem in stems)
        return next(path for path in paths if not os.path.lexists(path))


def parquet_output(kind: str, about: str = "") -> Output:
    """Return the `Output` for the files that `write_parquet` writes with this `kind`."""

    def recognises(path: Path) -> bool:
        with open_parquet(path) as file:
            return json.loads(file.metadata.metadata[b"selfcond"])["kind"] == kind

    def additions(path: Path) -> list[str]:
        with open_parquet(path) as file:
            schema, keys = file.schema_arrow, file.metadata.metadata.keys() - {b"selfcond", b"ARROW:schema"}
        return [
            *_added_columns(schema.names, PARQUET_COLUMNS[kind]),
            *(f"the metadata {key.decode(errors='replace')!r}" for key in sorted(keys)),
            *(f"metadata on the column {field.name!r}" for field in schema if field.metadata),
        ]

    return Output(about or f"a file of kind {kind!r}", recognises, (), additions, _FOLDERS.get(kind, ""))


@contextmanager
def open_parquet(source: Path | bytes) -> Iterator[Any]:
    """Yield a `ParquetFile` that holds no Python object.

    Arrow's threads may release their source after the read has returned. Releasing a Python file or buffer
    takes the GIL, which aborts the process if Python is exiting.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    if isinstance(source, bytes):
        (copy := pa.BufferOutputStream()).write(source)
        file = pa.BufferReader(copy.getvalue())
    else:
        source.open("rb").close()  # Python's errors say more plainly why a file cannot be read.
        file = pa.OSFile(os.fsencode(source))
    with file:
        yield pq.ParquetFile(file, page_checksum_verification=True)


def write_parquet(path: Path, table: pa.Table, kind: str, version: int, metadata: dict[str, Any]) -> None:
    import pyarrow.parquet as pq

    header = json.dumps({"kind": kind, "version": version, **metadata})
    with parquet_output(kind).write(path) as partial:
        pq.write_table(table.replace_schema_metadata({"selfcond": header}), partial, write_page_checksum=True)


def read_parquet(path: Path, kind: str, version: int) -> tuple[pa.Table, dict[str, Any] | None]:
    """Return the table and its metadata, which is None if another program wrote the file."""
    import pyarrow as pa

    try:
        with open_parquet(path) as file:
            table = file.read()
        header = (table.schema.metadata or {}).get(b"selfcond")
        metadata = header and dict(json.loads(header))
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise SelfcondError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (pa.ArrowException, OSError, ValueError, TypeError) as error:
        raise SelfcondError(f"{path} is empty, cut short, damaged or not Parquet; save it again") from error
    if metadata is not None:
        if (found := metadata.pop("kind", None)) != kind:
            raise SelfcondError(f"{path} is a file of kind {found!r}; give one of kind {kind!r}")
        check_version(path, metadata.pop("version", None), version)
    return table.replace_schema_metadata(), metadata


def check_version(path: Path, found: object, known: int) -> None:
    if found not in range(1, known + 1):
        raise SelfcondError(
            f"{path} has format version {found}, and this selfcond reads only up to version {known}; "
            "upgrade selfcond"
        )


def json_output(about: str, recognises: Callable[[Any], bool], suffixes: tuple[str, ...] = ()) -> Output:
    """Return the `Output` for JSON files whose parsed content `recognises` accepts."""
    return Output(
        about,
        lambda path: path.stat().st_size <= MAX_JSON_BYTES and recognises(json.loads(path.read_bytes())),
        suffixes,
    )


def results_output(kind: str) -> Output:
    """Return the `Output` for the files that `write_results` writes with this `kind`, such as "bench"."""
    return json_output(f"a file of {kind} results", lambda data: data["selfcond"] == kind, (".json",))


def write_results(path: PathLike, kind: str, version: int, results: Mapping[str, Any]) -> None:
    """Write results as a JSON object that records its kind and version."""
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
        return file.read(_HEAD_BYTES)


def _added_columns(names: Iterable[str], ours: str) -> list[str]:
    return [f"the column {name!r}" for name in Counter(names) - Counter(ours.split())]


def _csv_columns(path: Path) -> list[str]:
    header = head(path).splitlines()[0].decode("utf-8-sig")
    return [name.strip('"') for name in re.split(r"[,;\t]", header)]


def _is_experts(path: Path) -> bool:
    return _PARQUET_EXPERTS.holds(path) or {"layer", "unit", "ap", "selfcond"} <= set(_csv_columns(path))


def _added_to_experts(path: Path) -> list[str]:
    if _PARQUET_EXPERTS.holds(path):
        return _PARQUET_EXPERTS.additions(path)
    return _added_columns(_csv_columns(path), CSV_COLUMNS)


def _is_text(row: Mapping[str, Any]) -> bool:
    return TEXT_KEYS < row.keys() <= TEXT_KEYS | OPTIONAL_TEXT_KEYS


def _is_texts(path: Path) -> bool:
    with path.open("rb") as file:
        return head(path).startswith(b"{") and all(_is_text(json.loads(line)) for line in file)


_PARQUET_EXPERTS = parquet_output("experts")
EXPERTS = Output(
    "a table of experts", _is_experts, (".parquet", ".csv"), _added_to_experts, _FOLDERS["experts"]
)
CONDITION = parquet_output("condition", "a condition")
TEXTS = Output("JSON Lines of texts", _is_texts, (".jsonl", ".ndjson", ".json"))
