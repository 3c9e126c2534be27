"""The residual add and norm in Numba: a task is a few rows."""

from typing import Any

from torch import Tensor

from selfcond_kernels.dispatch import FLOATS, address, float_bits, rows_of
from selfcond_kernels.norm.row import normalise
from selfcond_kernels.numba_support import Kernel, claim_scratch, claim_task, from_bits, widen
from selfcond_kernels.vectors import LANES, commit, load_first, staged, store_first

ROWS = 8  # per task


@Kernel
def _add_norm(frame: Any) -> None:
    x, x_stride, delta, delta_stride = frame[0], frame[1], frame[2], frame[3]
    out, out_stride, weight, bias = frame[4], frame[5], frame[6], frame[7]
    tokens, width, dtype, centred = frame[8], frame[9], frame[10], frame[11] != 0
    eps, multiplier = from_bits(frame[12]), from_bits(frame[13])
    scratch = claim_scratch(frame)  # [2, width]
    while True:
        first = claim_task(frame) * ROWS
        if first >= tokens:
            return
        for token in range(first, min(first + ROWS, tokens)):
            if delta:
                row = widen(x, token * x_stride, width, dtype, scratch)
                change = widen(delta, token * delta_stride, width, dtype, scratch + 4 * width)
                for i in range(0, width, LANES):
                    old, added = load_first(row + 4 * i, width - i), load_first(change + 4 * i, width - i)
                    store_first(row + 4 * i, width - i, old + multiplier * added)
                commit(row, width, x, token * x_stride, dtype)
            if out:
                row = widen(x, token * x_stride, width, dtype, scratch)
                target = staged(out, token * out_stride, dtype, scratch)
                normalise(row, target, width, weight, bias, eps, centred)
                commit(target, width, out, token * out_stride, dtype)


def add_norm(
    x: Tensor,
    delta: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    out: Tensor | None,
    multiplier: float,
) -> None:
    _add_norm(
        *(*rows_of(x), *rows_of(delta), *rows_of(out), address(weight), address(bias)),
        *(*x.shape, FLOATS[x.dtype], centred, float_bits(eps), float_bits(multiplier)),
        work=x.numel(),
        scratch_words=0 if x.element_size() == 4 else 2 * x.shape[1],
    )
