"""The online softmax of attention on the CPU, a block of up to `PAGE` keys at a time."""

from typing import Any

import numpy as np

from selfcond_kernels.attention.cache import PAGE
from selfcond_kernels.attention.products import LINE
from selfcond_kernels.numba_support import floats, ints
from selfcond_kernels.vectors import (
    LANES,
    exp,
    if_below,
    inlined,
    lane_numbers,
    larger,
    largest_of,
    load,
    magnitude,
    splat,
    store,
    sum_of,
)

LOWEST = -3e38  # the sink of a head that has none: finite, so that a block of unseen keys changes nothing

# Its state, as offsets in bytes. Lines of a number per row: the running peak and total, the factor for what
# was summed before this block, and the range of positions. Then the block's scores.
PEAKS, TOTALS, KEEPS, STARTS, ENDS, SCORES = range(0, 6 * LINE, LINE)
STATE_BYTES = SCORES + PAGE * LINE


@inlined
def _capped(scores: Any, softcap: float) -> Any:
    small = exp(magnitude(scores) * (-2 / abs(softcap)))
    size = abs(softcap) * (1.0 - small) / (1.0 + small)
    return if_below(scores, 0.0, 0.0 - size, size)


@inlined
def weigh_row(state: int, row: int, count: int, softcap: float) -> None:
    """Turn one row's scores into weights, where a line holds a row's."""
    peaks, totals, scores = floats(state + PEAKS), floats(state + TOTALS), state + SCORES + row * LINE
    low, high = load(scores), load(scores + 4 * LANES)
    if softcap:
        low, high = _capped(low, softcap), _capped(high, softcap)
    low = if_below(lane_numbers(0), count, low, -np.inf)
    high = if_below(lane_numbers(LANES), count, high, -np.inf)
    peak = largest_of(larger(larger(peaks[row], low), high))
    low, high, keep = exp(low - peak), exp(high - peak), largest_of(exp(splat(peaks[row] - peak)))
    store(scores, low)
    store(scores + 4 * LANES, high)
    peaks[row], totals[row], floats(state + KEEPS)[row] = peak, keep * totals[row] + sum_of(low + high), keep


@inlined
def weigh_panel(state: int, position: int, count: int, softcap: float, ragged: bool) -> None:
    """The same for a panel, where a line holds a key's scores. Unless `ragged`, all rows see all keys."""
    for half in range(state, state + LINE, 4 * LANES):
        scores, end = half + SCORES, half + SCORES + count * LINE
        if softcap:
            for at in range(scores, end, LINE):
                store(at, _capped(load(at), softcap))
        if ragged:
            for i in range(LANES):  # KEEPS is free until the end
                floats(half + KEEPS)[i] = ints(half + STARTS)[i] - position
            starts = load(half + KEEPS)
            for i in range(LANES):
                floats(half + KEEPS)[i] = ints(half + ENDS)[i] - position
            ends = load(half + KEEPS)
            for j in range(count):
                seen = if_below(j, ends, load(scores + j * LINE), -np.inf)
                store(scores + j * LINE, if_below(j, starts, -np.inf, seen))
        peak = load(half + PEAKS)
        for at in range(scores, end, LINE):
            peak = larger(peak, load(at))
        keep = exp(load(half + PEAKS) - peak)
        total = keep * load(half + TOTALS)
        for at in range(scores, end, LINE):
            weights = exp(load(at) - peak)
            store(at, weights)
            total += weights
        store(half + PEAKS, peak)
        store(half + TOTALS, total)
        store(half + KEEPS, keep)
