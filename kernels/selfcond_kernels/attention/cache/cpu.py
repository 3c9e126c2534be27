"""The write into the cache in Numba: a task is every head of a few tokens."""

from typing import Any

from torch import Tensor

from selfcond_kernels.attention.cache import MAX_DIM, Cache, Rotation
from selfcond_kernels.attention.cache.frames import (
    CAPACITY,
    DIM,
    KEYS,
    VALUE_DIM,
    VALUES,
    cache_arguments,
    heads_of,
    locate,
)
from selfcond_kernels.dispatch import FLOATS, address, float_bits
from selfcond_kernels.norm.row import normalise
from selfcond_kernels.numba_support import Kernel, claim_scratch, claim_task, from_bits, ints, refuse, widen
from selfcond_kernels.vectors import (
    LANES,
    commit,
    evens,
    inlined,
    load_first,
    odds,
    staged,
    store_first,
    zip_high,
    zip_low,
)

TOKENS = 4  # per task


@inlined
def _rotate(source: int, target: int, cos: int, sin: int, pairs: int, interleaved: int) -> None:
    for i in range(0, pairs, LANES):
        left = pairs - i
        c, s = load_first(cos + 4 * i, left), load_first(sin + 4 * i, left)
        if interleaved:
            low, high, low_count, high_count = 8 * i, 8 * i + 4 * LANES, 2 * left, 2 * left - LANES
        else:
            low, high, low_count, high_count = 4 * i, 4 * (i + pairs), left, left
        a, b = load_first(source + low, low_count), load_first(source + high, high_count)
        if interleaved:
            a, b = evens(a, b), odds(a, b)
        a, b = a * c - b * s, b * c + a * s
        if interleaved:
            a, b = zip_low(a, b), zip_high(a, b)
        store_first(target + low, low_count, a)
        store_first(target + high, high_count, b)


@Kernel
def _write(frame: Any) -> None:
    places, tokens, dtype, cos, sin = ints(frame[8]), frame[9], frame[10], frame[11], frame[12]
    interleaved, eps = frame[13], from_bits(frame[14])
    scratch = claim_scratch(frame)
    while True:
        first = claim_task(frame) * TOKENS
        if first >= tokens:
            return
        for token in range(first, min(first + TOKENS, tokens)):
            place = locate(frame, places[token])
            if place < 0:
                refuse(frame)
                return
            for part in range(3):  # q, k, v
                at, dim = 15 + 6 * part, frame[VALUE_DIM if part == 2 else DIM]
                new, token_stride, head_stride = frame[at], frame[at + 1], frame[at + 2]
                heads, weight, pairs = frame[at + 3], frame[at + 4], frame[at + 5]
                home, angles = frame[VALUES if part == 2 else KEYS] if part else new, 4 * token * pairs
                for head in range(heads):
                    index = token * token_stride + head * head_stride
                    source = widen(new, index, dim, dtype, scratch)
                    if part:
                        index = (head * frame[CAPACITY] + place) * dim
                    target = staged(home, index, dtype, scratch)
                    if weight:
                        normalise(source, target, dim, weight, 0, eps, False)
                        source = target
                    _rotate(source, target, cos + angles, sin + angles, pairs, interleaved)
                    if source != target:
                        for i in range(2 * pairs, dim, LANES):
                            store_first(target + 4 * i, dim - i, load_first(source + 4 * i, dim - i))
                    commit(target, dim, home, index, dtype)


def write(q: Tensor | None, k: Tensor, v: Tensor, cache: Cache, places: Tensor, rotation: Rotation) -> None:
    (tokens, kv_heads, dim), heads = k.shape, 0 if q is None else q.shape[1]
    if not _write(
        *(*cache_arguments(cache), places.data_ptr(), tokens, FLOATS[k.dtype]),
        *(address(rotation.cos), address(rotation.sin), rotation.interleaved, float_bits(rotation.eps)),
        *(*heads_of(q), heads, address(rotation.q_norm), rotation.pairs),
        *(*heads_of(k), kv_heads, address(rotation.k_norm), rotation.pairs),
        *(*heads_of(v), kv_heads, 0, 0),
        work=tokens * (heads + 2 * kv_heads) * dim,
        scratch_words=0 if k.element_size() == 4 else MAX_DIM,
    ):
        raise ValueError(f"every place must be at least 0 and below {cache.limits}")
