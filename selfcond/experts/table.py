"""The table of experts, and the conditions that can be made from it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from selfcond.conditions.condition import Condition, number_layers
from selfcond.errors import SelfcondError, check_choice, check_whole
from selfcond.model.identity import Identity

VALUES = ("on_mean", "on_p50", "on_p90", "off_mean")
KINDS = ("top", "bottom", "random", "det0", "aura")


@dataclass(frozen=True, eq=False, repr=False)
class Experts:
    """A model's units for one concept, best first."""

    table: pa.Table  # layer, unit, ap, auroc, on_mean, on_p50, on_p90, off_mean
    concept: str
    group: str = ""
    identity: Identity | None = None  # ml-selfcond's tables have none
    ranked: int | None = None  # how many units were ranked; the table may hold only the best
    non_finite: int = 0  # units left out for NaN or inf responses
    pool: str = "max"
    skipped: tuple[str, ...] = ()  # layers that could not be reached
    tuned: Mapping[str, int] = field(default_factory=dict)  # "completion" or "chat" -> k

    def __len__(self) -> int:
        return self.table.num_rows

    def __repr__(self) -> str:
        model = f" of {self.identity.name}" if self.identity else ""
        return f"Experts({self.concept!r}, {len(self):,} units{model})"

    @property
    def is_complete(self) -> bool:
        return len(self) == self.ranked

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .parquet or .csv file."""
        from selfcond.experts.files import save_experts

        save_experts(self, path)

    def any_model(self) -> "Experts":
        """The same table for any model with the same layers, such as a fine-tune."""
        return replace(self, identity=self.identity and replace(self.identity, signs=""))

    def tuned_k(self, chat: bool = False) -> int:
        mode = "chat" if chat else "completion"
        if mode not in self.tuned:
            command = "selfcond tune --chat" if chat else "selfcond tune"
            raise SelfcondError(f"{self.concept} has no tuned k for {mode}; give k, or run `{command}` first")
        return self.tuned[mode]

    def top(
        self, k: int, value: str | None = None, *, strength: float = 1.0, positions: str | None = None
    ) -> Condition:
        """do(c, k): overwrite the k best units with `value`, by default their mean response to positives."""
        return self.condition("top", k, value, strength=strength, positions=positions)

    def bottom(self, k: int, value: str | None = None) -> Condition:
        """A control: overwrite the k worst units."""
        return self.condition("bottom", k, value)

    def random(self, k: int, value: str | None = None, *, seed: int = 0) -> Condition:
        """A control: overwrite k units drawn at random."""
        return self.condition("random", k, value, seed=seed)

    def det0(self, k: int) -> Condition:
        """Suppress the concept: zero the k units with the highest AUROC."""
        return self.condition("det0", k)

    def aura(self) -> Condition:
        """Suppress the concept: damp every unit with AUROC above 0.5, to nothing at AUROC 1."""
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
        """Any of the above by name, at any strength and positions."""
        check_choice("kind of condition", kind, KINDS)
        if kind != "top" and not self.is_complete:
            raise SelfcondError(
                f"{kind} needs every unit, and the table for {self.concept} was cut to {len(self):,}; "
                "find the experts again without --top"
            )
        if kind == "aura":
            if k is not None:
                raise SelfcondError("aura takes no k, since it damps every unit above chance; leave k out")
            rows = np.flatnonzero(self._column("auroc") > 0.5)
            scale, shift = 2 - 2 * self._column("auroc")[rows], np.zeros(len(rows))
        else:
            rows = self._choose(kind, k, seed)
            scale = np.zeros(len(rows))
            shift = scale if kind == "det0" else self._column(value or self._default_value)[rows]
        if value is not None:
            check_choice("value", value, VALUES)
            if kind in ("det0", "aura"):
                raise SelfcondError(f"{kind} suppresses units and forces no value; leave the value out")
        names, site, units = self._places
        entries = site[rows], units[rows], scale.astype(np.float32), shift.astype(np.float32)
        condition = Condition.from_numbered(
            names, *entries, name=self.concept, identity=self.identity, positions=positions
        )
        return condition.with_strength(strength)

    @cached_property
    def _places(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """(layer names, each row's index among them, its unit).

        Kept in NumPy because each call into Arrow hands over the GIL, which is slow in a busy server.
        """
        return *number_layers(self.table["layer"]), self.table["unit"].cast(pa.int32()).to_numpy()

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        return {}

    @property
    def _default_value(self) -> str:
        return "on_mean" if "on_mean" in self.table.column_names else "on_p50"

    def _choose(self, kind: str, k: int | None, seed: int) -> np.ndarray:
        check_whole("k", k, 0)
        assert k is not None
        if k > len(self):
            raise SelfcondError(
                f"k is {k:,}, but the table for {self.concept} holds {len(self):,} units; give a smaller k"
            )
        if kind == "random":
            check_whole("seed", seed, 0)
            return np.random.default_rng(seed).permutation(len(self))[:k]
        if kind == "det0":
            return np.argsort(-self._column("auroc"), kind="stable")[:k]
        return np.arange(k) if kind == "top" else np.arange(len(self) - k, len(self))

    def _column(self, name: str) -> np.ndarray:
        if name != "auroc":
            check_choice("value", name, VALUES)
        if name not in self.table.column_names:
            raise SelfcondError(
                f"the table for {self.concept} has no column {name}; use on_p50, or find the experts again"
            )
        if name not in self._columns:
            self._columns[name] = self.table[name].to_numpy()
        return self._columns[name]
