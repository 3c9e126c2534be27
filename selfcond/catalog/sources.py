"""What a command is told to force: concepts, tables or saved conditions. Naming them needs no torch."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcond.concepts import DEFAULT_COLUMNS, Columns, Concept, load_concept
from selfcond.conditions.recipe import Recipe
from selfcond.errors import SelfcondError
from selfcond.io.outputs import CONDITION, EXPERTS
from selfcond.io.reading import PathLike

if TYPE_CHECKING:
    from selfcond.catalog.catalog import Saved


@dataclass(frozen=True)
class Sources:
    """Where conditions come from. Give one of the first three.

    Args:
        concepts: anything that `load_concept` takes. Their experts are found first.
        experts: files of tables.
        conditions: files of saved conditions.
        any_model: accept files that were made on another model with the same layers.
        columns: how to read a concept that is a table.
        finding: keyword arguments for `find_experts`, such as `sites`, `pool` and `store`.

    Example:
        Sources(experts=["football.parquet"])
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
            raise SelfcondError("give one list: of concepts, of tables of experts, or of saved conditions")

    @property
    def given(self) -> Sequence[PathLike]:
        return self.concepts or self.experts or self.conditions

    @property
    def sites(self) -> str | Sequence[str] | None:
        return self.finding.get("sites")

    @property
    def pool(self) -> str:
        return str(self.finding.get("pool", "max"))

    def read(self, recipe: Recipe) -> list[Concept] | list[Saved]:
        """Read them, and refuse options that do not apply to them. It needs no model."""
        if self.concepts:
            return read_concepts(self.concepts, self.columns)
        paths = [Path(path).expanduser() for path in self.given]
        self._check_options()
        for path in paths:
            self._check_kind(path)
            if self.conditions:
                recipe.check_for_saved(str(path))

        from selfcond.catalog.catalog import load_saved

        loaded = [load_saved(path, bool(self.conditions), self.any_model) for path in paths]
        if self.pool != "max" and any(getattr(saved, "pool", None) != self.pool for saved in loaded):
            raise SelfcondError(
                f"the file is no table made with --pool {self.pool}; give --concept, or leave it out"
            )
        return loaded

    def _check_options(self) -> None:
        if self.sites:
            raise SelfcondError(
                "--sites applies when experts are found; give --concept, or pass it to `selfcond experts`"
            )
        if self.columns != DEFAULT_COLUMNS:
            raise SelfcondError(
                "columns and labels apply when a concept is read; give --concept, or no columns"
            )

    def _check_kind(self, path: Path) -> None:
        if self.experts and CONDITION.holds(path):
            raise SelfcondError(
                f"{path} is a saved condition, not a table of experts; give a table, or pass this file to "
                "generate or export as --condition"
            )
        if self.conditions and path.is_file() and (path.suffix.lower() == ".csv" or EXPERTS.holds(path)):
            raise SelfcondError(
                f"{path} is a table, not a saved condition; pass a table of experts as --experts"
            )


def read_concepts(sources: Sequence[PathLike], columns: Columns) -> list[Concept]:
    return [
        load_concept(
            source, text_column=columns.text, label_column=columns.label, positive_label=columns.positive
        )
        for source in sources
    ]
