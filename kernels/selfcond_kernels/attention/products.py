"""The little matmuls of attention on the CPU, on fp32 at raw addresses, with their sums in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from selfcond_kernels.numba_support import floats, helper
from selfcond_kernels.vectors import (
    LANES,
    VECTOR,
    WIDE,
    emit_load,
    emit_splat,
    emit_store,
    emit_zips,
    evens,
    inlined,
    instruction,
    load,
    load_first,
    odds,
    prefetch,
    splat,
    store,
)

PANEL = 2 * LANES  # queries that lie side by side in the lanes
LINE = 4 * PANEL  # bytes of one number for each of them
HEIGHT = 8 if WIDE else 2  # lines of a product whose sums fit the registers


def _at(builder: Any, address: Any, index: Any, stride: Any) -> Any:
    index, stride = (address.type(x) if isinstance(x, int) else x for x in (index, stride))
    return builder.add(address, builder.mul(index, stride))


@instruction(types.void, *[types.int64] * 7, types.boolean, VECTOR, VECTOR)
def multiply(
    builder: Any, a: Any, height: Any, down: Any, depth: Any, along: Any, b: Any, c: Any, add: Any, *keep: Any
) -> None:
    """c [HEIGHT, PANEL] = a [height, depth] @ b [depth, PANEL], plus keep * c if `add`.

    `down` and `along` are the strides of a in bytes. Its last row stands in for those past `height`.
    """
    last = builder.sub(height, height.type(1))
    numbers = [
        builder.select(builder.icmp_signed("<", last.type(m), last), last.type(m), last)
        for m in range(HEIGHT)
    ]
    rows = [_at(builder, a, number, down) for number in numbers]
    sums = [cgutils.alloca_once_value(builder, keep[0].type(None)) for _ in range(2 * HEIGHT)]
    targets = [_at(builder, c, i, 4 * LANES) for i in range(2 * HEIGHT)]
    with builder.if_then(add):
        for i, total in enumerate(sums):
            builder.store(builder.fmul(emit_load(builder, targets[i]), keep[i % 2]), total)
    with cgutils.for_range(builder, depth) as loop:
        line = _at(builder, b, loop.index, LINE)
        halves = [emit_load(builder, _at(builder, line, half, 4 * LANES)) for half in range(2)]
        for m, row in enumerate(rows):
            pointer = builder.inttoptr(_at(builder, row, loop.index, along), ir.FloatType().as_pointer())
            factor = emit_splat(builder, builder.load(pointer))
            for half, total in zip(halves, sums[2 * m : 2 * m + 2], strict=True):
                product = builder.fmul(factor, half, flags=("contract",))
                builder.store(builder.fadd(builder.load(total), product, flags=("contract",)), total)
    for target, total in zip(targets, sums, strict=True):
        emit_store(builder, target, builder.load(total))


@instruction(types.void, *[types.int64] * 4)
def _transpose(builder: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> None:
    """A square of LANES by LANES. Four perfect shuffles of its rows transpose it."""
    rows = [emit_load(builder, _at(builder, source, i, source_stride)) for i in range(LANES)]
    for _ in range(4):
        rows = [half(builder, rows[i], rows[i + LANES // 2]) for i in range(LANES // 2) for half in emit_zips]
    for i, row in enumerate(rows):
        emit_store(builder, _at(builder, target, i, target_stride), row)


@inlined
def _fold(a: Any, b: Any) -> Any:
    """Sums of neighbouring lanes: those of a, then those of b."""
    return evens(a, b) + odds(a, b)


@inlined
def _fetch_four(ahead: int, step: int) -> int:
    """Spread among the loads, prefetches keep the memory busy while the sums are worked out."""
    for i in range(4):
        prefetch(ahead + i * step)
    return ahead + 4 * step


@inlined
def _four_dots(
    query: int, keys: int, first: int, count: int, dim: int, ahead: int, step: int
) -> tuple[Any, int]:
    """Four lanes of partial sums for each of four keys. The last key stands in for those past `count`."""
    k0, k1 = keys + 4 * dim * min(first, count - 1), keys + 4 * dim * min(first + 1, count - 1)
    k2, k3 = keys + 4 * dim * min(first + 2, count - 1), keys + 4 * dim * min(first + 3, count - 1)
    s0 = s1 = s2 = s3 = splat(0.0)
    for i in range(0, dim, LANES):
        x, ahead = load(query + 4 * i), _fetch_four(ahead, step)
        s0 += x * load_first(k0 + 4 * i, dim - i)
        s1 += x * load_first(k1 + 4 * i, dim - i)
        s2 += x * load_first(k2 + 4 * i, dim - i)
        s3 += x * load_first(k3 + 4 * i, dim - i)
    return _fold(_fold(s0, s1), _fold(s2, s3)), ahead


@inlined
def dots(query: int, keys: int, count: int, dim: int, ahead: int, step: int) -> tuple[Any, int]:
    """keys [count, dim] @ query, a key to a lane. The query is padded with zeros to whole vectors.

    For each vector read it prefetches at `ahead` and moves that on by `step`, and returns where it got to.
    """
    s0 = s1 = s2 = s3 = splat(0.0)
    for first in range(0, LANES, 4):
        s0, s1, s2 = s1, s2, s3
        if first < count:
            s3, ahead = _four_dots(query, keys, first, count, dim, ahead, step)
    return _fold(_fold(s0, s1), _fold(s2, s3)), ahead


@inlined
def mix(weights: int, values: int, count: int, dim: int, keep: Any, mixed: int, ahead: int, step: int) -> int:
    """mixed = keep * mixed + weights @ values [count, dim], padded to four vectors. Prefetches as `dots`."""
    for i in range(0, dim, 4 * LANES):
        at, left = mixed + 4 * i, dim - i
        m0, m1, m2, m3 = keep * load(at), keep * load(at + 64), keep * load(at + 128), keep * load(at + 192)
        for j in range(count):
            weight, row = floats(weights)[j], values + 4 * (j * dim + i)
            ahead = _fetch_four(ahead, step)
            m0 += weight * load_first(row, left)
            m1 += weight * load_first(row + 64, left - LANES)
            m2 += weight * load_first(row + 128, left - 2 * LANES)
            m3 += weight * load_first(row + 192, left - 3 * LANES)
        store(at, m0)
        store(at + 64, m1)
        store(at + 128, m2)
        store(at + 192, m3)
    return ahead


@helper
def turn(rows: int, pitch: int, lines: int, dim: int, back: bool) -> None:
    """rows [PANEL, dim], `pitch` bytes apart, into lines [dim, PANEL], or back."""
    for row in range(0, PANEL, LANES):
        for i in range(0, dim, LANES):
            a, b = rows + row * pitch + 4 * i, lines + i * LINE + 4 * row
            _transpose(b if back else a, LINE if back else pitch, a if back else b, pitch if back else LINE)
