"""The fused linear on sm_90: loads by TMA, a program on each multiprocessor, and split-K for few tiles.

The descriptors are made on the host and passed by value, and no kernel keeps state or uses atomics. So a
call can be captured in a CUDA graph, and gives the same bits every time.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from selfcond_kernels.overwrite.epilogue import corner, patch, store
from selfcond_kernels.overwrite.gpu import _jit
from selfcond_kernels.overwrite.tiles import Tile
from selfcond_kernels.triton_support import ALL_REGISTERS, bound, dot, is_hopper, limits

SUM_TILE = Tile(4, 256, 1, 4, 1)  # This is the tile of the kernel that adds up the splits.


@_jit
def persistent_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,  # [in, out] if TRANSPOSED, else [out, in]
    bias: tl.tensor,
    z: tl.tensor,  # with splits, their fp32 sums [SPLITS, tokens, width], which are not forced
    slots: tl.tensor,
    spans: tl.tensor,
    units: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    slot_count: tl.tensor,
    entries: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPS: tl.constexpr,
    SPLITS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """The programs take turns at the splits of the tiles. TMA reads zeros past an edge."""
    first, programs = tl.program_id(0), tl.num_programs(0)
    tiles = tl.cdiv(tokens, ROWS) * tl.cdiv(width, COLUMNS)
    # wgmma needs 64 rows, so with fewer the weights take the left side of the product.
    SWAPPED: tl.constexpr = ROWS < 64
    # Flattened, the two loops are one pipeline, which loads for the next tile while this one is stored.
    for work in tl.range(bound(first), bound(tiles * SPLITS), bound(programs), flatten=True):
        top, left = corner(work % tiles, tokens, width, ROWS, COLUMNS)
        split = work // tiles
        total = tl.zeros([COLUMNS, ROWS] if SWAPPED else [ROWS, COLUMNS], tl.float32)
        for step in range(STEPS):
            done = (split * STEPS + step) * DEPTH
            a = x.load([top, done])
            if SWAPPED:
                b = weight.load([done, left]).T if TRANSPOSED else weight.load([left, done])
                total = dot(b, a.T, total, "ieee")
            else:
                b = weight.load([done, left]) if TRANSPOSED else weight.load([left, done]).T
                total = dot(a, b, total, "ieee")
        out = z + split.to(tl.int64) * tokens * width
        store(out, total.T if SWAPPED else total, bias, top, left, tokens, width)

    # A barrier would stop the pipeline, so the units are forced afterwards, in several tiles at once.
    if SPLITS == 1:
        TOGETHER: tl.constexpr = 4 if ROWS > 64 else 1
        conditions = slots, spans, units, scale, shift, slot_count, entries
        row = tl.arange(0, TOGETHER * ROWS)
        while first < tiles:
            tile = first + row // ROWS * programs
            tops, lefts = corner(tl.minimum(tile, tiles - 1), tokens, width, ROWS, COLUMNS)
            rows = tl.where(tile < tiles, tops + row % ROWS, tokens)
            patch(z, conditions, rows, lefts, tokens, width, COLUMNS)
            first += TOGETHER * programs


@_jit
def sum_kernel(
    sums: tl.tensor,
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Add up sums [SPLITS, tokens, width] in order, then the bias, and only then force the units."""
    top, left = corner(tl.program_id(0), tokens, width, ROWS, COLUMNS)
    rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)[None, :]
    real = (rows < tokens)[:, None] & (columns < width)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + (split * tokens + rows).to(tl.int64)[:, None] * width + columns, real, 0.0)
    store(z, total, bias, top, left, tokens, width)
    patch(z, (slots, spans, units, scale, shift, slot_count, entries), rows, left, tokens, width, COLUMNS)


def _addressable(matrix: Tensor) -> bool:
    """TMA reads rows of adjacent elements that start at multiples of 16 bytes and do not overlap."""
    (apart, adjacent), size = matrix.stride(), matrix.element_size()
    return adjacent == 1 and 0 < matrix.shape[1] <= apart and apart * size % 16 == matrix.data_ptr() % 16 == 0


def takes(x: Tensor, weight: Tensor) -> bool:
    """Whether these kernels can multiply this input and weight. Tensor cores have no exact fp32."""
    if x.element_size() != 2 or not is_hopper(x.device):
        return False
    return _addressable(x) and (_addressable(weight) or _addressable(weight.T))


def launch(x: Tensor, weight: Tensor, epilogue: tuple[Any, ...], tile: Tile) -> None:
    """`epilogue` holds the kernels' arguments from `bias` to `width`."""
    tokens, (width, features) = len(x), weight.shape
    transposed = not _addressable(weight)
    weight, block = (
        (weight.T, [tile.depth, tile.columns]) if transposed else (weight, [tile.columns, tile.depth])
    )
    sums = x.new_empty(tile.splits, tokens, width, dtype=torch.float32) if tile.splits > 1 else None
    persistent_kernel[(min(tile.needed(tokens, width) * tile.splits, limits(x.device)[0]),)](
        TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(weight, block),
        *(epilogue if sums is None else (None, sums, *epilogue[2:])),
        *(tile.rows, tile.columns, tile.depth, tile.steps(features), tile.splits, transposed),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=ALL_REGISTERS,
    )
    if sums is not None:
        sum_kernel[(SUM_TILE.needed(tokens, width),)](
            sums, *epilogue, SUM_TILE.rows, SUM_TILE.columns, tile.splits, num_warps=SUM_TILE.warps
        )
