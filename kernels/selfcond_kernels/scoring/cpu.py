"""NumPy's vectorised sort on each class, then a Numba merge: the CPU path without the extension."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from numpy.typing import ArrayLike

from selfcond_kernels.scoring.columns import COLUMNS, Classes
from selfcond_kernels.scoring.concepts import GROUP, Concepts, Costs

COSTS = Costs(sort=1.5, walk=0.4, longest=2**31)
_BLOCK_UNITS = 64  # a block of a typical concept stays in the L2 cache


def score(responses: torch.Tensor, classes: Classes) -> torch.Tensor:
    return _by_blocks(responses, 1, lambda block: _score_alone(block, classes))[0]


def score_concepts(responses: torch.Tensor, concepts: Concepts, share: bool | None) -> torch.Tensor:
    if not concepts.shares(COSTS, share):
        return _by_blocks(responses, len(concepts), lambda block: [_score_alone(block, c) for c in concepts])
    masks = concepts.masks

    def score_shared(block: np.ndarray) -> np.ndarray:
        values = _gather(block, concepts.sentences)
        order = values.argsort()
        return _deal_and_merge(np.take_along_axis(values, order, 1), order, masks, len(concepts))

    return _by_blocks(responses, len(concepts), score_shared)


def _by_blocks(
    responses: torch.Tensor, concepts: int, work: Callable[[np.ndarray], ArrayLike]
) -> torch.Tensor:
    units = responses.shape[1]
    out = np.empty((concepts, len(COLUMNS), units), np.float32)

    def score_block(start: int) -> None:
        block = slice(start, start + _BLOCK_UNITS)
        out[:, :, block] = work(responses[:, block].float().numpy())

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(score_block, range(0, units, _BLOCK_UNITS)))
    return torch.from_numpy(out)


def _score_alone(block: np.ndarray, classes: Classes) -> np.ndarray:
    values = _gather(block, classes.order)
    values[:, : classes.positives].sort()
    values[:, classes.positives :].sort()
    return _merge_rows(values, classes.positives)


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
def _merge(on: np.ndarray, off: np.ndarray, out: np.ndarray) -> None:
    """A unit's sorted positives and sorted negatives -> out [6]."""
    positives, negatives = len(on), len(off)
    on_sum = off_sum = 0.0
    for value in on:
        on_sum += value
    for value in off:
        off_sum += value
    if not np.isfinite(on_sum + off_sum):
        out[:] = np.nan
        return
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
    out[0] = precisions / positives
    out[1] = pairs / (2.0 * positives * negatives)
    out[2] = on_sum / positives
    out[3] = _percentile(on, 0.5)
    out[4] = _percentile(on, 0.9)
    out[5] = off_sum / negatives


@numba.njit(nogil=True, cache=True)
def _merge_rows(values: np.ndarray, positives: int) -> np.ndarray:
    """Rows that hold the sorted positives and then the sorted negatives -> [6, units]."""
    out = np.empty((6, len(values)), np.float32)
    for unit in range(len(values)):
        _merge(values[unit, :positives], values[unit, positives:], out[:, unit])
    return out


@numba.njit(nogil=True, cache=True)
def _deal_and_merge(ascending: np.ndarray, order: np.ndarray, masks: np.ndarray, concepts: int) -> np.ndarray:
    """Sorted values [units, entries] and the entry at each place -> [concepts, 6, units].

    Dealt out in that order, a concept's entries make the very rows that it would sort alone.
    """
    units, entries = ascending.shape
    out = np.empty((concepts, 6, units), np.float32)
    on, off = np.empty(entries + 1, np.float32), np.empty(entries + 1, np.float32)
    for unit in range(units):
        for concept in range(concepts):
            group, bit = masks[concept // GROUP], np.uint64(concept % GROUP)
            positives = negatives = np.uint64(0)  # unsigned, so that indexing tests no sign
            for place in range(entries):
                held = group[np.uint64(order[unit, place])] >> bit
                on[positives] = off[negatives] = ascending[unit, place]
                positives += np.uint64(held >> GROUP & 1)
                negatives += np.uint64(held & 1)
            _merge(on[:positives], off[:negatives], out[concept, :, unit])
    return out
