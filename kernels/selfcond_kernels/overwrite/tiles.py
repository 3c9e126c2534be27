"""Tile shapes of the fused linear. `python -m bench.fused_linear --tune` ranks them on a GPU."""

import functools
import math
from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False  # The persistent TMA kernel runs this tile.
    splits: int = 1  # The input features are split in this many parts, each with its own program.

    def needed(self, tokens: int, width: int) -> int:
        """How many such tiles cover the output."""
        return -(-tokens // self.rows) * -(-width // self.columns)

    def steps(self, features: int) -> int:
        """Return the number of steps along the input features in one split."""
        return -(-features // (self.depth * self.splits))

    def fitted(self, element_size: int, shared_memory: int) -> "Tile":
        """Return this tile, made shallower until its pipeline fits a device's shared memory."""
        depth = self.depth
        while self.stages * (self.rows + self.columns) * depth * element_size >= shared_memory:
            depth //= 2
        return self._replace(depth=depth)


# Smallest first. Few tokens are bound by reading the weights, so their tiles are deep and keep many loads
# in flight; many tokens are bound by the tensor cores, so theirs are large.
HALF_TILES = (
    Tile(16, 16, 128, 2, 8),
    Tile(32, 32, 256, 4, 5),
    Tile(32, 64, 128, 4, 6),
    Tile(32, 128, 128, 4, 4),
    Tile(64, 32, 128, 4, 6),
    Tile(64, 64, 128, 4, 5),
    Tile(64, 128, 128, 4, 4),
    Tile(128, 128, 64, 8, 5),
    Tile(128, 256, 64, 8, 4),
)
FP32_TILES = (Tile(16, 32, 32, 4, 4), Tile(64, 64, 16, 4, 3), Tile(128, 64, 16, 8, 3))
TMA_TILES = (
    Tile(16, 64, 256, 4, 5, True),
    Tile(32, 64, 256, 4, 4, True),
    Tile(32, 128, 128, 4, 5, True),
    Tile(64, 64, 128, 4, 6, True),
    Tile(64, 128, 128, 4, 4, True),
    Tile(128, 128, 64, 8, 5, True),
    Tile(128, 256, 64, 8, 3, True),
)
SPLITS = (2, 4, 8)
LAUNCH_BYTES = 80_000  # an estimate of what a multiprocessor could load in the time of one more launch


def tiles_for(element_size: int, tma: bool) -> tuple[Tile, ...]:
    if tma:
        # A tile's output passes through shared memory beside the pipeline. The largest has no room for fp32.
        return (*TMA_TILES, *(tile._replace(splits=splits) for splits in SPLITS for tile in TMA_TILES[:-1]))
    return FP32_TILES if element_size == 4 else HALF_TILES


@functools.lru_cache(maxsize=4096)
def choose_tile(
    tokens: int, width: int, features: int, element_size: int, multiprocessors: int, tma: bool
) -> Tile:
    """The tile with which the busiest multiprocessor moves the fewest bytes."""

    def traffic(tile: Tile) -> int:
        turns = math.ceil(tile.needed(tokens, width) * tile.splits / multiprocessors)
        loads = (tile.rows + tile.columns) * math.ceil(features / tile.splits) * element_size
        if tile.splits == 1:
            return turns * loads
        return turns * (loads + 2 * 4 * min(tokens, tile.rows) * tile.columns) + LAUNCH_BYTES  # fp32 sums

    return min(tiles_for(element_size, tma), key=traffic)
