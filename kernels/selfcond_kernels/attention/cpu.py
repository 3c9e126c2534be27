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
    POSITIONS,
    VALUE_DIM,
    VALUES,
    cache_arguments,
    heads_of,
    locate,
)
from selfcond_kernels.attention.products import HEIGHT, LINE, PANEL, dots, mix, multiply, turn
from selfcond_kernels.attention.softmax import (
    ENDS,
    KEEPS,
    LOWEST,
    PEAKS,
    SCORES,
    STARTS,
    STATE_BYTES,
    TOTALS,
    weigh_panel,
    weigh_row,
)
from selfcond_kernels.dispatch import FLOATS, address, float_bits
from selfcond_kernels.numba_support import (
    FP32,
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
    inlined,
    load,
    load_first,
    staged,
    store,
    store_first,
)

MANY = 12  # rows from which a whole panel costs less than each row alone
EARLY_TASKS = 12  # from this many, a thread claims its next task early, to prefetch for it
SHORT = 4 * PAGE  # a range up to this long prefetches the next task's blocks, and a longer one its own first
# A thread's scratch is the softmax's state, then these areas of PANEL padded rows each.
QUERIES, MIXED, QUERY_LINES, MIXED_LINES, KEY_BLOCK, VALUE_BLOCK = range(6)


@inlined
def _block(frame: Any, kv_head: int, position: int, end: int) -> tuple[int, int]:
    """The row of the cache at which a block begins, and its count of keys: 0 if out of range."""
    count = min(PAGE - position % PAGE if frame[PAGES] else PAGE, end - position)
    place = locate(frame, position)
    known = place >= 0 and position < end <= frame[POSITIONS]
    return kv_head * frame[CAPACITY] + place, count if known else 0


@helper
def _attend_rows(
    frame: Any, state: int, kv_head: int, first: int, rows: int, afterwards: tuple[int, int, int]
) -> bool:
    """Rows from `first`, numbered token * group + head: many, or those of one token. False on a bad range.

    `afterwards` is the kv head, start and end that this thread will read next.
    """
    q, q_token, q_head = frame[8], frame[9], frame[10]
    out, out_token, out_head = frame[11], frame[12], frame[13]
    starts, ends, sinks, group, dtype = ints(frame[14]), ints(frame[15]), frame[16], frame[17], frame[18]
    scale, softcap, pitch = from_bits(frame[19]), from_bits(frame[20]), frame[21]
    dim, value_dim, areas, area = frame[DIM], frame[VALUE_DIM], state + STATE_BYTES, PANEL * pitch
    queries, mixed = areas + QUERIES * area, areas + MIXED * area
    query_lines, mixed_lines = areas + QUERY_LINES * area, areas + MIXED_LINES * area
    many, scores = rows >= MANY, state + SCORES

    # Some row sees each of the positions low:high, and all see shared_low:shared_high.
    token, member = first // group, first % group
    low = shared_low = starts[token]
    high = shared_high = ends[token]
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
        turn(queries, pitch, query_lines, dim, False)

    ahead_head, ahead, ahead_end = kv_head, low + _block(frame, kv_head, low, high)[1], high
    if high - low <= SHORT and afterwards[2]:
        ahead = high
    position, size = low, 4 if dtype == FP32 else 2
    while position < high:
        place, count = _block(frame, kv_head, position, high)
        if not count:
            return False
        keys = widen(frame[KEYS], place * dim, count * dim, dtype, areas + KEY_BLOCK * area)
        values = widen(frame[VALUES], place * value_dim, count * value_dim, dtype, areas + VALUE_BLOCK * area)
        if many:
            for j in range(0, count, HEIGHT):
                a, c = keys + 4 * j * dim, scores + j * LINE
                multiply(a, count - j, 4 * dim, dim, 4, query_lines, c, False, 0.0, 0.0)
            ragged = position < shared_low or position + count > shared_high
            weigh_panel(state, position, count, softcap, ragged)
            left, right = load(state + KEEPS), load(state + KEEPS + 4 * LANES)
            for i in range(0, value_dim, HEIGHT):
                a, c = values + 4 * i, mixed_lines + i * LINE
                multiply(a, value_dim - i, 4, count, 4 * value_dim, scores, c, position > low, left, right)
        else:
            if ahead >= ahead_end:  # memory is the limit here, so a later block is prefetched meanwhile
                (ahead_head, ahead, ahead_end), afterwards = afterwards, (0, 0, 0)
            next_place, next_count = _block(frame, ahead_head, ahead, ahead_end)
            ahead, place = ahead + next_count, next_place if next_count else place
            step = min(64, (LANES * size * next_count + count * rows - 1) // (count * rows))
            cursor = frame[KEYS] + size * place * dim
            for row in range(rows):
                for j in range(0, count, LANES):
                    query, some_keys = queries + row * pitch, keys + 4 * j * dim
                    products, cursor = dots(query, some_keys, count - j, dim, cursor, step)
                    store(scores + row * LINE + 4 * j, products)
            for row in range(rows):
                weigh_row(state, row, count, softcap)
            cursor = frame[VALUES] + size * place * value_dim
            for row in range(rows):
                keep, sums = floats(state + KEEPS)[row], mixed + row * pitch
                cursor = mix(scores + row * LINE, values, count, value_dim, keep, sums, cursor, step)
        position += count

    if many:
        turn(mixed, pitch, mixed_lines, value_dim, True)
    token, member = first // group, first % group
    for row in range(rows):
        index, sums = token * out_token + (kv_head * group + member) * out_head, mixed + row * pitch
        target, factor = staged(out, index, dtype, sums), np.float32(1) / floats(state + TOTALS)[row]
        for i in range(0, value_dim, LANES):
            store_first(target + 4 * i, value_dim - i, factor * load(sums + 4 * i))
        commit(target, value_dim, out, index, dtype)
        token, member = (token, member + 1) if member + 1 < group else (token + 1, 0)
    return True


@inlined
def _tile(frame: Any, task: int) -> tuple[int, int, int]:
    """A task's kv head, first token and count. A kv head's tiles come in turn, as they share their keys, and
    a prompt's longest ranges first."""
    tiles, tile_count = ints(frame[22]), frame[23]
    tile = tile_count - 1 - task % tile_count
    return task // tile_count, tiles[2 * tile] if frame[22] else tile, tiles[2 * tile + 1] if frame[22] else 1


@Kernel
def _attend(frame: Any) -> None:
    starts, ends, group, tokens = ints(frame[14]), ints(frame[15]), frame[17], frame[24]
    state, task, tasks = claim_scratch(frame), claim_task(frame), frame[KV_HEADS] * frame[23]
    while task < tasks:
        following = claim_task(frame) if tasks >= EARLY_TASKS else tasks
        afterwards: tuple[Any, Any, Any] = (0, 0, 0)
        if following < tasks:
            kv_head, first, count = _tile(frame, following)
            if count and 0 <= first < tokens:
                afterwards = kv_head, np.int64(starts[first]), np.int64(ends[first])
        kv_head, first, count = _tile(frame, task)
        if count and not 0 <= first < first + count <= tokens:
            refuse(frame)
            return
        row, end = first * group, (first + count) * group
        while row < end:
            rows = min(end - row, PANEL if end - row >= MANY else group - row % group)
            then = afterwards if row + rows == end else (0, 0, 0)
            if not _attend_rows(frame, state, kv_head, row, rows, then):
                refuse(frame)
                return
            row += rows
        task = following if tasks >= EARLY_TASKS else claim_task(frame)


def attend(queries: Queries, cache: Cache, out: Tensor) -> None:
    q, starts, ends, tiles, scale, softcap, sinks = queries
    tokens, heads, dim = q.shape
    pitch = 4 * ((max(dim, out.shape[2]) + 63) & -64)  # bytes of a row, padded to four whole vectors
    if not _attend(
        *(*cache_arguments(cache), *heads_of(q), *heads_of(out)),
        *(starts.data_ptr(), ends.data_ptr(), address(sinks), heads // cache.keys.shape[0], FLOATS[q.dtype]),
        *(float_bits(scale), float_bits(softcap), pitch),
        *(address(tiles), tokens if tiles is None else tiles.shape[0], tokens),
        work=q.numel() * 64,  # lengths are unknown here
        scratch_words=(STATE_BYTES + 6 * PANEL * pitch) // 4,
    ):
        raise ValueError(
            f"tiles must lie within the {tokens} tokens, and each needs 0 <= start < end <= {cache.limits}"
        )
