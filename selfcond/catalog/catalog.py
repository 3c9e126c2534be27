"""`Catalog`: a server's folder of tables and saved conditions, which may change while the server runs."""

import logging
import os
import stat
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from cachetools import LRUCache, cached

from selfcond.catalog.control_vectors import ResidualStream
from selfcond.catalog.parsing import ConditionError, UnknownConcept, UnreadableFolder, UnusableConcept
from selfcond.catalog.resolving import (
    Entry,
    Saved,
    build,
    check_fits,
    check_prompt_kind,
    load_saved,
    needs_model,
    resolve,
)
from selfcond.catalog.tuned import TunedK
from selfcond.conditions.condition import Condition
from selfcond.conditions.recipe import Recipe
from selfcond.errors import SelfcondError
from selfcond.io.gguf_files import SUFFIX, ControlVector
from selfcond.io.outputs import CONDITION

# These are the size limits of the caches.
TABLE_BYTES = 1 << 30
CONDITION_BYTES = 1 << 28
MAX_CACHED_CONDITIONS = 512
MAX_CACHED_SUMMARIES = 1 << 16
MAX_CACHED_REQUESTS = 1 << 14

CHAT_FIX = "use /v1/chat/completions, or set `positions` to force it anyway"

log = logging.getLogger(__name__)


class Target(Protocol):
    """The model that conditions must fit. For a model in this process, it is a `ConditionChecker`."""

    def check(self, condition: Condition) -> object:
        """Raise a SelfcondError for a condition that is not for this model."""


class _File(NamedTuple):
    """One version of a file. Writing to the file or replacing it changes its stamp."""

    path: Path
    stamp: tuple[int, ...]


class _Resolved(NamedTuple):
    stamps: list[tuple[str, tuple[int, ...]]]  # the path and stamp of each file that it was made from
    condition: weakref.ref[Condition]  # Only the caches that have a size limit keep it alive.


class _Summary(NamedTuple):
    facts: dict[str, Any]
    entry: Entry | None = None  # A file that cannot be used has none.


class Catalog:
    """Conditions by name. Every call sees the folder's current files, and any thread may make a call.

    Args:
        folder: It holds tables and saved conditions. Each is named by its file's name without the suffix.
        target: The model that they must fit.
        any_model: Accept files that were made on another model with the same layers.
        stream: The model's blocks, without which another program's control vector cannot be used.

    Example:
        catalog = Catalog(Path("experts"), ConditionChecker(model))
        condition = catalog.condition(parse_condition("football"), chat=False)
    """

    def __init__(
        self, folder: Path, target: Target, any_model: bool = False, stream: ResidualStream | None = None
    ) -> None:
        self._stream = stream
        self.folder, self.target, self.any_model = folder.expanduser(), target, any_model
        self._listed: dict[str, str] = {}  # the last result of `_paths`
        self._hidden: dict[str, str] = {}  # These files lost their names to others, and were warned of.
        self._resolved: dict[tuple[tuple[Recipe, ...], bool], _Resolved] = {}
        self._saved = _lru_cached(self._read, TABLE_BYTES, lambda saved: saved.table.nbytes)
        self._summary = _lru_cached(self._summarise, MAX_CACHED_SUMMARIES, lambda summary: 1)
        # Equal requests get the same object, and so share a slot in the batch.
        self._build = _lru_cached(
            build,
            CONDITION_BYTES,
            lambda made: max(
                12 * len(made) * (1 + 2 * len(made.members)), CONDITION_BYTES // MAX_CACHED_CONDITIONS
            ),
        )

    def summaries(self) -> list[dict[str, Any]]:
        """Describe each file. The summary of a file that cannot be used has a `problem`."""
        listed = []
        for file in filter(None, map(_version, self._paths().values())):
            try:
                facts, entry = self._summary(file)
            except UnreadableFolder as error:
                facts, entry = {"id": file.path.stem, "object": "concept", "problem": str(error)}, None
            tuned = entry and entry.tuned
            listed.append(facts | ({"tuned": dict(tuned.in_table)} if tuned else {}))
        return sorted(listed, key=lambda summary: summary["id"])

    def condition(self, recipes: Sequence[Recipe], chat: bool) -> Condition | None:
        """Return the recipes' combined condition, or None if there are none. Raises ConditionError."""
        if not recipes:
            return None
        files, entries = zip(*(self._usable(recipe.concept) for recipe in recipes), strict=True)
        try:
            for entry, recipe in zip(entries, recipes, strict=True):
                if entry.tuned is None:  # Only a saved condition is loaded here, and never a table.
                    check_prompt_kind(entry.load(), entry.name, recipe, chat, CHAT_FIX)
            (condition,) = resolve([zip(entries, recipes, strict=True)], chat, build=self._build)
        except UnreadableFolder:
            raise
        except SelfcondError as error:
            raise ConditionError(self._without_paths(error)) from None
        # Another file's stamp is not enough, because a new Parquet file of the same name would replace it.
        if all(file.path.suffix == ".parquet" for file in files):
            if len(self._resolved) >= MAX_CACHED_REQUESTS:
                self._resolved.clear()
            stamps = [(str(file.path), file.stamp) for file in files]
            self._resolved[tuple(recipes), chat] = _Resolved(stamps, weakref.ref(condition))
        return condition

    def recall(self, recipes: tuple[Recipe, ...], chat: bool) -> Condition | None:
        """Return the last result of `condition` if its files are unchanged, or None. This reads no file."""
        if (made := self._resolved.get((recipes, chat))) is None:
            return None
        for path, stamp in made.stamps:
            if _stamp(path) != stamp:
                return None
        return made.condition()

    def saved(self, concept: str) -> Saved:
        """Return the table or the saved condition that has this name, or raise a ConditionError."""
        try:
            return self._usable(concept)[1].load()
        except ConditionError as error:
            raise type(error)(str(error), "concept") from None
        except SelfcondError as error:  # The file has changed since it was checked.
            raise UnusableConcept(self._without_paths(error), "concept") from None

    def check_folder(self) -> None:
        """Log a warning if the folder offers nothing. Listing it also warns of files that share a name."""
        try:
            if not self._paths():
                log.warning(
                    "the folder %s holds no table or condition yet, and its subfolders are not searched; "
                    "a file is served as soon as you add it",
                    self.folder,
                )
        except UnreadableFolder as error:
            log.warning("%s", error)

    def _paths(self) -> dict[str, str]:
        """List the paths by name. A request's name is only used as a key here, never as part of a path."""
        try:
            with os.scandir(self.folder) as listing:
                found = [(*os.path.splitext(entry.name), entry.path) for entry in listing]
        except OSError as error:
            raise UnreadableFolder(f"the folder of tables cannot be read: {error.strerror}") from None
        files = [
            (name, path)
            for wanted in (SUFFIX, ".csv", ".parquet")  # Of files with one name, the last kind wins.
            for name, suffix, path in found
            if suffix.lower() == wanted and not name.startswith(".")
        ]
        self._listed = listed = dict(files)
        hidden = {path: name for name, path in files if listed[name] != path}
        for path in hidden.keys() - self._hidden.keys():
            own, served = (os.path.basename(file) for file in (path, listed[hidden[path]]))
            log.warning("%s is not served, because %s has the same name; rename one of them", own, served)
        self._hidden = hidden
        return listed

    def _usable(self, concept: str) -> tuple[_File, Entry]:
        # Listing a large folder is slow. It is skipped for a known Parquet file, which always wins.
        path = self._listed.get(concept, "")
        file = (path.endswith(".parquet") and _version(path)) or _version(self._paths().get(concept, ""))
        if file is None:
            raise UnknownConcept(f"there is no concept {concept!r}")
        facts, entry = self._summary(file)
        if entry is None:
            raise UnusableConcept(facts["problem"])
        return file, entry

    def _read(self, file: _File) -> Saved:
        try:
            is_condition = file.path.suffix.lower() == SUFFIX or _holds_condition(file.path)
            saved = load_saved(file.path, is_condition, self.any_model)
        except Exception as error:
            if reason := _system_failure(error):
                message = f"the file {file.path.name} cannot be read at the moment: {reason}; try again"
                raise UnreadableFolder(message) from error
            raise
        if isinstance(saved, ControlVector):
            if self._stream is None:
                raise needs_model(saved)
            saved = self._stream.to_condition(saved, self.any_model)
        check_fits(saved, self.target.check)
        return saved

    def _summarise(self, file: _File) -> _Summary:
        name, load = file.path.stem, partial(self._saved, file)
        facts = {"id": name, "object": "concept"}
        try:
            saved = load()
            if isinstance(saved, Condition):
                own = {"object": "condition", "units": len(saved), "positions": saved.positions, "tuned": {}}
                return _Summary(facts | own | {"has_detector": saved.has_detector}, Entry(name, load))
            tuned = TunedK(name, saved.tuned)  # A server never reads the user's cache of k.
        except UnreadableFolder:  # The file may be sound, so this failure must not be cached.
            raise
        except Exception as error:  # One bad file must not stop the others from being served.
            problem = f"the file {file.path.name} cannot be used: {self._without_paths(error)}"
            log.warning("%s", problem)
            return _Summary(facts | {"problem": problem})
        return _Summary(
            facts | {"units": len(saved), "complete": saved.is_complete}, Entry(name, load, tuned)
        )

    def _without_paths(self, error: Exception) -> str:
        return str(error).replace(f"{self.folder}{os.sep}", "")


def _holds_condition(path: Path) -> bool:
    """Like `CONDITION.holds`, but raise if the file cannot be opened, so that it is not read as a table."""
    try:
        return CONDITION.recognises(path)
    except Exception as error:
        if _system_failure(error):
            raise
        return False


def _system_failure(error: BaseException | None) -> str | None:
    """Return why the system refused a read, if it did. Arrow reports damage as an OSError with no errno."""
    while error:
        if isinstance(error, MemoryError):
            return "Out of memory"
        if isinstance(error, OSError) and error.errno:
            return os.strerror(error.errno)
        error = error.__cause__ or error.__context__
    return None


def _version(path: str) -> _File | None:
    return _File(Path(path), stamp) if (stamp := _stamp(path)) else None


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:  # The file was removed after the listing, or is a broken link.
        return None
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamp if stat.S_ISREG(status.st_mode) else None


def _lru_cached(make: Callable[[Any], Any], limit: int, size: Callable[[Any], int]) -> Callable[[Any], Any]:
    """Cache `make`. Threads that ask for the same key wait for one call, and other threads do not wait."""
    return cached(LRUCache(limit, size), condition=threading.Condition())(make)
