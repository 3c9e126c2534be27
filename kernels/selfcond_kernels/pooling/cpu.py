"""Pooling in Numba: a task is one sentence's rows over a block of columns."""

from typing import Any

import numpy as np
from torch import Tensor

from selfcond_kernels.dispatch import FLOATS
from selfcond_kernels.numba_support import (
    Kernel,
    claim_scratch,
    claim_task,
    floats,
    ints,
    refuse,
    widen,
    write,
)

BLOCK = 4096  # columns whose running result stays in the L1 cache


@Kernel
def _pool(frame: Any) -> None:
    z, z_stride, tokens, width, dtype = frame[0], frame[1], frame[2], frame[3], frame[4]
    starts, ends, sentences = ints(frame[5]), ints(frame[6]), frame[7]
    out, out_stride, mean, last = frame[8], frame[9], frame[10], frame[11]
    scratch = claim_scratch(frame)
    pooled = floats(scratch + 4 * BLOCK)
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
        for token in range(end - 1 if last else start, end):
            row = floats(widen(z, token * z_stride + column, count, dtype, scratch))
            if mean:
                for i in range(count):
                    pooled[i] += row[i]
            else:
                for i in range(count):
                    new, old = row[i], pooled[i]
                    pooled[i] = new if (new > old) | (new != new) else old
        divisor = np.float32(end - start if mean else 1)
        for i in range(count):
            write(out, sentence * out_stride + column + i, dtype, pooled[i] / divisor)


def pool(z: Tensor, starts: Tensor, ends: Tensor, out: Tensor, mode: str) -> None:
    if not _pool(
        *(z.data_ptr(), z.stride(0), *z.shape, FLOATS[z.dtype]),
        *(starts.data_ptr(), ends.data_ptr(), out.shape[0]),
        *(out.data_ptr(), out.stride(0), mode == "mean", mode == "last"),
        work=z.numel(),
        scratch_words=2 * BLOCK,
    ):
        raise ValueError(f"every sentence needs 0 <= start < end <= {z.shape[0]}, the number of rows in z")
