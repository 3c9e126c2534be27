"""Saving a table over an earlier one without losing what was added to that one since."""

import warnings
from dataclasses import replace
from pathlib import Path

from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.experts.files import load_experts
from selfcond.experts.table import Experts

RECORD = ("concept", "group", "identity", "ranked", "pool")


def update_experts(experts: Experts, path: Path) -> None:
    """A file that holds this table is left alone. Otherwise, a tuned k stays if it means the same units."""
    old = _earlier(path)
    if old is None:
        experts.save(path)
        return
    if old.table.equals(experts.table) and all(getattr(old, n) == getattr(experts, n) for n in RECORD):
        return
    comparable = (old.identity, old.pool) == (experts.identity, experts.pool)
    kept = {key: k for key, k in old.tuned.items() if comparable and _best(old, k) == _best(experts, k)}
    replace(experts, tuned=kept).save(path)
    if lost := [f"{k} for {key}" for key, k in old.tuned.items() if key not in kept]:
        message = f"the experts in {path} changed, so its tuned k ({'; '.join(lost)}) is gone; tune it again"
        warnings.warn(message, SelfcondWarning, stacklevel=2)


def _earlier(path: Path) -> Experts | None:
    try:
        with warnings.catch_warnings(action="ignore", category=SelfcondWarning):
            return load_experts(path)
    except SelfcondError:  # absent, or not a table
        return None


def _best(experts: Experts, k: int) -> set[tuple[str, int]]:
    rows = experts.table.slice(0, k)
    return set(zip(rows["layer"].to_pylist(), rows["unit"].to_pylist(), strict=True))
