"""The table of experts, and the conditions that can be made from it."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from selfcond.conditions.condition import Condition, number_layers
from selfcond.conditions.extent import Extent
from selfcond.conditions.recipe import Recipe, Setting
from selfcond.errors import SelfcondError
from selfcond.experts.formats import write_table
from selfcond.io import markup
from selfcond.model.identity import Identity

_SHOWN_ROWS, _MAX_TICKS = 10, 24
_HEAD_ROWS = 1 << 14  # `top` with a k up to this reads only this many rows.


PASSAGE_TOKENS = 24  # A table scores passages of this length, unless its concept's sentences were longer.


@dataclass(frozen=True, eq=False, repr=False)
class Experts:
    """A model's units for one concept, best first.

    Args:
        table: A row for each unit: layer, unit, ap, auroc, on_mean, on_p50, on_p90 and off_mean.
        concept: The concept's name.
        group: The concept's group.
        identity: The model that was ranked; ml-selfcond's tables name none.
        ranked: How many units were ranked; the table may hold only the best.
        non_finite: How many were left out for NaN or inf responses.
        pool: How a response was taken over a sentence's tokens.
        skipped: The layers whose units could not be recorded.
        tuned: The k recorded for each setting, such as "completion" or "chat".
        longest: The number of tokens that few of the concept's sentences exceed, if that is over 24.

    Example:
        experts = selfcond.load_experts("experts/football.parquet")  # or from find_experts
        condition = experts.top(30)
    """

    table: pa.Table
    concept: str
    group: str = ""
    identity: Identity | None = None
    ranked: int | None = None
    non_finite: int = 0
    pool: str = "max"
    skipped: tuple[str, ...] = ()
    tuned: Mapping[str, int] = field(default_factory=dict)
    longest: int | None = None

    def __len__(self) -> int:
        return self.table.num_rows

    def __repr__(self) -> str:
        model = f" of {self.identity.name}" if self.identity else ""
        return f"Experts({self.concept!r}, {len(self):,} units{model})"

    def _repr_html_(self) -> str:
        return _table_html(repr(self), self.table)

    @property
    def is_complete(self) -> bool:
        return len(self) == self.ranked

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table to `path`, a .parquet or .csv file, such as "experts/football.parquet"."""
        metadata = {
            "concept": self.concept,
            "group": self.group,
            "identity": self.identity and asdict(self.identity),
            "rows": len(self),
            "ranked": self.ranked,
            "non_finite": self.non_finite,
            "pool": self.pool,
            "skipped": self.skipped,
            "tuned": dict(self.tuned),
        }
        if self.longest:
            metadata["longest"] = self.longest
        write_table(Path(path).expanduser(), self.table, metadata)

    def any_model(self) -> "Experts":
        """Return the same table for use on any model with the same layers, such as a fine-tune.

        Example:
            selfcond.generate(fine_tune, tokenizer, "Once", experts.any_model().top(30))
        """
        return replace(self, identity=self.identity and replace(self.identity, signs=""))

    def tuned_k(self, chat: bool = False) -> int:
        """Return the k that `selfcond tune` recorded in this table for `top`.

        Args:
            chat: Return the k for chat prompts instead of the k for plain prompts.

        Example:
            condition = experts.top(experts.tuned_k())
        """
        setting = Setting(chat=chat)
        if setting.key not in self.tuned:
            raise setting.untuned(self.concept)
        return self.tuned[setting.key]

    def top(
        self, k: int, value: str | None = None, *, strength: float = 1.0, positions: str | None = None
    ) -> Condition:
        """Return the condition that overwrites the best units, which the paper calls do(c, k).

        Args:
            k: The number of units. With 0, the model is unchanged.
            value: The column whose values are forced. The default is "on_mean", the mean on positives.
            strength: Interpolates between a unit's own output (0) and that value (1).
            positions: "all", "reply" or "prompt"; by default "reply" for a chat prompt, and else "all".

        Example:
            selfcond.generate(model, tokenizer, "Once upon a time", experts.top(30))
        """
        return self.condition("top", k, value, strength=strength, positions=positions)

    def bottom(self, k: int, value: str | None = None) -> Condition:
        """A control: overwrite the `k` worst units with the column `value`, as in `experts.bottom(30)`."""
        return self.condition("bottom", k, value)

    def random(self, k: int, value: str | None = None, *, seed: int = 0) -> Condition:
        """A control: overwrite `k` random units with `value`, as in `experts.random(30, seed=1)`."""
        return self.condition("random", k, value, seed=seed)

    def det0(self, k: int) -> Condition:
        """Suppress the concept: zero the `k` units with the highest AUROC, as in `experts.det0(100)`."""
        return self.condition("det0", k)

    def aura(self) -> Condition:
        """Suppress the concept with AURA, as in `experts.aura()`.

        Every unit with an AUROC above 0.5 is scaled down, and a unit with an AUROC of 1 is zeroed.
        """
        return self.condition("aura")

    def condition(
        self,
        kind: str = "top",
        k: int | None = None,
        value: str | None = None,
        *,
        strength: float = 1.0,
        positions: str | None = None,
        seed: int = 0,
    ) -> Condition:
        """Return any of the conditions above by its name. The arguments are those of `selfcond.Recipe`.

        Example:
            condition = experts.condition("det0", 100, strength=0.5)
        """
        return self.make(Recipe(self.concept, kind, k, value, strength, positions, seed))

    def make(self, recipe: Recipe) -> Condition:
        """Return the condition that `recipe` describes, as in `experts.make(Recipe(k=30))`. It needs a k."""
        if recipe.lacks_k:
            raise SelfcondError("k is None; give a whole number of 0 or more, such as experts.tuned_k()")
        if recipe.kind != "top" and not self.is_complete:
            raise SelfcondError(
                f"{recipe.kind} needs every unit, and the table for {self.concept} was cut to {len(self):,} "
                "units; find the experts again without --top"
            )
        source = self._head if recipe.kind == "top" and (recipe.k or 0) <= _HEAD_ROWS < len(self) else self
        condition = (self._aura if recipe.kind == "aura" else source._overwriting(recipe)).with_positions(
            recipe.positions, forced_tokens=recipe.forced_tokens, skip_first=recipe.skip_first
        )
        if self.identity is None:  # The table names no model, so all its rows are checked against the model.
            condition = replace(condition, extents=(replace(self.extent, needs_all=recipe.kind != "top"),))
        return condition.with_strength(recipe.strength)

    def _overwriting(self, recipe: Recipe) -> Condition:
        rows = self._select_rows(recipe)
        zeros = np.zeros(len(rows))
        shift = self._column(recipe.value or self._default_value)[rows] if recipe.forces_value else zeros
        return self._condition_on(rows, zeros, shift)

    @cached_property
    def _aura(self) -> Condition:
        rows = np.flatnonzero(self._column("auroc") > 0.5)
        return self._condition_on(rows, 2 - 2 * self._column("auroc")[rows], np.zeros(len(rows)))

    def _condition_on(self, rows: np.ndarray, scale: np.ndarray, shift: np.ndarray) -> Condition:
        names, site, units = self._locations
        entries = site[rows], units[rows], scale.astype(np.float32), shift.astype(np.float32)
        return Condition.from_numbered(names, *entries, name=self.concept, identity=self.identity)

    @cached_property
    def _head(self) -> "Experts":
        return replace(self, table=self.table.slice(0, _HEAD_ROWS))

    @cached_property
    def extent(self) -> Extent:
        return Extent.of(*self._locations)

    @cached_property
    def _locations(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The layer names, each row's index among those names, and each row's unit.

        They are kept in NumPy because each call into Arrow releases the GIL, which is slow in a busy server.
        """
        return *number_layers(self.table["layer"]), self.table["unit"].cast(pa.int32()).to_numpy()

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        return {}

    @property
    def _default_value(self) -> str:
        return "on_mean" if "on_mean" in self.table.column_names else "on_p50"

    def _select_rows(self, recipe: Recipe) -> np.ndarray:
        kind, k = recipe.kind, recipe.k or 0
        if k > len(self):
            raise SelfcondError(
                f"k is {k:,}, but the table for {self.concept} holds {len(self):,} units; give a smaller k"
            )
        if kind == "random":
            return np.random.default_rng(recipe.seed).permutation(len(self))[:k]
        if kind == "det0":
            auroc = self._column("auroc")
            rows = np.flatnonzero(auroc >= np.partition(auroc, -max(k, 1))[-max(k, 1)])  # Ties are included.
            return rows[np.argsort(-auroc[rows], kind="stable")[:k]]
        return np.arange(k) if kind == "top" else np.arange(len(self) - k, len(self))

    def _column(self, name: str) -> np.ndarray:
        if name not in self.table.column_names:
            raise SelfcondError(
                f"the table for {self.concept} has no column {name}; use on_p50, or find the experts again"
            )
        if name not in self._columns:
            self._columns[name] = self.table[name].to_numpy()
        return self._columns[name]


def _table_html(title: str, table: pa.Table) -> str:
    """Return HTML that shows the best rows, and a chart of each layer's best AP in block order."""
    if not len(table):
        return markup.figure(markup.paragraph(title))
    # Arrow's threads must not hold NumPy's memory, since releasing it while Python exits aborts.
    peaks = (
        table.select(["layer", "ap"])
        .group_by("layer", use_threads=False)
        .aggregate([("ap", "max")])
        .to_pydict()
    )
    best = dict(
        sorted(zip(peaks["layer"], peaks["ap_max"], strict=True), key=lambda p: (_block_number(p[0]), p[0]))
    )
    blocks = list(map(_block_number, best))
    distinct = sorted(set(blocks))
    marked = {blocks.index(block) for block in distinct[:: -(-len(distinct) // _MAX_TICKS)]}
    return markup.figure(
        markup.paragraph(title),
        markup.records(table.slice(0, _SHOWN_ROWS).to_pylist()),
        markup.paragraph("The best AP in each layer, by block:"),
        markup.bars(best, [str(block) if i in marked else "" for i, block in enumerate(blocks)]),
    )


def _block_number(layer: str) -> int:
    found = re.search(r"(?:^|\.)(\d{1,9})(?:\.|$)", layer)
    return int(found[1]) if found else 0
