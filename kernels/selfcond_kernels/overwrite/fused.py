"""A linear layer in Triton, with the overwrite as its epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from selfcond_kernels.overwrite.gpu import _apply, _jit, _span
from selfcond_kernels.overwrite.tiles import Tile, choose_tile
from selfcond_kernels.triton_support import ALL_REGISTERS, dot, limits, narrow, on_device

BAND = 8  # rows of tiles that run together, so that they share weights in the L2 cache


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
    BAND: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    band_size = BAND * tl.cdiv(width, COLUMNS)
    band, within = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(tokens, ROWS) - band * BAND, BAND)
    top, left = (band * BAND + within % height) * ROWS, within // height * COLUMNS
    rows, columns, depths = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    real_rows, real_columns = (rows < tokens)[:, None], (columns < width)[None, :]

    x += rows.to(tl.int64)[:, None] * FEATURES + depths[None, :]
    weight += columns.to(tl.int64)[None, :] * out_stride + depths.to(tl.int64)[:, None] * in_stride
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, FEATURES, DEPTH):
        x_mask, weight_mask = real_rows, real_columns
        if FEATURES % DEPTH:
            x_mask = x_mask & (depths < FEATURES - done)[None, :]
            weight_mask = weight_mask & (depths < FEATURES - done)[:, None]
        total = dot(tl.load(x, x_mask, 0.0), tl.load(weight, weight_mask, 0.0), total, PRECISION)
        x += DEPTH
        weight += DEPTH * tl.cast(in_stride, tl.int64)
    if bias is not None:
        total += tl.load(bias + columns[None, :], real_columns, 0.0).to(tl.float32)
    z += rows.to(tl.int64)[:, None] * width
    tl.store(z + columns[None, :], narrow(total, z.dtype.element_ty), real_rows & real_columns)

    # The epilogue patches the tile just stored, which is still in cache. In registers, every entry would
    # cost a pass over the whole tile. First bisect long spans to within a chunk of the tile's first column.
    CHUNK: tl.constexpr = 8 if ROWS > 32 else 32
    begin, end = _span(spans, tl.load(slots + rows, rows < tokens, -1), slot_count, entries)
    high = end
    while tl.max(high - begin) > CHUNK:
        middle, searching = begin + (high - begin) // 2, begin < high
        below = tl.load(units + middle, searching, left) < left
        begin, high = tl.where(below, middle + 1, begin), tl.where(searching & ~below, middle, high)
    tl.debug_barrier()  # other threads stored the elements that this one patches
    right = tl.minimum(left + COLUMNS, width)
    more = True
    while more:
        entry = begin[:, None] + tl.arange(0, CHUNK)[None, :]
        unit = tl.load(units + entry, entry < end[:, None], right)
        _apply(z + unit, scale + entry, shift + entry, (unit >= left) & (unit < right))
        begin += CHUNK
        more = tl.min(tl.max(unit, 1)) < right  # some row's whole chunk lay before the tile's end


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
    multiprocessors, shared_memory = limits(x.device)
    tile = tile or choose_tile(tokens, width, x.element_size(), multiprocessors)
    tile = tile.fitted(x.element_size(), shared_memory)
    tf32 = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    with on_device(x):
        linear_kernel[(triton.cdiv(tokens, tile.rows) * triton.cdiv(width, tile.columns),)](
            *(x, weight, bias, z, slots, spans, units, scale, shift),
            *(len(spans), len(units), tokens, width, *weight.stride()),
            *(features, tile.rows, tile.columns, tile.depth, BAND, "tf32" if tf32 else "ieee"),
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=ALL_REGISTERS,
        )
    return z
