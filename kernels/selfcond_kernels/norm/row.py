"""The norm of one fp32 row, for the Numba kernels."""

import numpy as np

from selfcond_kernels.numba_support import helper
from selfcond_kernels.vectors import LANES, if_below, lane_numbers, load_first, splat, store_first, sum_of


@helper
def normalise(
    source: int, target: int, width: int, weight: int, bias: int, eps: float, centred: bool
) -> None:
    """source, target, weight and bias are addresses, the last two 0 if absent. target may be source."""
    mean = np.float32(0)
    if centred:
        total = splat(0.0)
        for i in range(0, width, LANES):
            total += load_first(source + 4 * i, width - i)
        mean = sum_of(total) / np.float32(width)
    squares, whole = splat(0.0), width - width % LANES
    for i in range(0, whole, LANES):
        x = load_first(source + 4 * i, LANES) - mean
        squares += x * x
    x = if_below(lane_numbers(0), width - whole, load_first(source + 4 * whole, width - whole) - mean, 0.0)
    factor = np.float32(1) / np.sqrt(sum_of(squares + x * x) / np.float32(width) + eps)
    for i in range(0, width, LANES):
        x = (load_first(source + 4 * i, width - i) - mean) * factor
        if weight:
            x *= load_first(weight + 4 * i, width - i)
        if bias:
            x += load_first(bias + 4 * i, width - i)
        store_first(target + 4 * i, width - i, x)
