"""The study's procedure: `run_study` measures Δp over each grid, finds parity, and generates texts there.

`p` always has the shape [..., 2]: the probability of the words that the concept favours, then of the others.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from selfcond.errors import SelfcondWarning
from selfcond.study.design import Design, spread_indices
from selfcond.study.instruments import Instruments, Text
from selfcond.study.methods.base import Method, Plain, Strength

TOLERANCE = 0.02  # Parity is exact when |Δp| is at most this share of both lists' probability.
MAX_ROUNDS = 30

# It takes prompt indices, a k for each and a strength from 0 to 1 for each, and returns p.
Measure = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

EXACT = "selfcond_exact"
RARE_PROBABILITY = 1e-4
# A strength that is next to no parity point appears only in a figure, so it gets this many times fewer texts.
FIGURE_TEXTS_DIVISOR = 5


def balance(p: np.ndarray) -> np.ndarray:
    """Return Δp over both lists' probability: from -1 to 1, 0 at parity, and NaN if both are 0."""
    with np.errstate(invalid="ignore"):
        return (p[..., 0] - p[..., 1]) / p.sum(-1)


def parity_points(grid: Sequence[float], p: np.ndarray) -> np.ndarray:
    """For p [prompts, grid, 2], interpolate the strength at which Δp first changes sign, or give NaN."""
    points = np.full(len(p), np.nan)
    for row in np.flatnonzero(p[:, 0].sum(-1) > 0):
        known = p[row].sum(-1) > 0
        strengths, delta = np.asarray(grid, float)[known], (p[row, :, 0] - p[row, :, 1])[known]
        if len(crossed := np.flatnonzero(delta >= 0)):
            around = slice(max(0, crossed[0] - 1), crossed[0] + 1)
            points[row] = np.interp(0, delta[around], strengths[around])
    return points


def solve(grid: Sequence[float], p: np.ndarray, measure: Measure) -> tuple[np.ndarray, ...]:
    """For p [prompts, grid, 2], find each prompt's exact parity. Return its k, its share, and p there.

    k crosses parity and k - 1 does not. It is found by bisection in the first grid interval that crosses. The
    share is the strength, from 0 to 1, at which those k experts give parity. It is NaN if none does.
    """
    ks, crossed = np.asarray(grid, int), balance(p) >= 0
    first = crossed.argmax(1)
    low, k, at = ks[np.maximum(first - 1, 0)], ks[first], p[np.arange(len(p)), first]
    while len(rows := np.flatnonzero(k - low > 1)):
        middle = (low[rows] + k[rows]) // 2
        found = measure(rows, middle, np.ones(len(rows)))
        past = balance(found) >= 0
        k[rows[past]], at[rows[past]], low[rows[~past]] = middle[past], found[past], middle[~past]

    # Regula falsi between the plain model and the whole of do(c, k). Where one end stays twice its value
    # is halved (the Illinois rule), or a curved Δp would be approached from one side only.
    share = np.where(crossed.any(1), 1.0, np.nan)
    ends = np.tile([0.0, 1.0], (len(p), 1))
    values = np.stack([balance(p[:, 0]), balance(at)], 1)
    moved = np.full(len(p), -1)
    share[np.isnan(values[:, 0])] = np.nan
    for _ in range(MAX_ROUNDS):
        if not len(rows := np.flatnonzero(np.isfinite(share) & (np.abs(balance(at)) > TOLERANCE))):
            break
        (left, right), (below, above) = ends[rows].T, values[rows].T
        share[rows] = left + (right - left) * below / (below - above)
        at[rows] = measure(rows, k[rows], share[rows])
        end = (balance(at[rows]) >= 0).astype(int)
        values[rows, 1 - end] *= np.where(moved[rows] == end, 0.5, 1)
        ends[rows, end], values[rows, end], moved[rows] = share[rows], balance(at[rows]), end
    return k, np.where(np.abs(balance(at)) <= TOLERANCE, share, np.nan), at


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
    points: np.ndarray  # [prompts]: the strength at parity, or NaN where parity is not reached
    in_subset: np.ndarray  # bool [prompts]
    texts: list[list[Text]]  # One list for each strength. Text i has the same prompt and seed in each.
    solutions: Mapping[int, tuple[int, float]] | None = None  # prompt -> (k, share)

    @property
    def delta(self) -> np.ndarray:
        return self.p[..., 0] - self.p[..., 1]

    @property
    def read_points(self) -> np.ndarray:
        """The parity points at which the text metrics are read."""
        return self.points[self.in_subset & np.isfinite(self.points)]


def run_study(instruments: Instruments, methods: Mapping[str, Sequence[Method]]) -> list[Arm]:
    """Return an arm for each method and side. `methods` maps each name to a `Method` for each side."""
    design = instruments.design
    subset = np.array(spread_indices(len(design.prompts), design.subset or len(design.prompts)))
    everything = np.arange(len(design.prompts))
    measured = everything if "selfcond" in methods else subset
    plain = np.full((len(everything), 2), np.nan)
    plain[measured] = instruments.probabilities(
        "plain", Plain(instruments.model), [(int(i), 0) for i in measured]
    )
    if (typical := np.median(plain[measured].sum(1))) < RARE_PROBABILITY:
        warnings.warn(
            "the model hardly ever continues a prompt with a word of either list (median probability "
            f"{typical:.1g}), so their parity says little; check the words, and separate them with commas",
            SelfcondWarning,
            stacklevel=2,
        )
    # Each prompt is steered by the concept whose words are the less likely after it.
    sides = (plain[:, 0] > plain[:, 1]).astype(int)
    arms = []
    for name, pair in methods.items():
        for side, method in enumerate(pair):
            runner = _ArmRunner(instruments, name, side, method, plain, subset[sides[subset] == side])
            arms.append(runner.on_grid(everything[sides == side] if name == "selfcond" else runner.subset))
            if name == "selfcond":
                arms.append(runner.exact(arms[-1]))
    return arms


@dataclass(frozen=True)
class _ArmRunner:
    instruments: Instruments
    name: str
    side: int
    method: Method
    plain: np.ndarray  # [all prompts, 2]
    subset: np.ndarray  # The prompts of the study's subset that this side steers.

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
        indices = np.interp(points[in_subset], grid, np.arange(len(grid)))
        needed = {*np.floor(indices), *np.ceil(indices)}
        pairs = self._prompts_and_seeds(self.subset)
        few = pairs[: -(-len(pairs) // FIGURE_TEXTS_DIVISOR)]
        cells = [
            [(prompt, strength, seed) for prompt, seed in (pairs if index in needed else few)]
            for index, strength in enumerate(grid[1:], 1)
        ]
        made = iter(self.instruments.texts(self.label, self.method, [row for cell in cells for row in cell]))
        texts = [self._plain_texts(pairs), *(list(islice(made, len(cell))) for cell in cells)]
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
        pairs = self._prompts_and_seeds(prompts[solved])
        rows = [(prompt, _strength(*solutions[prompt]), seed) for prompt, seed in pairs]
        texts = [self._plain_texts(pairs), self.instruments.texts(label, self.method, rows)]
        p, points = np.stack([on_grid[:, 0], self._own_first(at)], 1), np.where(solved, 1.0, np.nan)
        return Arm(EXACT, self.side, (0, 1), prompts, p, points, np.ones_like(solved), texts, solutions)

    def _prompts_and_seeds(self, prompts: np.ndarray) -> list[tuple[int, int]]:
        """Return the (prompt, seed) of each text. The prompts are used in rotation."""
        seeds = range(self.design.seed, self.design.seed + self.design.texts)
        return list(zip(cycle(prompts.tolist()), seeds, strict=False))

    def _plain_texts(self, pairs: list[tuple[int, int]]) -> list[Text]:
        rows = [(prompt, 0, seed) for prompt, seed in pairs]
        return self.instruments.texts("plain", Plain(self.instruments.model), rows)

    def _own_first(self, p: np.ndarray) -> np.ndarray:
        return p[..., ::-1] if self.side else p


def _strength(k: int, share: float) -> Strength:
    return k if share == 1 else (k, share)
