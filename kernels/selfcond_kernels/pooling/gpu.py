"""Pooling in Triton: a program is one sentence's rows over a block of columns."""

import triton
import triton.language as tl
from torch import Tensor

from selfcond_kernels.triton_support import ALL_REGISTERS, narrow, on_device

BLOCK = 512  # columns: 16 bytes of bf16 for each thread of two warps
ROWS = 8  # loads in flight per thread


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["starts", "ends"])
def pool_kernel(
    z: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    z_stride: tl.tensor,
    out_stride: tl.tensor,
    MODE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    sentence = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start = tl.maximum(tl.load(starts + sentence), 0).to(tl.int64)
    end = tl.minimum(tl.load(ends + sentence), tokens).to(tl.int64)
    NEUTRAL: tl.constexpr = 0.0 if MODE == "mean" else -float("inf")

    pooled = tl.full([BLOCK], NEUTRAL, tl.float32)
    token = tl.maximum(start, end - 1) if MODE == "last" else start
    while token < end:
        for i in tl.static_range(ROWS):
            inside = columns < tl.where(token + i < end, width, 0)
            row = tl.load(z + (token + i) * z_stride + columns, inside).to(tl.float32)
            row = tl.where(inside, row, NEUTRAL)
            pooled = pooled + row if MODE == "mean" else tl.maximum(pooled, row, tl.PropagateNan.ALL)
        token += ROWS
    if MODE == "mean":
        pooled /= (end - start).to(tl.float32)
    tl.store(out + sentence * out_stride + columns, narrow(pooled, out.dtype.element_ty), columns < width)


def pool(z: Tensor, starts: Tensor, ends: Tensor, out: Tensor, mode: str) -> None:
    sentences, width = out.shape
    with on_device(z):
        pool_kernel[sentences, triton.cdiv(width, BLOCK)](
            *(z, starts, ends, out, *z.shape, z.stride(0), out.stride(0), mode, BLOCK, ROWS),
            num_warps=2,
            maxnreg=ALL_REGISTERS,
        )
