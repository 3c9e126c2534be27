"""A linear layer in Triton with the overwrite as its epilogue. A TMA tile runs in `fused_tma` instead.

TMA tiles need sm_90, fp16 or bf16, and contiguous rows or columns that are aligned to 16 bytes. fp32 uses
TF32 only if torch allows it. The tile depends on the number of tokens, so a row's rounding can depend on its
batch.

The decode loop does not use this kernel by default. On an H100 it was up to 18% slower than cuBLAS and a
separate write, and it rules out lean blocks.
"""

import torch
import triton.language as tl
from torch import Tensor

from selfcond_kernels.overwrite import fused_tma
from selfcond_kernels.overwrite.epilogue import corner, patch, store
from selfcond_kernels.overwrite.gpu import _jit
from selfcond_kernels.overwrite.tiles import Tile, choose_tile
from selfcond_kernels.triton_support import ALL_REGISTERS, dot, limits, on_device


@_jit
def linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    z: tl.tensor,
    slots: tl.tensor,
    spans: tl.tensor,
    units: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    slot_count: tl.tensor,
    entries: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    in_stride: tl.tensor,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program for each tile, on any strides."""
    top, left = corner(tl.program_id(0), tokens, width, ROWS, COLUMNS)
    rows, columns, depths = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    x += rows.to(tl.int64)[:, None] * FEATURES + depths[None, :]
    weight += columns.to(tl.int64)[None, :] * out_stride + depths.to(tl.int64)[:, None] * in_stride
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, FEATURES, DEPTH):
        x_mask, weight_mask = (rows < tokens)[:, None], (columns < width)[None, :]
        if FEATURES % DEPTH:
            x_mask = x_mask & (depths < FEATURES - done)[None, :]
            weight_mask = weight_mask & (depths < FEATURES - done)[:, None]
        total = dot(tl.load(x, x_mask, 0.0), tl.load(weight, weight_mask, 0.0), total, PRECISION)
        x += DEPTH
        weight += DEPTH * tl.cast(in_stride, tl.int64)
    store(z, total, bias, top, left, tokens, width)
    patch(z, (slots, spans, units, scale, shift, slot_count, entries), rows, left, tokens, width, COLUMNS)


def tile_for(x: Tensor, weight: Tensor) -> Tile:
    """Choose the tile for this input and weight. The tile also decides which kernel runs."""
    tma = fused_tma.takes(x, weight)
    return choose_tile(len(x), *weight.shape, x.element_size(), limits(x.device)[0], tma)


def linear_overwrite(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slots: Tensor,
    spans: Tensor,
    units: Tensor,
    scale: Tensor,
    shift: Tensor,
    tile: Tile | None = None,
) -> Tensor:
    tokens, (width, features) = len(x), weight.shape
    z = x.new_empty(tokens, width)
    if not z.numel():
        return z
    tile = (tile or tile_for(x, weight)).fitted(x.element_size(), limits(x.device)[1])
    epilogue = bias, z, slots, spans, units, scale, shift, len(spans), len(units), tokens, width
    with on_device(x):
        if tile.tma:
            fused_tma.launch(x, weight, epilogue, tile)
            return z
        tf32 = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        linear_kernel[(tile.needed(tokens, width),)](
            *(x, weight, *epilogue, *weight.stride()),
            *(features, tile.rows, tile.columns, tile.depth, "tf32" if tf32 else "ieee"),
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=ALL_REGISTERS,
        )
    return z
