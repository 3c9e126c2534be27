"""A folder of tables and saved conditions as it is now, and the conditions that requests make of them."""

import logging
import os
import stat
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from cachetools import LRUCache, cached

from selfcond.catalog.parsing import ConditionError, UnknownConcept, UnreadableFolder, UnusableConcept
from selfcond.catalog.tuned import TunedK
from selfcond.conditions.condition import Condition, combine, load_condition
from selfcond.conditions.recipe import Recipe, Setting
from selfcond.errors import SelfcondError
from selfcond.experts.files import load_experts
from selfcond.experts.table import Experts
from selfcond.io.outputs import CONDITION

Saved = Experts | Condition


def load_saved(path: Path, is_condition: bool, any_model: bool = False) -> Saved:
    saved = load_condition(path) if is_condition else load_experts(path)
    if isinstance(saved, Condition) and not saved.name:
        saved = replace(saved, name=path.stem)
    return saved.any_model() if any_model else saved


def follow(recipe: Recipe, saved: Saved) -> Condition:
    """What the recipe makes of a table, or of a condition: its strength multiplies the saved one."""
    if isinstance(saved, Experts):
        return saved.make(recipe)
    recipe.check_for_saved(saved.name)
    if not (recipe.positions or recipe.skip_first) and recipe.forced_tokens is None:
        return saved.with_strength(recipe.strength)
    if saved.parts:  # each part keeps whatever the recipe does not replace
        return replace(
            combine(*(follow(recipe, part) for part in saved.parts)), name=saved.name, identity=saved.identity
        )
    own = recipe if recipe.positions else saved  # positions that are given replace the saved limits too
    placed = saved.with_positions(
        own.positions,
        forced_tokens=own.forced_tokens if recipe.forced_tokens is None else recipe.forced_tokens,
        skip_first=own.skip_first or recipe.skip_first,
    )
    return placed.with_strength(recipe.strength)


TABLE_BYTES = 1 << 30
CONDITION_BYTES = 1 << 28
MOST_CONDITIONS = 512
MOST_SUMMARIES = 1 << 16
MOST_RECALLED = 1 << 14

log = logging.getLogger(__name__)


class Target(Protocol):
    """All that a catalog knows of the model. `Fit` is one, for a model in this process."""

    def check(self, condition: Condition) -> object:
        """Raise a SelfcondError for a condition that is not for this model."""


class _File(NamedTuple):
    """One version of a file: writing to it, or replacing it, makes another."""

    path: Path
    stamp: tuple[int, ...]


class _Made(NamedTuple):
    stamps: list[tuple[str, tuple[int, ...]]]  # the path and stamp of each file that it was made from
    condition: weakref.ref[Condition]  # weak, so that only the caches with a size limit keep it alive


class _Summary(NamedTuple):
    facts: dict[str, Any]
    tuned: TunedK | None = None  # of a usable table


class Catalog:
    """Conditions by name. Every call sees the folder as it is then, and any thread may call.

    Args:
        folder: holds tables and saved conditions, each named by its file's name without the suffix.
        target: the model that they must fit.
        any_model: accept those that were made on another model with the same layers.

    Example:
        condition = Catalog(Path("experts"), Fit(model)).condition(parse_condition("football"), chat=False)
    """

    def __init__(self, folder: Path, target: Target, any_model: bool = False) -> None:
        self.folder, self.target, self.any_model = folder.expanduser(), target, any_model
        self._listed: dict[str, str] = {}  # what `_entries` last gave
        self._made: dict[tuple[tuple[Recipe, ...], bool], _Made] = {}
        self._saved = _remembered(self._read, TABLE_BYTES, lambda saved: saved.table.nbytes)
        self._summary = _remembered(self._summarise, MOST_SUMMARIES, lambda summary: 1)
        # Equal requests get the same object, and so share a slot in the batch.
        self._condition = _remembered(
            self._build,
            CONDITION_BYTES,
            lambda made: max(12 * len(made) * (1 + 2 * len(made.parts)), CONDITION_BYTES // MOST_CONDITIONS),
        )

    def summaries(self) -> list[dict[str, Any]]:
        """One for each file. That of a file which cannot be used holds its `problem`."""
        listed = []
        for file in filter(None, map(_version, self._entries().values())):
            try:
                facts, tuned = self._summary(file)
            except UnreadableFolder as error:
                facts, tuned = {"id": file.path.stem, "object": "concept", "problem": str(error)}, None
            listed.append(facts | ({"tuned": dict(tuned.in_table)} if tuned else {}))
        return sorted(listed, key=lambda summary: summary["id"])

    def condition(self, recipes: Sequence[Recipe], chat: bool) -> Condition | None:
        """The recipes together, or None for none. `chat` chooses the tuned k. Raises a ConditionError."""
        if not recipes:
            return None
        files = [self._usable(recipe.concept) for recipe in recipes]
        try:
            parts = zip(files, recipes, strict=True)
            condition: Condition = self._condition(
                tuple((file, self._with_k(file, recipe, chat)) for file, recipe in parts)
            )
        except UnreadableFolder:
            raise
        except SelfcondError as error:
            raise ConditionError(self._without_paths(error)) from None
        if all(
            file.path.suffix == ".parquet" for file in files
        ):  # a new Parquet file would replace a CSV one
            if len(self._made) >= MOST_RECALLED:
                self._made.clear()
            stamps = [(str(file.path), file.stamp) for file in files]
            self._made[tuple(recipes), chat] = _Made(stamps, weakref.ref(condition))
        return condition

    def recall(self, recipes: tuple[Recipe, ...], chat: bool) -> Condition | None:
        """What `condition` last gave, if its files are unchanged, and otherwise None. It reads no file."""
        if (made := self._made.get((recipes, chat))) is None:
            return None
        for path, stamp in made.stamps:
            if _stamp(path) != stamp:
                return None
        return made.condition()

    def table(self, concept: str) -> Experts:
        """Raises a ConditionError."""
        try:
            saved = self._saved(self._usable(concept))
        except ConditionError as error:
            raise type(error)(str(error), "concept") from None
        except SelfcondError as error:  # it has changed since it was checked
            raise UnusableConcept(self._without_paths(error), "concept") from None
        if isinstance(saved, Condition):
            raise ConditionError(f"{concept!r} is a saved condition; name a table of experts", "concept")
        return saved

    def _entries(self) -> dict[str, str]:
        """Paths by concept. A request's name is only ever a key of this, never part of a path."""
        try:
            with os.scandir(self.folder) as listing:
                found = [(*os.path.splitext(entry.name), entry.path) for entry in listing]
        except OSError as error:
            raise UnreadableFolder(f"the folder of tables cannot be read: {error.strerror}") from None
        self._listed = listed = {
            name: path
            for wanted in (".csv", ".parquet")  # the later one wins
            for name, suffix, path in found
            if suffix.lower() == wanted and not name.startswith(".")
        }
        return listed

    def _usable(self, concept: str) -> _File:
        # A listing takes time by the folder's size. A Parquet file that is still there has no rival in it.
        path = self._listed.get(concept, "")
        file = (path.endswith(".parquet") and _version(path)) or _version(self._entries().get(concept, ""))
        if file is None:
            raise UnknownConcept(f"there is no concept {concept!r}")
        if problem := self._summary(file).facts.get("problem"):
            raise UnusableConcept(problem)
        return file

    def _with_k(self, file: _File, recipe: Recipe, chat: bool) -> Recipe:
        tuned = self._summary(file).tuned
        if tuned is None:
            recipe.check_for_saved(recipe.concept)
        return replace(recipe, k=tuned.get(Setting(recipe, chat))) if tuned and recipe.lacks_k else recipe

    def _read(self, file: _File) -> Saved:
        try:
            saved = load_saved(file.path, _holds_condition(file.path), self.any_model)
        except Exception as error:
            if reason := _system_failure(error):
                message = f"the file {file.path.name} cannot be read at the moment: {reason}; try again"
                raise UnreadableFolder(message) from error
            raise
        self.target.check(saved if isinstance(saved, Condition) else saved.top(1))
        return saved

    def _summarise(self, file: _File) -> _Summary:
        facts = {"id": file.path.stem, "object": "concept"}
        try:
            saved = self._saved(file)
            if isinstance(saved, Condition):
                own = {"object": "condition", "units": len(saved), "positions": saved.positions, "tuned": {}}
                return _Summary(facts | own)
            tuned = TunedK(file.path.stem, saved.tuned)
        except UnreadableFolder:  # it says nothing about the file, so it must not be remembered
            raise
        except Exception as error:  # whatever is wrong with one file, the others go on
            problem = f"the file {file.path.name} cannot be used: {self._without_paths(error)}"
            log.warning("%s", problem)
            return _Summary(facts | {"problem": problem})
        return _Summary(facts | {"units": len(saved), "complete": saved.is_complete}, tuned)

    def _build(self, parts: tuple[tuple[_File, Recipe], ...]) -> Condition:
        made = [follow(recipe, self._saved(file)) for file, recipe in parts]
        return made[0] if len(made) == 1 else combine(*made)

    def _without_paths(self, error: Exception) -> str:
        return str(error).replace(f"{self.folder}{os.sep}", "")


def _holds_condition(path: Path) -> bool:
    """A file that could not be opened must not pass for a table, as it would with `CONDITION.holds`."""
    try:
        return CONDITION.recognises(path)
    except Exception as error:
        if _system_failure(error):
            raise
        return False


def _system_failure(error: BaseException | None) -> str | None:
    """The reason, if the system refused a read. Arrow reports damage as an OSError with no number."""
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
    except OSError:  # removed since the listing, or a link to nothing
        return None
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamp if stat.S_ISREG(status.st_mode) else None


def _remembered(make: Callable[[Any], Any], room: int, size: Callable[[Any], int]) -> Callable[[Any], Any]:
    """Callers that want the same thing wait for one call; the others do not wait."""
    return cached(LRUCache(room, size), condition=threading.Condition())(make)
