"""The concepts, tables or saved conditions that a command is given. Importing this needs no torch."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from selfcond.concepts import DEFAULT_COLUMNS, Columns, Concept, load_concept
from selfcond.conditions.recipe import Recipe
from selfcond.errors import SelfcondError
from selfcond.io.outputs import CONDITION, EXPERTS
from selfcond.io.reading import PathLike

if TYPE_CHECKING:
    import torch

    from selfcond.catalog.resolving import Entry, Saved
    from selfcond.io.gguf_files import ControlVector
    from selfcond.model.anatomy import Tokenizer


@dataclass(frozen=True)
class Sources:
    """The files that a command makes its conditions from. Give exactly one of the first three lists.

    Args:
        concepts: Anything that `load_concept` takes. The command finds their experts first.
        experts: Files that hold tables of experts.
        conditions: Files that hold saved conditions or control vectors.
        any_model: Accept files that were made on another model with the same layers.
        columns: The columns to read, if a concept is a table.
        finding: Keyword arguments for `find_experts`, such as `sites`, `pool` and `store`.

    Example:
        selfcond.Sources(experts=["experts/football.parquet"])
    """

    concepts: Sequence[PathLike] = ()
    experts: Sequence[PathLike] = ()
    conditions: Sequence[PathLike] = ()
    any_model: bool = False
    columns: Columns = DEFAULT_COLUMNS
    finding: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        given = [files for files in (self.concepts, self.experts, self.conditions) if files]
        if len(given) != 1 or isinstance(given[0], str | os.PathLike):
            raise SelfcondError(
                "give one list, which holds either concepts, tables of experts or saved conditions"
            )

    @property
    def given(self) -> Sequence[PathLike]:
        return self.concepts or self.experts or self.conditions

    @property
    def sites(self) -> str | Sequence[str] | None:
        return self.finding.get("sites")

    @property
    def pool(self) -> str:
        return str(self.finding.get("pool", "max"))

    def read(self, recipe: Recipe) -> list[Concept] | list[Saved | ControlVector]:
        """Read the files, and refuse options that do not apply to them. This needs no model."""
        if self.concepts:
            return read_concepts(self.concepts, self.columns)
        paths = [Path(path).expanduser() for path in self.given]
        self._check_options()
        for path in paths:
            self._check_kind(path)
            if self.conditions:
                recipe.check_for_saved(str(path))

        from selfcond.catalog.resolving import load_saved

        loaded = [load_saved(path, bool(self.conditions), self.any_model) for path in paths]
        if self.pool != "max" and any(getattr(saved, "pool", None) != self.pool for saved in loaded):
            raise SelfcondError(
                f"the file is not a table made with --pool {self.pool}; give --concept, or leave --pool out"
            )
        return loaded

    def _check_options(self) -> None:
        if self.sites:
            raise SelfcondError(
                "--sites applies only when experts are found; give --concept, or pass --sites to `selfcond "
                "experts`"
            )
        if self.columns != DEFAULT_COLUMNS:
            raise SelfcondError(
                "the options for columns and labels apply only when a concept is read; give --concept, or "
                "leave those options out"
            )

    def _check_kind(self, path: Path) -> None:
        if self.experts and CONDITION.holds(path):
            raise SelfcondError(
                f"{path} is a saved condition, not a table of experts; give a table, or pass this file to "
                "generate, score or export as --condition"
            )
        if self.conditions and path.is_file() and (path.suffix.lower() == ".csv" or EXPERTS.holds(path)):
            raise SelfcondError(
                f"{path} is a table, not a saved condition; pass a table of experts as --experts"
            )


def source_entries(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    sources: Sources,
    read: Sequence[Concept | Saved | ControlVector],
) -> list[Entry]:
    """Return an entry for each item that `sources.read` gave. Its k may come from the user's cache."""
    from selfcond.catalog.resolving import Entry, check_fits, on_model
    from selfcond.catalog.tuned import CachedK
    from selfcond.conditions.checker import ConditionChecker
    from selfcond.experts.table import Experts
    from selfcond.model.anatomy import unwrap
    from selfcond.model.sites import select_sites

    checker = ConditionChecker(unwrap(model))

    @cache
    def tables() -> list[Experts]:
        """One pass through the model finds the experts of all the concepts."""
        from selfcond.experts.finding import find_all_experts

        return list(find_all_experts(model, tokenizer, cast(list[Concept], read), **sources.finding))

    def entry(index: int, source: Concept | Saved | ControlVector) -> Entry:
        if isinstance(source, Concept):
            sites = select_sites(list(checker.layout.sites.values()), sources.sites)
            tuned = CachedK.of_concept(checker.identity, source, [site.name for site in sites], sources.pool)
            return Entry(source.name, lambda: tables()[index], tuned, sum(site.width for site in sites))
        saved = on_model(source, model, sources.any_model)
        check_fits(saved, checker.check)
        if isinstance(saved, Experts):
            return Entry(saved.concept, lambda: saved, CachedK.of_table(checker.identity, saved))
        return Entry(saved.name, lambda: saved)

    return [entry(index, source) for index, source in enumerate(read)]


def read_concepts(sources: Sequence[PathLike], columns: Columns) -> list[Concept]:
    return [
        load_concept(
            source, text_column=columns.text, label_column=columns.label, positive_label=columns.positive
        )
        for source in sources
    ]
