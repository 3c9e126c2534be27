"""The store on disk: an entry per key, with its locks, sizes and removal. It needs no model."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from selfcond.errors import SelfcondError
from selfcond.io.files import PARTIAL, atomic_write, cache_folder, check_writable, format_size

CACHE_LIMIT_GB = 20
MANIFEST = "manifest.json"
KEY = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class Entry:
    """The responses of one model, dtype, choice of sites and pooling."""

    folder: Path

    @property
    def key(self) -> str:
        return self.folder.name

    def shards(self) -> dict[Path, os.stat_result]:
        found = {}
        for path in sorted(self.folder.glob("*.arrow")):
            with suppress(FileNotFoundError):  # another process may be removing it
                found[path] = path.stat()
        return found

    def describe(self, manifest: dict[str, Any]) -> None:
        if manifest != self.manifest():
            with atomic_write(self.folder / MANIFEST) as partial:
                partial.write_text(json.dumps(manifest), encoding="utf-8")

    def manifest(self) -> dict[str, Any]:
        """What the entry holds. Nothing depends on it, and the next run writes a damaged one again."""
        try:
            return dict(json.loads((self.folder / MANIFEST).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    @contextmanager
    def locked(self, wait: bool = True) -> Iterator[None]:
        """Be the entry's only writer. The system frees the lock of a process that dies."""
        check_writable(self.folder, folder=True)
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder.with_suffix(".lock"), blocking=wait):
            for partial in self.folder.glob(f".*{PARTIAL}"):  # left by a writer that was killed
                partial.unlink(missing_ok=True)
            yield


@dataclass(frozen=True)
class Store:
    """A folder of responses. Past `limit` bytes, the shards used least recently make room."""

    root: Path
    limit: int | None = None

    @classmethod
    def cache(cls) -> "Store":
        """The store in the user's cache folder."""
        text = os.environ.get("SELFCOND_CACHE_GB", str(CACHE_LIMIT_GB))
        if not re.fullmatch(r"\d*\.?\d+", text):
            raise SelfcondError(f"SELFCOND_CACHE_GB is {text!r}; set it to a number of gigabytes")
        return cls(cache_folder() / "responses", int(float(text) * 1e9))

    def entry(self, key: str) -> Entry:
        return Entry(Path(self.root) / key)

    def entries(self) -> list[Entry]:
        folders = sorted(Path(self.root).glob("*"))
        return [Entry(folder) for folder in folders if KEY.fullmatch(folder.name) and folder.is_dir()]

    def remove(self, entry: Entry) -> None:
        try:
            with entry.locked(wait=False):
                for path in [*entry.shards(), entry.folder / MANIFEST]:
                    path.unlink(missing_ok=True)
                with suppress(OSError):  # files that are not ours stay
                    entry.folder.rmdir()
        except filelock.Timeout:
            raise SelfcondError(f"{entry.key[:8]} is being written by another run; try again later") from None

    def make_room(self, entry: Entry, size: int, keep: Collection[Path]) -> None:
        """Make sure that `size` more bytes fit in the locked `entry`, without removing the shards `keep`."""
        if self.limit is not None:
            shards = {path: stat for other in self.entries() for path, stat in other.shards().items()}
            needed = size + sum(stat.st_size for path, stat in shards.items() if path in keep)
            if needed > self.limit:
                raise SelfcondError(
                    f"these responses take {format_size(needed)}, past the store's cap of "
                    f"{format_size(self.limit)}; give a folder with --store, or raise SELFCOND_CACHE_GB"
                )
            excess = size + sum(stat.st_size for stat in shards.values()) - self.limit
            for path in sorted(shards.keys() - keep, key=lambda path: shards[path].st_mtime):
                if excess > 0 and _evict(path, entry):
                    excess -= shards[path].st_size
        check_writable(entry.folder, size, folder=True)


def _evict(path: Path, held: Entry) -> bool:
    try:
        with nullcontext() if path.parent == held.folder else Entry(path.parent).locked(wait=False):
            path.unlink(missing_ok=True)
    except filelock.Timeout:  # another run is filling that entry
        return False
    return True
