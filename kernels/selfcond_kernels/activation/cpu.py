"""The activations in Numba. Each smooth one takes a single exponential, of a number that is at most 0."""

import math
from typing import Any

from torch import Tensor

from selfcond_kernels.activation import KINDS
from selfcond_kernels.dispatch import FLOATS, rows_of
from selfcond_kernels.numba_support import Kernel, claim_scratch, claim_task, widen
from selfcond_kernels.vectors import (
    LANES,
    commit,
    exp,
    if_below,
    inlined,
    load_first,
    magnitude,
    staged,
    store_first,
)

BLOCK = 8192  # elements in a task, counted through the rows
SILU, GELU_TANH, GELU, RELU = map(KINDS.index, ("silu", "gelu_tanh", "gelu", "relu"))
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR
# The normal tail beyond x is exp(-x * x / 2) * t * p(t), with t = 1 / (1 + x / 4). These are the coefficients
# of p, highest first: the interpolant at Chebyshev points for x in [0, 13.2], where exp reaches 0.
TAIL = (
    0.0147429732,
    -0.0526992816,
    0.0275947911,
    0.0610279029,
    -0.0148980633,
    0.101799639,
    0.0666303767,
    0.0967009995,
    0.0993448477,
    0.0997558171,
)


@inlined
def _activated(x: Any, kind: int) -> Any:
    if kind in (SILU, GELU_TANH):  # x * sigmoid(u)
        u = x if kind == SILU else x * (LINEAR + CUBIC * x * x)
        small = exp(0.0 - magnitude(u))
        return x * if_below(x, 0.0, small, 1.0) / (1.0 + small)
    if kind == GELU:
        t = 1.0 / (1.0 + 0.25 * magnitude(x))
        series = TAIL[0] * t
        for coefficient in TAIL[1:]:
            series = (series + coefficient) * t
        tail = exp(-0.5 * x * x) * series
        return x * if_below(x, 0.0, tail, 1.0 - tail)
    x = if_below(x, 0.0, 0.0, x)
    return x if kind == RELU else x * x


@Kernel
def _activate(frame: Any) -> None:
    z, z_stride, up, up_stride, out, out_stride = frame[0], frame[1], frame[2], frame[3], frame[4], frame[5]
    elements, width, dtype, kind = frame[6], frame[7], frame[8], frame[9]
    scratch = claim_scratch(frame)  # [2, BLOCK]
    while True:
        done = claim_task(frame) * BLOCK
        end = min(done + BLOCK, elements)
        if done >= end:
            return
        while done < end:
            token, column = done // width, done % width
            count = min(width - column, end - done)
            source = widen(z, token * z_stride + column, count, dtype, scratch)
            factors = widen(up, token * up_stride + column, count, dtype, scratch + 4 * BLOCK) if up else 0
            target = staged(out, token * out_stride + column, dtype, scratch)
            for i in range(0, count, LANES):
                result = _activated(load_first(source + 4 * i, count - i), kind)
                if up:
                    result *= load_first(factors + 4 * i, count - i)
                store_first(target + 4 * i, count - i, result)
            commit(target, count, out, token * out_stride + column, dtype)
            done += count


def activate(z: Tensor, kind: str, out: Tensor, up: Tensor | None) -> None:
    _activate(
        *(
            *rows_of(z),
            *rows_of(up),
            *rows_of(out),
            z.numel(),
            z.shape[1],
            FLOATS[z.dtype],
            KINDS.index(kind),
        ),
        work=z.numel(),
        scratch_words=0 if z.element_size() == 4 else 2 * BLOCK,
    )
