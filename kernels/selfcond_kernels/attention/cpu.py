"""Attention in Numba: a task is one token and kv head, with an online softmax over tiles of the cache."""

import math
import struct
from typing import Any

import numpy as np
from torch import Tensor

from selfcond_kernels.dispatch import FLOATS
from selfcond_kernels.numba_support import (
    Kernel,
    claim_scratch,
    claim_task,
    exp,
    floats,
    from_bits,
    halves,
    helper,
    ints,
    narrow,
    refuse,
    summing_helper,
    widen,
)

TILE = 64  # cache positions, read from memory once for all the heads that share them


@summing_helper
def _score(query: Any, keys: int, count: int, dim: int, scores: Any) -> None:
    """scores[:count] = keys [count, dim] @ query, four keys at a time. It may write three scores more."""
    for j in range(0, count, 4):
        k0, k1, k2, k3 = _four_rows(keys, j, count, dim)
        s0 = s1 = s2 = s3 = np.float32(0)
        for i in range(dim):
            s0 += query[i] * k0[i]
            s1 += query[i] * k1[i]
            s2 += query[i] * k2[i]
            s3 += query[i] * k3[i]
        scores[j], scores[j + 1], scores[j + 2], scores[j + 3] = s0, s1, s2, s3


@summing_helper
def _mix(weights: Any, values: int, count: int, dim: int, keep: float, mixed: Any) -> None:
    """mixed = keep * mixed + weights @ values [count, dim]. Three zero weights must follow the last."""
    for j in range(0, count, 4):
        v0, v1, v2, v3 = _four_rows(values, j, count, dim)
        w0, w1, w2, w3 = weights[j], weights[j + 1], weights[j + 2], weights[j + 3]
        for i in range(dim):
            mixed[i] = keep * mixed[i] + w0 * v0[i] + w1 * v1[i] + w2 * v2[i] + w3 * v3[i]
        keep = np.float32(1)  # type: ignore[assignment]


@helper
def _four_rows(address: int, first: int, count: int, dim: int) -> tuple[Any, Any, Any, Any]:
    """The last row stands in for those past the end, which may hold NaN."""
    return (
        floats(address + 4 * dim * first),
        floats(address + 4 * dim * min(first + 1, count - 1)),
        floats(address + 4 * dim * min(first + 2, count - 1)),
        floats(address + 4 * dim * min(first + 3, count - 1)),
    )


@summing_helper
def _exponentiate(scores: Any, count: int, peak: float) -> Any:
    """Turn scores into weights, padded for `_mix`, and return their sum."""
    total = np.float32(0)
    for j in range(count):
        scores[j] = exp(scores[j] - peak)
        total += scores[j]
    scores[count] = scores[count + 1] = scores[count + 2] = 0
    return total


@Kernel
def _attend(frame: Any) -> None:
    q, token_stride, head_stride, tokens, group = frame[0], frame[1], frame[2], frame[3], frame[4]
    keys, values, kv_heads, capacity, dim = frame[5], frame[6], frame[7], frame[8], frame[9]
    starts, ends, out, dtype = ints(frame[10]), ints(frame[11]), frame[12], frame[13]
    scale, softcap = from_bits(frame[14]), from_bits(frame[15])

    key_scratch = claim_scratch(frame)  # [TILE, dim]
    value_scratch = key_scratch + 4 * TILE * dim  # [TILE, dim]
    queries = value_scratch + 4 * TILE * dim  # [group, dim]
    mixed = queries + 4 * group * dim  # [group, dim]
    rest = mixed + 4 * group * dim
    scores, peaks, totals = floats(rest), floats(rest + 8 * TILE), floats(rest + 8 * TILE + 4 * group)

    while True:
        task = claim_task(frame)
        if task >= kv_heads * tokens:
            return
        kv_head, token = task // tokens, task % tokens  # a prompt's tokens in turn, as they share their keys
        start, end = starts[token], ends[token]
        if not 0 <= start < end <= capacity:
            refuse(frame)
            return
        for head in range(group):
            peaks[head], totals[head] = -np.inf, 0
            source = token * token_stride + (kv_head * group + head) * head_stride
            query = floats(widen(q, source, dim, dtype, key_scratch))
            for i in range(dim):
                floats(queries)[head * dim + i] = scale * query[i]
                floats(mixed)[head * dim + i] = 0

        for position in range(start, end, TILE):
            count, first = min(TILE, end - position), (kv_head * capacity + position) * dim
            key_tile = widen(keys, first, count * dim, dtype, key_scratch)
            value_tile = widen(values, first, count * dim, dtype, value_scratch)
            for head in range(group):
                _score(floats(queries + 4 * head * dim), key_tile, count, dim, scores)
                peak = peaks[head]
                for j in range(count):
                    if softcap:
                        scores[j] = softcap * math.tanh(scores[j] / softcap)
                    peak = max(peak, scores[j])
                keep = exp(peaks[head] - peak)
                peaks[head], totals[head] = peak, keep * totals[head] + _exponentiate(scores, count, peak)
                _mix(scores, value_tile, count, dim, keep, floats(mixed + 4 * head * dim))

        for head in range(group):
            target = ((token * kv_heads + kv_head) * group + head) * dim
            narrow(floats(mixed + 4 * head * dim), totals[head], dim, out, target, dtype)


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    ends: Tensor,
    scale: float,
    softcap: float,
    out: Tensor,
) -> None:
    kv_heads, capacity, dim = keys.shape
    tokens, group = q.shape[0], q.shape[1] // kv_heads
    if not _attend(
        *(q.data_ptr(), *q.stride()[:2], tokens, group),
        *(keys.data_ptr(), values.data_ptr(), kv_heads, capacity, dim),
        *(starts.data_ptr(), ends.data_ptr(), out.data_ptr(), FLOATS[q.dtype]),
        *struct.unpack("2i", struct.pack("2f", scale, softcap)),
        work=q.numel() * TILE,
        scratch_words=2 * (TILE + group) * (dim + 1),
    ):
        raise ValueError(f"every token needs 0 <= start < end <= {capacity}, the capacity of the cache")


@Kernel
def _append(frame: Any) -> None:
    """Sizes are in 16-bit words, so one copy serves every type. A task is one kv head of k or v."""
    places, tokens, kv_heads, capacity, words = ints(frame[0]), frame[1], frame[2], frame[3], frame[4]
    for token in range(tokens):
        if not 0 <= places[token] < capacity:
            refuse(frame)
            return
    while True:
        task = claim_task(frame)
        if task >= 2 * kv_heads:
            return
        at, head = 5 + 4 * (task // kv_heads), task % kv_heads
        cache, new, token_stride, head_stride = frame[at], frame[at + 1], frame[at + 2], frame[at + 3]
        for token in range(tokens):
            source = halves(new + 2 * (token * token_stride + head * head_stride))
            target = halves(cache + 2 * (head * capacity + places[token]) * words)
            for i in range(words):
                target[i] = source[i]


def append(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, places: Tensor) -> None:
    kv_heads, capacity, dim = keys.shape
    words = keys.element_size() // 2
    if not _append(
        *(places.data_ptr(), k.shape[0], kv_heads, capacity, dim * words),
        *(keys.data_ptr(), k.data_ptr(), k.stride(0) * words, k.stride(1) * words),
        *(values.data_ptr(), v.data_ptr(), v.stride(0) * words, v.stride(1) * words),
        work=2 * k.numel(),
    ):
        raise ValueError(f"every place must be at least 0 and below {capacity}, the capacity of the cache")
