"""Sampling in Numba: a task is one row, and every pass over the vocabulary vectorises."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from selfcond_kernels.dispatch import FLOATS
from selfcond_kernels.numba_support import (
    Kernel,
    bits_of,
    claim_scratch,
    claim_task,
    exp,
    floats,
    from_bits,
    helper,
    ints,
    longs,
    summing_helper,
    widen,
)
from selfcond_kernels.sampling.reference import BELOW_ONE, COLDEST, GAMMA, HOTTEST, MIX_1, MIX_2

BLOCK = 256  # tokens that are ruled out together
INF = np.float32(np.inf)


@helper
def _shift_right(bits: int, count: int) -> Any:
    return np.int64(np.uint64(bits) >> np.uint64(count))


@helper
def _mix(bits: int) -> int:
    bits = (bits ^ _shift_right(bits, 30)) * MIX_1
    bits = (bits ^ _shift_right(bits, 27)) * MIX_2
    return bits ^ _shift_right(bits, 31)


@helper
def _ordered(bits: int) -> Any:
    """Maps the bits of a float to an int32 that sorts as the float does, and back."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@helper
def _block_maxima(logits: int, vocab: int, maxima: Any) -> Any:
    """Fill in each block's maximum and return the row's. NaN counts as +inf."""
    peak = -INF
    for first in range(0, vocab, BLOCK):
        block = floats(logits + 4 * first)
        largest = _ordered(bits_of(-INF))  # a maximum of integers vectorises; one of floats does not
        for i in range(min(BLOCK, vocab - first)):
            value = block[i] if block[i] < INF else INF
            largest = max(largest, _ordered(bits_of(value)))
        maxima[first // BLOCK] = from_bits(_ordered(largest))
        peak = max(peak, maxima[first // BLOCK])
    return peak


@helper
def _kth_largest(values: Any, count: int, k: int) -> Any:
    """By bisection on the floats' order: at most 32 counting passes."""
    low, high = np.int64(_ordered(bits_of(-INF))), np.int64(_ordered(bits_of(INF)))
    while high - low > 1:
        middle = (low + high) >> 1
        pivot, reached = from_bits(_ordered(middle)), 0
        for i in range(count):
            reached += values[i] >= pivot
        if reached >= k:
            low = middle
        else:
            high = middle
    return from_bits(_ordered(low))


@helper
def _keep_top(logits: Any, vocab: int, maxima: Any, k: int, kept: Any, tokens: Any) -> int:
    """Copy the top k logits, ties included, to `kept` and their indices to `tokens`. Returns how many."""
    blocks = (vocab + BLOCK - 1) // BLOCK
    # k blocks hold a logit as large as their k-th maximum, so nothing below that is in the top k.
    floor = _kth_largest(maxima, blocks, k) if k <= blocks else _kth_largest(logits, vocab, k)
    candidates = 0
    for block in range(blocks):
        if maxima[block] >= floor:
            for token in range(block * BLOCK, min((block + 1) * BLOCK, vocab)):
                if logits[token] >= floor:
                    kept[candidates], tokens[candidates] = logits[token], token
                    candidates += 1
    floor, count = _kth_largest(kept, candidates, k), 0
    for i in range(candidates):
        if kept[i] >= floor:
            kept[count], tokens[count] = kept[i], tokens[i]
            count += 1
    return count


@helper
def _ahead(value: float, index: int, limit: float, limit_index: int) -> bool:
    """Whether a logit ranks before the limit. Everything finite ranks before (-inf, 0)."""
    return (value > limit) | ((value == limit) & (index < limit_index))


@summing_helper
def _mass(logits: int, count: int, peak: float, cold: float, limit: float, limit_index: int) -> float:
    """The unnormalised probability of the tokens that rank before the limit."""
    total = 0.0
    for first in range(0, count, 8 * BLOCK):
        block, partial = floats(logits + 4 * first), np.float32(0)
        for i in range(min(8 * BLOCK, count - first)):
            weight = exp(_score(block[i], peak, cold))
            partial += weight if _ahead(block[i], first + i, limit, limit_index) else np.float32(0)
        total += partial  # type: ignore[assignment]
    return total


@helper
def _score(logit: float, peak: float, cold: float) -> float:
    """A helper of its own, so that no caller's reordering multiplies before it subtracts."""
    return (logit - peak) * cold


@helper
def _draw(
    logits: int,
    tokens: int,
    count: int,
    peak: float,
    cold: float,
    stream: int,
    limit: float,
    limit_index: int,
    bounds: Any,
) -> int:
    """The index of the largest noisy score among the tokens that rank before the limit.

    The noise of a uniform u is below -log(u), which u's exponent bounds. That rules out all but a few dozen
    tokens without a logarithm.
    """
    best, winner = -INF, 0
    for first in range(0, count, BLOCK):
        block, ids, size = floats(logits + 4 * first), ints(tokens + 4 * first), min(BLOCK, count - first)
        hopeful = 0
        for i in range(size):
            leading = np.float32(np.int32(_shift_right(_mix(stream + ids[i] * GAMMA), 33)))  # u * 2**31
            halvings = np.float32(np.int32(127 + 31 - (bits_of(leading) >> 23)))
            bounds[i] = _score(block[i], peak, cold) + np.float32(0.6932) * halvings
            hopeful |= bounds[i] >= best
        if not hopeful:
            continue
        for i in range(size):
            if bounds[i] >= best and _ahead(block[i], first + i, limit, limit_index):
                uniform = min((_shift_right(_mix(stream + ids[i] * GAMMA), 1) + 0.5) * 2.0**-63, BELOW_ONE)
                noisy = np.float32(_score(block[i], peak, cold) - math.log(-math.log1p(-uniform)))
                if noisy > best:
                    best, winner = noisy, first + i
    return winner


@Kernel
def _sample(frame: Any) -> None:
    source, stride, rows, vocab, dtype = frame[0], frame[1], frame[2], frame[3], frame[4]
    temperature, top_k, top_p = floats(frame[5]), ints(frame[6]), floats(frame[7])
    seeds, steps, out, min_p = longs(frame[8]), ints(frame[9]), longs(frame[10]), floats(frame[11])

    scratch = claim_scratch(frame)
    bounds, widened = floats(scratch), scratch + 4 * BLOCK
    kept, tokens, maxima = widened + 4 * vocab, widened + 8 * vocab, floats(widened + 12 * vocab)

    while True:
        row = claim_task(frame)
        if row >= rows:
            return
        logits = widen(source, row * stride, vocab, dtype, widened)
        peak = _block_maxima(logits, vocab, maxima)
        if not -INF < peak < INF:
            out[row] = -1
            continue
        if not temperature[row] > 0:
            _keep_top(floats(logits), vocab, maxima, np.int64(1), floats(kept), ints(tokens))
            out[row] = ints(tokens)[0]
            continue

        count = vocab
        if 0 < top_k[row] < vocab:
            count = _keep_top(floats(logits), vocab, maxima, np.int64(top_k[row]), floats(kept), ints(tokens))
            logits = kept
        else:
            for token in range(vocab):
                ints(tokens)[token] = token

        # A draw outside the nucleus rules out itself and all that rank after it; the noise stays the same.
        # The first draw inside is therefore the nucleus's own, after about 1 + log(1 / p) tries.
        cold = np.float32(1 / min(max(temperature[row], COLDEST), HOTTEST))
        stream = _mix(_mix(seeds[row] + GAMMA) + steps[row] * GAMMA)
        limit, index = -INF, np.int64(0)
        nucleus = top_p[row] * _mass(logits, count, peak, cold, limit, index) if top_p[row] < 1 else np.inf
        if min_p[row] > 0:  # a logit that ties with this limit stays
            limit, index = np.float32(peak + math.log(min_p[row]) / cold), np.int64(count)
        while True:
            index = _draw(logits, tokens, count, peak, cold, stream, limit, index, bounds)
            limit = floats(logits)[index]
            before = _mass(logits, count, peak, cold, limit, index) if top_p[row] < 1 else 0.0
            if before == 0 or before < nucleus:
                break
        out[row] = ints(tokens)[index]


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    seeds: Tensor,
    steps: Tensor,
    out: Tensor,
) -> None:
    rows, vocab = logits.shape
    _sample(
        *(logits.data_ptr(), logits.stride(0), rows, vocab, FLOATS[logits.dtype]),
        *(temperature.data_ptr(), top_k.data_ptr(), top_p.data_ptr()),
        *(seeds.data_ptr(), steps.data_ptr(), out.data_ptr(), min_p.data_ptr()),
        work=(rows - 1) * vocab,
        scratch_words=BLOCK + 3 * vocab + vocab // BLOCK + 1,
    )
