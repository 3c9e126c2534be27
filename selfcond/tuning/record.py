"""Keeping a tuned k: inside its table of experts, or in the cache where there is no table to hold it."""

import os
import warnings
from pathlib import Path

from selfcond.catalog.tuned import CachedK
from selfcond.concepts import Concept
from selfcond.conditions.recipe import Setting
from selfcond.errors import SelfcondWarning, check_whole
from selfcond.experts.files import load_experts
from selfcond.experts.formats import write_tuned
from selfcond.experts.table import Experts


def record_in_table(path: str | os.PathLike[str], setting: Setting, k: int) -> bool:
    """Record a tuned k in a table's file. All else in the file is kept, even columns that a user added.

    Args:
        path: The table's file.
        setting: The setting that k was tuned for.
        k: The number of units.

    Returns:
        Whether k was recorded. A file that is read-only, or that selfcond did not write, is left unchanged.

    Example:
        record_in_table("experts/football.parquet", tuning.setting, tuning.k)
    """
    check_whole("k", k, 1)
    return write_tuned(Path(path).expanduser(), setting.key, int(k))


def record_k(tuned: CachedK, source: Concept | Experts, path: Path, setting: Setting, k: int) -> Path | None:
    """Keep k where `tuned` will find it, and return that file, if any. `source` was read from `path`."""
    # A table takes only a k found on the model that it names, and only if it was not replaced meanwhile.
    if isinstance(source, Experts) and source.identity and source.identity.signs:
        unchanged = path.is_file() and load_experts(path).table == source.table
        if unchanged and record_in_table(path, setting, k):
            return path
    if (own := tuned.in_table.get(setting.key)) is not None:
        message = (
            f"k = {k} is not recorded, since {path} already holds k = {own} and this run cannot replace it; "
            f"give -k {k}, or tune a writable table that was found on this model"
        )
        warnings.warn(message, SelfcondWarning, stacklevel=2)
        return None
    return tuned.keep(setting, k)
