"""The store's folder: one entry for each key, with locking, listing, eviction and removal."""

import json
import os
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock

from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.files import atomic_write, cache_folder, check_writable, clear_partials, format_size

CACHE_LIMIT_GB = 20
QUIET_SECONDS = 0.5  # The user is told after waiting this long for a lock.
_MANIFEST = "manifest.json"
KEY = re.compile(r"[0-9a-f]{32}")
V1_KEY_SUFFIX = ".format1"  # A file with this suffix holds the key that format 1 gave the same responses.


@dataclass(frozen=True)
class Listing:
    """What an entry holds. The model, dtype, pool and units are None if its manifest is lost."""

    key: str
    model: str | None
    dtype: str | None
    pool: str | None
    units: int | None
    size: int  # bytes
    last_used: datetime | None


@dataclass(frozen=True)
class StoreEntry:
    """The responses of one model, dtype, choice of sites and pooling."""

    folder: Path

    @property
    def key(self) -> str:
        return self.folder.name

    def shards(self) -> dict[Path, os.stat_result]:
        found = {}
        for path in sorted(self.folder.glob("*.arrow")):
            with suppress(FileNotFoundError):  # Another process may be removing it.
                found[path] = path.stat()
        return found

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        if manifest != self.manifest():
            with atomic_write(self.folder / _MANIFEST) as partial:
                partial.write_text(json.dumps(manifest), encoding="utf-8")

    def manifest(self) -> dict[str, Any]:
        """Return the entry's description, or {} if it is damaged. The next run writes it again."""
        try:
            return dict(json.loads((self.folder / _MANIFEST).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def listing(self) -> Listing:
        manifest, stats = self.manifest(), self.shards().values()
        used = max((datetime.fromtimestamp(stat.st_mtime) for stat in stats), default=None)
        model, dtype, pool, units = map(manifest.get, ("model", "dtype", "pool", "units"))
        return Listing(self.key, model, dtype, pool, units, sum(stat.st_size for stat in stats), used)

    @contextmanager
    def locked(self, wait: bool = True) -> Iterator[None]:
        """Hold the lock that allows writing to the entry. The system frees it if the process dies."""
        check_writable(self.folder, folder=True)
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.folder.with_suffix(".lock"))
        try:
            held = lock.acquire(timeout=QUIET_SECONDS if wait else 0)
        except filelock.Timeout:
            if not wait:
                raise
            message = f"waiting for another run, which holds the lock on {self.folder} while it adds to it"
            warnings.warn(message, SelfcondWarning, stacklevel=3)
            held = lock.acquire()
        with held:
            clear_partials(self.folder)
            yield


@dataclass(frozen=True, init=False)
class Store:
    """A folder that keeps responses for later runs. It may be shared, or read-only.

    Args:
        root: The folder. It is made when the first responses are written.
        limit: The most bytes that it may hold, or None. The least recently used shards are evicted.

    Example:
        store = Store("responses", limit=50 * 10**9)
        find_experts(model, tokenizer, concept, store=store)
        store.remove(store.contents()[0].key)
    """

    root: Path
    limit: int | None

    def __init__(self, root: str | os.PathLike[str], limit: int | None = None) -> None:
        object.__setattr__(self, "root", Path(root).expanduser())
        object.__setattr__(self, "limit", limit)

    @classmethod
    def cache(cls) -> "Store":
        """Return the store in the user's cache folder."""
        text = os.environ.get("SELFCOND_CACHE_GB", str(CACHE_LIMIT_GB))
        if not re.fullmatch(r"\d*\.?\d+", text):
            raise SelfcondError(f"SELFCOND_CACHE_GB is {text!r}; set it to a number of gigabytes")
        return cls(cache_folder() / "responses", int(float(text) * 1e9))

    def entry(self, key: str) -> StoreEntry:
        return StoreEntry(self.root / key)

    def entries(self) -> list[StoreEntry]:
        folders = sorted(self.root.glob("*"))
        return [StoreEntry(folder) for folder in folders if KEY.fullmatch(folder.name) and folder.is_dir()]

    @property
    def scratch(self) -> Path | None:
        """The folder for large temporary files, or None if the store is read-only."""
        return self.root if os.access(self.root, os.W_OK, effective_ids=os.name == "posix") else None

    def contents(self) -> list[Listing]:
        """List each model, dtype, choice of sites and pooling that has responses here."""
        return [entry.listing() for entry in self.entries()]

    def remove(self, *names: str, everything: bool = False) -> list[Listing]:
        """Remove entries and return what they held. Files that are not the store's own stay.

        Args:
            names: Keys, or their first four or more characters, or the names of models.
            everything: Remove every entry instead.

        Example:
            Store.cache().remove("openai-community/gpt2")
        """
        if bool(names) == everything:
            raise SelfcondError(
                "say what to remove: give keys or model names from `selfcond store list`, or --all"
            )
        listed = self.contents()
        chosen = listed if everything else [item for name in names for item in _matching(listed, name)]
        by_key = {item.key: item for item in chosen}
        for key in by_key:
            self._remove(self.entry(key))
        return list(by_key.values())

    def _remove(self, entry: StoreEntry) -> None:
        try:
            with entry.locked(wait=False):
                for path in [*entry.shards(), entry.folder / _MANIFEST]:
                    path.unlink(missing_ok=True)
                with suppress(OSError):  # The folder stays if it holds other files.
                    entry.folder.rmdir()
        except filelock.Timeout:
            raise SelfcondError(f"{entry.key[:8]} is being written by another run; try again later") from None

    def make_room(self, entry: StoreEntry, size: int, keep: Collection[Path]) -> None:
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


StoreLike = Store | str | os.PathLike[str] | None


def _matching(listed: list[Listing], name: str) -> list[Listing]:
    by_key = [item for item in listed if len(name) >= 4 and item.key.startswith(name)]
    if len(by_key) > 1:
        raise SelfcondError(f"several keys start with {name}; give more of the key")
    if found := by_key or [item for item in listed if item.model == name]:
        return found
    raise SelfcondError(f"the store has no key or model {name!r}; see `selfcond store list`")


def _evict(path: Path, held: StoreEntry) -> bool:
    try:
        with nullcontext() if path.parent == held.folder else StoreEntry(path.parent).locked(wait=False):
            path.unlink(missing_ok=True)
    except (filelock.Timeout, SelfcondError):  # That entry is being filled, or is another user's.
        return False
    return True
