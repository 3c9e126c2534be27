"""The folder of tables as it is now, and the conditions made from them. Any thread may call it."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import LRUCache, cached

from selfcond.conditions.condition import Condition, combine
from selfcond.conditions.fit import Fit
from selfcond.errors import SelfcondError
from selfcond.experts.files import load_experts
from selfcond.experts.table import Experts
from selfcond.serve.errors import ApiError
from selfcond.serve.protocol import ConditionSpec
from selfcond.tuning.setting import Setting

TABLE_BYTES = 1 << 30
CONDITION_BYTES = 1 << 28
MOST_CONDITIONS = 512
MOST_SUMMARIES = 1 << 16

log = logging.getLogger(__name__)


class _File(NamedTuple):
    """One version of a table's file: writing to it, or replacing it, makes another."""

    path: Path
    stamp: tuple[int, ...]


class Catalog:
    def __init__(self, folder: Path, fit: Fit, any_model: bool = False) -> None:
        self.folder, self.fit, self.any_model = folder, fit, any_model
        self._table = _remembered(self._read, TABLE_BYTES, lambda experts: experts.table.nbytes)
        self._summary = _remembered(self._summarise, MOST_SUMMARIES, lambda summary: 1)
        # Equal requests get the same object, and so share a slot in the batch.
        self._condition = _remembered(
            self._build, CONDITION_BYTES, lambda made: max(12 * len(made), CONDITION_BYTES // MOST_CONDITIONS)
        )

    def summaries(self) -> list[dict[str, Any]]:
        """One for each table. That of a table which cannot be used holds its `problem`."""
        files = filter(None, map(_version, self._entries().values()))
        return sorted(map(self._summary, files), key=lambda summary: summary["id"])

    def condition(self, specs: Sequence[ConditionSpec], chat: bool) -> Condition | None:
        if not specs:
            return None
        entries, parts = self._entries(), []
        try:
            for spec in specs:
                file = self._usable(entries, spec.concept)
                if spec.k is None and spec.kind != "aura":
                    spec = spec.model_copy(update={"k": self._tuned_k(file, spec, chat)})
                parts.append((file, spec))
            return self._condition(tuple(parts))
        except SelfcondError as error:
            raise ApiError(400, self._without_paths(error), "condition") from None

    def _entries(self) -> dict[str, os.DirEntry[str]]:
        """By concept. A request's name is only ever a key of this, never part of a path."""
        try:
            with os.scandir(self.folder) as listing:
                found = [(*os.path.splitext(entry.name), entry) for entry in listing]
        except OSError as error:
            raise ApiError(503, f"the folder of tables cannot be read: {error.strerror}") from None
        return {
            name: entry
            for wanted in (".csv", ".parquet")  # the later one wins
            for name, suffix, entry in found
            if suffix.lower() == wanted and not name.startswith(".")
        }

    def _usable(self, entries: dict[str, os.DirEntry[str]], concept: str) -> _File:
        file = _version(entries[concept]) if concept in entries else None
        if file is None:
            message = f"there is no concept {concept!r}; /v1/concepts lists them"
            raise ApiError(400, message, "condition", "concept_not_found")
        if problem := self._summary(file).get("problem"):
            raise ApiError(400, problem, "condition", "concept_unusable")
        return file

    def _tuned_k(self, file: _File, spec: ConditionSpec, chat: bool) -> int:
        setting = Setting(chat, spec.kind, spec.value, spec.strength, spec.positions)
        if (k := self._summary(file)["tuned"].get(setting.key)) is not None:
            return k
        self._build(((file, spec.model_copy(update={"k": 0})),))  # a mistake in another field comes first
        mend = "give k" if setting.is_control else f"give k, or run `{setting.command}` on its table"
        raise SelfcondError(f"{spec.concept} has no tuned k for {setting.key}; {mend}")

    def _read(self, file: _File) -> Experts:
        experts = load_experts(file.path)
        experts = experts.any_model() if self.any_model else experts
        self.fit.check(experts.top(1))
        return experts

    def _summarise(self, file: _File) -> dict[str, Any]:
        summary = {"id": file.path.stem, "object": "concept"}
        try:
            experts = self._table(file)
            tuned = {mode: int(k) for mode, k in experts.tuned.items()}
        except Exception as error:  # whatever is wrong with one file, the others go on
            problem = f"the table {file.path.name} cannot be used: {self._without_paths(error)}"
            log.warning("%s", problem)
            return summary | {"problem": problem}
        return summary | {"units": len(experts), "complete": experts.is_complete, "tuned": tuned}

    def _build(self, parts: tuple[tuple[_File, ConditionSpec], ...]) -> Condition:
        made = [self._table(file).condition(**spec.model_dump(exclude={"concept"})) for file, spec in parts]
        return made[0] if len(made) == 1 else combine(*made)

    def _without_paths(self, error: Exception) -> str:
        return str(error).replace(f"{self.folder}{os.sep}", "")


def _version(entry: os.DirEntry[str]) -> _File | None:
    try:
        status = entry.stat()
    except OSError:  # removed since the listing, or a link to nothing
        return None
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _File(Path(entry.path), stamp) if entry.is_file() else None


def _remembered(make: Callable[[Any], Any], room: int, size: Callable[[Any], int]) -> Callable[[Any], Any]:
    """Callers that want the same thing wait for one call; the others do not wait."""
    return cached(LRUCache(room, size), condition=threading.Condition())(make)
