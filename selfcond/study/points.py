"""Where a prompt reaches parity: interpolated on a grid, or solved for.

`p` is always [..., 2]: the probability of the words that the concept favours, then of the other words.
"""

from collections.abc import Callable, Sequence

import numpy as np

TOLERANCE = 0.02  # of |Δp|, as a share of both lists' probability
MAX_ROUNDS = 30

# (indices of prompts, their k, their shares of the way to the forced values) -> p
Measure = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def balance(p: np.ndarray) -> np.ndarray:
    """From -1 to 1, and 0 at parity. NaN where neither list can be sampled, which is no parity."""
    with np.errstate(invalid="ignore"):
        return (p[..., 0] - p[..., 1]) / p.sum(-1)


def parity_points(grid: Sequence[float], p: np.ndarray) -> np.ndarray:
    """p [prompts, grid, 2] -> the first change of Δp's sign, linearly interpolated; NaN without one."""
    points = np.full(len(p), np.nan)
    for row in np.flatnonzero(p[:, 0].sum(-1) > 0):
        known = p[row].sum(-1) > 0
        strengths, delta = np.asarray(grid, float)[known], (p[row, :, 0] - p[row, :, 1])[known]
        if len(crossed := np.flatnonzero(delta >= 0)):
            around = slice(max(0, crossed[0] - 1), crossed[0] + 1)
            points[row] = np.interp(0, delta[around], strengths[around])
    return points


def solve(grid: Sequence[float], p: np.ndarray, measure: Measure) -> tuple[np.ndarray, ...]:
    """For p [prompts, grid, 2]: each prompt's k, its share, and p there. The share is NaN without parity.

    k crosses parity and k - 1 does not; it is found by bisection in the first grid interval that crosses.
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
