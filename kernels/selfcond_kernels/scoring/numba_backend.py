"""NumPy's vectorised sort on each class, then a Numba merge: the CPU path without the extension."""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch

from selfcond_kernels.scoring.columns import COLUMNS, Classes

_BLOCK_UNITS = 64  # a block of a typical concept stays in the L2 cache


def score(responses: torch.Tensor, classes: Classes) -> torch.Tensor:
    units = responses.shape[1]
    out = np.empty((len(COLUMNS), units), np.float32)

    def score_block(start: int) -> None:
        block = responses[:, start : start + _BLOCK_UNITS].float().numpy()
        values = _gather(block, classes.order)
        values[:, : classes.positives].sort()
        values[:, classes.positives :].sort()
        out[:, start : start + _BLOCK_UNITS] = _merge(values, classes.positives)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(score_block, range(0, units, _BLOCK_UNITS)))
    return torch.from_numpy(out)


@numba.njit(nogil=True, cache=True)
def _gather(block: np.ndarray, order: np.ndarray) -> np.ndarray:
    """[sentences, units] -> [units, sentences], with the sentences in the given order."""
    values = np.empty((block.shape[1], len(order)), np.float32)
    for place, sentence in enumerate(order):
        for unit in range(block.shape[1]):
            values[unit, place] = block[sentence, unit]
    return values


@numba.njit(nogil=True, cache=True)
def _percentile(ascending: np.ndarray, fraction: float) -> float:
    place = fraction * (len(ascending) - 1)
    low = int(place)
    below, above = np.float64(ascending[low]), np.float64(ascending[min(low + 1, len(ascending) - 1)])
    return float(below + (above - below) * (place - low))


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _merge(values: np.ndarray, positives: int) -> np.ndarray:
    """Rows that hold the sorted positives and then the sorted negatives -> [6, units]."""
    negatives = values.shape[1] - positives
    out = np.full((6, len(values)), np.nan, np.float32)
    for unit in range(len(values)):
        on, off = values[unit, :positives], values[unit, positives:]
        on_sum = off_sum = 0.0
        for value in on:
            on_sum += value
        for value in off:
            off_sum += value
        if not np.isfinite(on_sum + off_sum):
            continue
        precisions = 0.0
        on_below = off_below = off_up_to = pairs = 0
        for place, value in enumerate(on):
            if place == 0 or value != on[place - 1]:
                on_below, off_below = place, off_up_to
                while off_below < negatives and off[off_below] < value:
                    off_below += 1
                off_up_to = off_below
                while off_up_to < negatives and off[off_up_to] == value:
                    off_up_to += 1
            hits = positives - on_below
            precisions += hits / (hits + negatives - off_below)
            pairs += off_below + off_up_to  # twice the pairs won, since a tie is worth half
        out[0, unit] = precisions / positives
        out[1, unit] = pairs / (2.0 * positives * negatives)
        out[2, unit] = on_sum / positives
        out[3, unit] = _percentile(on, 0.5)
        out[4, unit] = _percentile(on, 0.9)
        out[5, unit] = off_sum / negatives
    return out
