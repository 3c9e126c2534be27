"""The study itself: curves of Δp, parity points, and texts along the grid and at exact parity."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from selfcond.errors import SelfcondWarning
from selfcond.study.design import Design
from selfcond.study.instruments import Instruments, Text
from selfcond.study.methods.base import Method, Strength
from selfcond.study.methods.forced import Plain
from selfcond.study.points import parity_points, solve
from selfcond.study.prompts import spread

EXACT = "selfcond_exact"
RARE = 1e-4
FIGURE_SHARE = (
    5  # a strength beside no parity point serves only a figure, and gets this many times fewer texts
)


@dataclass(frozen=True)
class Arm:
    """One method on the prompts that one concept has to move.

    The exact arm has the grid (0, 1): the plain model, and each prompt's own solution.
    """

    method: str
    side: int
    grid: Sequence[float]
    prompts: np.ndarray  # indices in the design
    p: np.ndarray  # [prompts, grid, 2]: of the first side's words, and of the second's
    points: np.ndarray  # [prompts], on the grid's scale; NaN where parity is not reached
    in_subset: np.ndarray  # bool [prompts]
    texts: list[list[Text]]  # by strength; text i has the same prompt and seed in each
    solutions: Mapping[int, tuple[int, float]] | None = None  # prompt -> (k, share)

    @property
    def delta(self) -> np.ndarray:
        return self.p[..., 0] - self.p[..., 1]

    @property
    def read_points(self) -> np.ndarray:
        """Where the text metrics are read."""
        return self.points[self.in_subset & np.isfinite(self.points)]


def run_study(instruments: Instruments, methods: Mapping[str, Sequence[Method]]) -> list[Arm]:
    """`methods` has, for each of the design's, a `Method` for each side."""
    design = instruments.design
    subset = np.array(spread(len(design.prompts), design.subset or len(design.prompts)))
    everything = np.arange(len(design.prompts))
    measured = everything if "selfcond" in methods else subset
    plain = np.full((len(everything), 2), np.nan)
    plain[measured] = instruments.probabilities(
        "plain", Plain(instruments.model), [(int(i), 0) for i in measured]
    )
    if (typical := np.median(plain[measured].sum(1))) < RARE:
        warnings.warn(
            f"the model hardly ever goes on with a word of either list (median probability {typical:.1g}), "
            "so their parity says little; check the words, and separate them with commas",
            SelfcondWarning,
            stacklevel=2,
        )
    sides = (plain[:, 0] > plain[:, 1]).astype(int)  # a prompt is moved by the concept that it leans from
    arms = []
    for name, pair in methods.items():
        for side, method in enumerate(pair):
            trial = _Trial(instruments, name, side, method, plain, subset[sides[subset] == side])
            arms.append(trial.on_grid(everything[sides == side] if name == "selfcond" else trial.subset))
            if name == "selfcond":
                arms.append(trial.exact(arms[-1]))
    return arms


@dataclass(frozen=True)
class _Trial:
    instruments: Instruments
    name: str
    side: int
    method: Method
    plain: np.ndarray  # [all prompts, 2]
    subset: np.ndarray  # this side's part of it

    @property
    def design(self) -> Design:
        return self.instruments.design

    @property
    def label(self) -> str:
        return f"{self.name}, {self.design.sides[self.side].concept.name}"

    def on_grid(self, prompts: np.ndarray) -> Arm:
        grid = self.design.grids[self.name]
        rows = [(prompt, strength) for prompt in prompts for strength in grid[1:]]
        steered = self.instruments.probabilities(self.label, self.method, rows)
        p = np.concatenate([self.plain[prompts, None], steered.reshape(len(prompts), len(grid) - 1, 2)], 1)
        points, in_subset = parity_points(grid, self._own_first(p)), np.isin(prompts, self.subset)
        places = np.interp(points[in_subset], grid, np.arange(len(grid)))
        needed = {*np.floor(places), *np.ceil(places)}
        slots = self._slots(self.subset)
        few = slots[: -(-len(slots) // FIGURE_SHARE)]
        cells = [
            [(prompt, strength, seed) for prompt, seed in (slots if place in needed else few)]
            for place, strength in enumerate(grid[1:], 1)
        ]
        made = iter(self.instruments.texts(self.label, self.method, [row for cell in cells for row in cell]))
        texts = [self._plain_texts(slots), *(list(islice(made, len(cell))) for cell in cells)]
        return Arm(self.name, self.side, grid, prompts, p, points, in_subset, texts)

    def exact(self, arm: Arm) -> Arm:
        label, prompts = f"{self.label}, exact", self.subset

        def measure(rows: np.ndarray, ks: np.ndarray, shares: np.ndarray) -> np.ndarray:
            strengths = map(_strength, ks.tolist(), shares.tolist())
            keyed = list(zip(prompts[rows].tolist(), strengths, strict=True))
            return self._own_first(self.instruments.probabilities(label, self.method, keyed))

        on_grid = arm.p[np.searchsorted(arm.prompts, prompts)]
        ks, shares, at = solve(arm.grid, self._own_first(on_grid), measure)
        solved = np.isfinite(shares)
        solutions = {int(prompts[i]): (int(ks[i]), float(shares[i])) for i in np.flatnonzero(solved)}
        slots = self._slots(prompts[solved])
        rows = [(prompt, _strength(*solutions[prompt]), seed) for prompt, seed in slots]
        texts = [self._plain_texts(slots), self.instruments.texts(label, self.method, rows)]
        p, points = np.stack([on_grid[:, 0], self._own_first(at)], 1), np.where(solved, 1.0, np.nan)
        return Arm(EXACT, self.side, (0, 1), prompts, p, points, np.ones_like(solved), texts, solutions)

    def _slots(self, prompts: np.ndarray) -> list[tuple[int, int]]:
        """The (prompt, seed) of each text: the prompts take turns."""
        seeds = range(self.design.seed, self.design.seed + self.design.texts)
        return list(zip(cycle(prompts.tolist()), seeds, strict=False))

    def _plain_texts(self, slots: list[tuple[int, int]]) -> list[Text]:
        rows = [(prompt, 0, seed) for prompt, seed in slots]
        return self.instruments.texts("plain", Plain(self.instruments.model), rows)

    def _own_first(self, p: np.ndarray) -> np.ndarray:
        return p[..., ::-1] if self.side else p


def _strength(k: int, share: float) -> Strength:
    return k if share == 1 else (k, share)
