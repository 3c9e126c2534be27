"""Tile shapes of the fused linear kernel. `python -m bench.fused_linear --tune` ranks them on a GPU."""

import functools
import math
from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def fitted(self, element_size: int, shared_memory: int) -> "Tile":
        """Made shallower until its pipeline fits a device's shared memory."""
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


def tiles_for(element_size: int) -> tuple[Tile, ...]:
    return FP32_TILES if element_size == 4 else HALF_TILES


@functools.lru_cache(maxsize=4096)
def choose_tile(tokens: int, width: int, element_size: int, multiprocessors: int) -> Tile:
    """The tile with which the busiest multiprocessor loads the least."""

    def loads(tile: Tile) -> int:
        programs = math.ceil(tokens / tile.rows) * math.ceil(width / tile.columns)
        return math.ceil(programs / multiprocessors) * (tile.rows + tile.columns)

    return min(tiles_for(element_size), key=loads)
