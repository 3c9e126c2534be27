"""Pooling in Numba: a task is one sentence's rows over a block of columns."""

from typing import Any

import numpy as np
from torch import Tensor

from selfcond_kernels.dispatch import FLOATS
from selfcond_kernels.numba_support import (
    BF16,
    FP16,
    FP32,
    Kernel,
    claim_scratch,
    claim_task,
    floats,
    helper,
    ints,
    narrow,
    read,
    refuse,
)

BLOCK = 4096  # columns whose running result stays in the L1 cache


@helper
def _larger(a: float, b: float) -> float:
    return a if (a > b) | (a != a) else b


@helper
def _fold(z: int, stride: int, rows: int, count: int, dtype: int, mean: int, pooled: Any) -> None:
    """Pool up to four rows, which memory serves faster together. The first stands in for missing ones."""
    second, third, fourth = stride * (rows > 1), 2 * stride * (rows > 2), 3 * stride * (rows > 3)
    if mean:
        zero = np.float32(0)
        for i in range(count):
            b, c, d = read(z, second + i, dtype), read(z, third + i, dtype), read(z, fourth + i, dtype)
            rest = (b if rows > 1 else zero) + (c if rows > 2 else zero) + (d if rows > 3 else zero)
            pooled[i] += read(z, i, dtype) + rest
    else:
        for i in range(count):
            b, c, d = read(z, second + i, dtype), read(z, third + i, dtype), read(z, fourth + i, dtype)
            pooled[i] = _larger(pooled[i], _larger(_larger(read(z, i, dtype), b), _larger(c, d)))


@Kernel
def _pool(frame: Any) -> None:
    z, z_stride, tokens, width, dtype = frame[0], frame[1], frame[2], frame[3], frame[4]
    starts, ends, sentences = ints(frame[5]), ints(frame[6]), frame[7]
    out, out_stride, mean, last = frame[8], frame[9], frame[10], frame[11]
    pooled = floats(claim_scratch(frame))
    blocks = (width + BLOCK - 1) // BLOCK
    while True:
        task = claim_task(frame)
        if task >= sentences * blocks:
            return
        sentence, column = task // blocks, task % blocks * BLOCK
        count = min(BLOCK, width - column)
        start, end = starts[sentence], ends[sentence]
        if not 0 <= start < end <= tokens:
            refuse(frame)
            return
        for i in range(count):
            pooled[i] = np.float32(0 if mean else -np.inf)
        for token in range(end - 1 if last else start, end, 4):
            first, rows = token * z_stride + column, end - token
            # A constant type in each call gives each type a loop of its own, which vectorises.
            if dtype == FP32:
                _fold(z + 4 * first, z_stride, rows, count, FP32, mean, pooled)
            elif dtype == FP16:
                _fold(z + 2 * first, z_stride, rows, count, FP16, mean, pooled)
            else:
                _fold(z + 2 * first, z_stride, rows, count, BF16, mean, pooled)
        divisor = np.float32(end - start if mean else 1)
        narrow(pooled, divisor, count, out, sentence * out_stride + column, dtype)


def pool(z: Tensor, starts: Tensor, ends: Tensor, out: Tensor, mode: str) -> None:
    if not _pool(
        *(z.data_ptr(), z.stride(0), *z.shape, FLOATS[z.dtype]),
        *(starts.data_ptr(), ends.data_ptr(), out.shape[0]),
        *(out.data_ptr(), out.stride(0), mode == "mean", mode == "last"),
        work=z.numel(),
        scratch_words=BLOCK,
    ):
        raise ValueError(f"every sentence needs 0 <= start < end <= {z.shape[0]}, the number of rows in z")
