"""Attention in Numba: a task is one tile and kv head, with an online softmax over blocks of the cache.

A tile's rows are its (token, head) pairs, a panel at a time. Many rows lie side by side in the lanes, so
that both products read the cache as it is and the softmax never crosses lanes. For a few, lanes hold keys.
"""

from typing import Any

import numpy as np
from torch import Tensor

from selfcond_kernels.attention import Queries
from selfcond_kernels.attention.cache import PAGE, Cache
from selfcond_kernels.attention.cache.frames import (
    CAPACITY,
    DIM,
    KEYS,
    KV_HEADS,
    PAGES,
    VALUE_DIM,
    VALUES,
    cache_arguments,
    heads_of,
    locate,
)
from selfcond_kernels.attention.products import HEIGHT, LINE, PANEL, dots, mix, multiply, transpose
from selfcond_kernels.dispatch import FLOATS, address, float_bits
from selfcond_kernels.numba_support import (
    Kernel,
    claim_scratch,
    claim_task,
    floats,
    from_bits,
    helper,
    ints,
    refuse,
    widen,
)
from selfcond_kernels.vectors import (
    LANES,
    commit,
    exp,
    if_below,
    inlined,
    lane_numbers,
    larger,
    largest_of,
    load,
    load_first,
    magnitude,
    staged,
    store,
    store_first,
    sum_of,
)

MANY = 12  # rows from which a whole panel costs less than each row alone
LOWEST = -3e38  # the sink of a head that has none: finite, so that a block of unseen keys changes nothing

# A thread's scratch. Lines of a number per row: the softmax's running peak and total, the factor for what it
# has summed so far, and the range of positions. Then the scores of a block of keys, and six equal areas.
PEAKS, TOTALS, KEEPS, STARTS, ENDS, SCORES = range(0, 6 * LINE, LINE)
AREAS = SCORES + PAGE * LINE
QUERIES, MIXED, QUERY_LINES, MIXED_LINES, KEY_BLOCK, VALUE_BLOCK = range(6)


@inlined
def _capped(scores: Any, softcap: float) -> Any:
    small = exp(magnitude(scores) * (-2 / abs(softcap)))
    size = abs(softcap) * (1.0 - small) / (1.0 + small)
    return if_below(scores, 0.0, 0.0 - size, size)


@helper
def _weigh_row(state: int, row: int, count: int, softcap: float) -> Any:
    """Turn one row's scores into weights, and return the factor for its earlier sums."""
    peaks, totals = floats(state + PEAKS), floats(state + TOTALS)
    low, high = load(state + SCORES), load(state + SCORES + 4 * LANES)
    if softcap:
        low, high = _capped(low, softcap), _capped(high, softcap)
    low, high = (
        if_below(lane_numbers(0), count, low, -np.inf),
        if_below(lane_numbers(LANES), count, high, -np.inf),
    )
    peak = largest_of(larger(larger(peaks[row], low), high))
    low, high, keep = exp(low - peak), exp(high - peak), exp(larger(peaks[row] - peak, -np.inf))
    store(state + SCORES, low)
    store(state + SCORES + 4 * LANES, high)
    peaks[row], totals[row] = peak, sum_of(low + high + keep * (totals[row] / np.float32(LANES)))
    return keep


@helper
def _weigh_panel(state: int, position: int, count: int, softcap: float, ragged: bool) -> None:
    """Turn lines of scores into weights. Only in a `ragged` block do some rows not see every key."""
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


@helper
def _turn(rows: int, pitch: int, lines: int, dim: int, back: bool) -> None:
    """rows [PANEL, dim], `pitch` bytes apart, into lines [dim, PANEL], or back."""
    for row in range(0, PANEL, LANES):
        for i in range(0, dim, LANES):
            a, b = rows + row * pitch + 4 * i, lines + i * LINE + 4 * row
            transpose(b if back else a, LINE if back else pitch, a if back else b, pitch if back else LINE)


@helper
def _attend_rows(frame: Any, state: int, kv_head: int, first: int, rows: int) -> bool:
    """Rows from `first`, numbered token * group + head: many, or those of one token. False on a bad range."""
    q, q_token, q_head, out, out_token, out_head = (
        frame[8],
        frame[9],
        frame[10],
        frame[11],
        frame[12],
        frame[13],
    )
    starts, ends, sinks, group, dtype = ints(frame[14]), ints(frame[15]), frame[16], frame[17], frame[18]
    scale, softcap, pitch = from_bits(frame[19]), from_bits(frame[20]), frame[21]
    dim, value_dim, areas, area = frame[DIM], frame[VALUE_DIM], state + AREAS, PANEL * pitch
    queries, mixed = areas + QUERIES * area, areas + MIXED * area
    query_lines, mixed_lines = areas + QUERY_LINES * area, areas + MIXED_LINES * area
    many, scores = rows >= MANY, state + SCORES

    # Some row sees each of the positions low:high, and all see shared_low:shared_high.
    token, member = first // group, first % group
    low = shared_low = np.int64(starts[token])
    high = shared_high = np.int64(ends[token])
    for row in range(PANEL if many else rows):  # the last row fills the spare lanes
        start, end, head = starts[token], ends[token], kv_head * group + member
        if start >= end:
            return False
        low, high = min(low, start), max(high, end)
        shared_low, shared_high = max(shared_low, start), min(shared_high, end)
        ints(state + STARTS)[row], ints(state + ENDS)[row] = start, end
        floats(state + PEAKS)[row] = max(floats(sinks)[head], LOWEST) if sinks else LOWEST
        floats(state + TOTALS)[row] = 1
        query = widen(q, token * q_token + head * q_head, dim, dtype, areas + KEY_BLOCK * area)
        for i in range(0, pitch // 4, LANES):
            store(queries + row * pitch + 4 * i, scale * load_first(query + 4 * i, dim - i))
            store(mixed + row * pitch + 4 * i, 0.0)
        if row + 1 < rows:
            token, member = (token, member + 1) if member + 1 < group else (token + 1, 0)
    if many:
        _turn(queries, pitch, query_lines, dim, False)

    position = low
    while position < high:
        count = min(PAGE - position % PAGE if frame[PAGES] else PAGE, high - position)
        place = locate(frame, position)
        if place < 0 or locate(frame, position + count - 1) < 0:
            return False
        place += kv_head * frame[CAPACITY]
        keys = widen(frame[KEYS], place * dim, count * dim, dtype, areas + KEY_BLOCK * area)
        values = widen(frame[VALUES], place * value_dim, count * value_dim, dtype, areas + VALUE_BLOCK * area)
        if many:
            for j in range(0, count, HEIGHT):
                multiply(
                    keys + 4 * j * dim,
                    count - j,
                    4 * dim,
                    dim,
                    4,
                    query_lines,
                    scores + j * LINE,
                    False,
                    0.0,
                    0.0,
                )
            _weigh_panel(
                state, position, count, softcap, position < shared_low or position + count > shared_high
            )
            keep_low, keep_high = load(state + KEEPS), load(state + KEEPS + 4 * LANES)
            for i in range(0, value_dim, HEIGHT):
                target, add = mixed_lines + i * LINE, position > low
                multiply(
                    values + 4 * i,
                    value_dim - i,
                    4,
                    count,
                    4 * value_dim,
                    scores,
                    target,
                    add,
                    keep_low,
                    keep_high,
                )
        else:
            for row in range(rows):
                for j in range(0, count, LANES):
                    store(scores + 4 * j, dots(queries + row * pitch, keys + 4 * j * dim, count - j, dim))
                mix(
                    scores,
                    values,
                    count,
                    value_dim,
                    _weigh_row(state, row, count, softcap),
                    mixed + row * pitch,
                )
        position += count

    if many:
        _turn(mixed, pitch, mixed_lines, value_dim, True)
    token, member = first // group, first % group
    for row in range(rows):
        index, sums = token * out_token + (kv_head * group + member) * out_head, mixed + row * pitch
        target, factor = staged(out, index, dtype, sums), np.float32(1) / floats(state + TOTALS)[row]
        for i in range(0, value_dim, LANES):
            store_first(target + 4 * i, value_dim - i, factor * load(sums + 4 * i))
        commit(target, value_dim, out, index, dtype)
        token, member = (token, member + 1) if member + 1 < group else (token + 1, 0)
    return True


@Kernel
def _attend(frame: Any) -> None:
    group, tiles, tile_count, tokens = frame[17], frame[22], frame[23], frame[24]
    state = claim_scratch(frame)
    while True:
        task = claim_task(frame)
        if task >= frame[KV_HEADS] * tile_count:
            return
        # A kv head's tiles in turn, as they share their keys, and a prompt's longest ranges first.
        kv_head, tile = task // tile_count, tile_count - 1 - task % tile_count
        first, count = (ints(tiles)[2 * tile], ints(tiles)[2 * tile + 1]) if tiles else (tile, 1)
        if count and not 0 <= first < first + count <= tokens:
            refuse(frame)
            return
        row, end = first * group, (first + count) * group
        while row < end:
            rows = min(end - row, PANEL if end - row >= MANY else group - row % group)
            if not _attend_rows(frame, state, kv_head, row, rows):
                refuse(frame)
                return
            row += rows


def attend(queries: Queries, cache: Cache, out: Tensor) -> None:
    q, starts, ends, tiles, scale, softcap, sinks = queries
    tokens, heads, dim = q.shape
    pitch = 4 * (max(dim, out.shape[2]) + 4 * LANES - 1 & -4 * LANES)  # bytes of a padded row
    if not _attend(
        *(*cache_arguments(cache), *heads_of(q), *heads_of(out)),
        *(starts.data_ptr(), ends.data_ptr(), address(sinks), heads // cache.keys.shape[0], FLOATS[q.dtype]),
        *(float_bits(scale), float_bits(softcap), pitch),
        *(address(tiles), tokens if tiles is None else tiles.shape[0], tokens),
        work=q.numel() * 64,  # lengths are unknown here
        scratch_words=(AREAS + 6 * PANEL * pitch) // 4,
    ):
        raise ValueError(
            f"tiles must lie within the {tokens} tokens, and each needs 0 <= start < end <= {cache.limits}"
        )
