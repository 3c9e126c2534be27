"""`selfcond experts`: load concepts and a model, find the experts and save their tables."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from selfcond.concepts import Concept, ConceptSet
from selfcond.concepts.sources import PAIR_HINT
from selfcond.errors import SelfcondError, check_whole
from selfcond.io.files import check_writable
from selfcond.io.outputs import EXPERTS
from selfcond.io.reading import PathLike
from selfcond.model.checkpoint import Checkpoint

if TYPE_CHECKING:
    from selfcond.experts.table import Experts

_PREVIEW_ROWS = 10


class Finder(Protocol):
    """Finds experts outside this process, as `selfcond.Cluster` does."""

    def find(self, checkpoint: Checkpoint, concepts: Sequence[Concept], **settings: Any) -> Iterator[Experts]:
        """Yield each concept's table. `settings` are the keyword arguments of `find_all_experts`."""


@dataclass(frozen=True)
class SavedTable:
    """A table that `write_experts` saved."""

    concept: str
    path: Path
    best: list[dict[str, Any]]  # These are its first rows, since many whole tables would not fit in memory.


def write_experts(
    checkpoint: Checkpoint,
    concepts: ConceptSet | PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    top: int | None = None,
    cluster: Finder | None = None,
    **responses: Any,
) -> list[SavedTable]:
    """Find each concept's experts and save them, as `selfcond experts` does.

    Only an earlier table is replaced, and its tuned k stays if it still selects the same units.

    Args:
        checkpoint: The model.
        concepts: Files, folders and bundled names. A `ConceptSet` can also name columns and skip bad ones.
        out: A .parquet or .csv file for one concept, or a folder for NAME.parquet of each.
        top: Keep only this many units of each table.
        cluster: Where to do the work, if not in this process.
        responses: `sites`, `pool`, `store`, `truncate` and `progress`, as for `find_experts`.

    Example:
        write_experts(Checkpoint("openai-community/gpt2"), ["woman", "man"], "experts", top=1000)
    """
    if top is not None:
        check_whole("top", top, 1)
    given, out = ConceptSet.of(concepts), Path(out).expanduser()
    to_file = _is_one_file(out, given)

    def target(name: str) -> Path:
        return out if to_file else out / f"{name}.parquet"

    def check(concept: Concept, source: str) -> None:
        EXPERTS.check(target(concept.name), [source])

    loaded = given.load(check)
    settings = responses | {"top": top, "on_error": given.skip}
    if cluster:
        found = cluster.find(checkpoint, loaded, **settings)
    else:
        found = _find_locally(checkpoint, loaded, out, to_file, settings)

    from selfcond.experts.files import update_experts

    saved, by_name = [], {concept.name: concept for concept in loaded}
    for experts in found:
        try:
            update_experts(experts, path := target(experts.concept))
            saved.append(SavedTable(experts.concept, path, experts.table.slice(0, _PREVIEW_ROWS).to_pylist()))
        except SelfcondError as error:  # For example, another file has appeared at that path.
            given.skip(by_name[experts.concept], error)
    return saved


def _find_locally(
    checkpoint: Checkpoint, concepts: list[Concept], out: Path, to_file: bool, settings: dict[str, Any]
) -> Iterator[Experts]:
    """Load the model, check that the tables will fit on the disk, and find the experts."""
    from selfcond.experts.finding import count_units, find_all_experts
    from selfcond.experts.formats import table_bytes

    model, tokenizer = checkpoint.load()
    rows = min(count_units(model, settings.get("sites")), settings["top"] or sys.maxsize) * len(concepts)
    check_writable(out, table_bytes(rows, out), folder=not to_file)
    return find_all_experts(model, tokenizer, concepts, **settings)


def _is_one_file(out: Path, given: ConceptSet) -> bool:
    """Return whether `out` names one table and not a folder. Refuse an `out` that cannot be used."""
    count = len(given.sources)
    is_table = out.suffix.lower() in EXPERTS.suffixes and not out.is_dir()
    if is_table and count > 1:
        pair = f" ({PAIR_HINT})" if count == 2 else ""
        raise SelfcondError(
            f"{count} concepts cannot be saved in the one file {out}; give a folder as --out{pair}"
        )
    if count == 1 and out.suffix and not is_table and not out.is_dir():
        raise SelfcondError(f"cannot write a table as {out.suffix}; end --out in .parquet or .csv")
    if out.is_dir() and out.resolve() in {Path(one).expanduser().resolve() for one in given.given}:
        raise SelfcondError(
            f"tables in {out} would be mistaken for concepts when that folder is read; choose another --out"
        )
    check_writable(out, folder=not is_table)
    return is_table
