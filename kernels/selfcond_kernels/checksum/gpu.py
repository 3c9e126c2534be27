"""Checksums in Triton: a program is one tile, and one launch covers every tensor."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from selfcond_kernels.checksum import FIRST, SECOND, STEP, list_tiles
from selfcond_kernels.triton_support import on_device

BLOCK = 2048  # words: eight loads in flight for each thread of eight warps
_STEP, _FIRST, _SECOND = (tl.constexpr(constant % 2**64) for constant in (STEP, FIRST, SECOND))


@triton.jit
def checksum_kernel(tiles: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    tile = tl.program_id(0)
    words = tl.load(tiles + 2 * tile).to(tl.pointer_type(tl.uint64))
    count = tl.load(tiles + 2 * tile + 1).to(tl.int32)
    total = tl.zeros([BLOCK], tl.uint64)
    first = count * 0
    while first < count:
        places = first + tl.arange(0, BLOCK)
        word = tl.load(words + places, places < count) + places.to(tl.uint64) * _STEP
        word = (word ^ (word >> 30)) * _FIRST
        word = (word ^ (word >> 27)) * _SECOND
        total += tl.where(places < count, word ^ (word >> 31), 0)
        first += BLOCK
    tl.store(sums + tile, tl.sum(total).to(tl.int64, bitcast=True))


def checksum(tensors: Sequence[Tensor]) -> Tensor:
    tiles = list_tiles(tensors).to(tensors[0].device, non_blocking=True)
    sums = tiles.new_empty(len(tiles))
    with on_device(tiles):
        checksum_kernel[(len(tiles),)](tiles, sums, BLOCK, num_warps=8)
    return sums
