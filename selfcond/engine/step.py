"""The inputs of one forward pass over the concatenated tokens of many rows, and their key/value cache."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from selfcond.conditions.bank import UNFORCED, slot_at
from selfcond.engine.attention import AttentionWindow
from selfcond_kernels.attention import attend


class Chunk(NamedTuple):
    """The tokens that one row feeds to a step."""

    ids: Sequence[int]
    position: int  # the position of the first token
    base: int  # the row's first address in the cache
    slot: int = UNFORCED  # the slot of the row's condition in the bank
    forced: range = range(2**31 - 1)  # the positions that the condition acts on


class KVCache:
    """Each layer's keys and values [kv_heads, size, dim]. If `pages` is set, it is the page table.

    With `is_shared`, all layers use the same memory, so the cache is valid only within one step.
    """

    def __init__(
        self, size: int, windows: dict[int, AttentionWindow], tile: int, is_shared: bool = False
    ) -> None:
        self.size, self.windows, self.is_shared = size, windows, is_shared
        self.tile = tile  # the most tokens of a row that attend together
        self.pages: Tensor | None = None
        self.borrowed: dict[int, int] = {}  # as in `AttentionLayout`
        self.layers: dict[object, tuple[Tensor, Tensor]] = {}  # allocated as the layers first run

    def of(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return the layer's cached keys and values, allocated to suit k and v [tokens, kv_heads, dim]."""
        key = (k.shape[1:], v.shape[1:]) if self.is_shared else layer
        if key not in self.layers:
            keys, values = (v.new_empty(new.shape[1], self.size, new.shape[2]) for new in (k, v))
            self.layers[key] = keys, values
        return self.layers[key]

    def bytes_per_token(self) -> dict[torch.device, int]:
        sizes: dict[torch.device, int] = defaultdict(int)
        for keys, values in self.layers.values():
            sizes[keys.device] += keys[:, 0].nbytes + values[:, 0].nbytes
        return sizes


class Shape(NamedTuple):
    tokens: int
    rows: int
    tiles: int  # 0 where each row feeds one token

    @classmethod
    def of(cls, chunks: Sequence[Chunk], tile: int) -> "Shape":
        tokens = sum(len(chunk.ids) for chunk in chunks)
        tiles = 0 if tokens == len(chunks) else sum(-(-len(chunk.ids) // tile) for chunk in chunks)
        return cls(tokens, len(chunks), tiles)


class Step:
    """All the inputs of a pass of one shape, in one tensor that `fill` writes with one copy.

    No address changes from one fill to the next, so a CUDA graph or a CPU tape can replay the pass.
    """

    def __init__(self, cache: KVCache, shape: Shape, device: torch.device) -> None:
        self.cache, self.shape = cache, shape
        self._windows = list(dict.fromkeys(cache.windows.values()))
        sizes = [shape.rows, 2 * shape.tiles] + [shape.tokens] * (5 + len(self._windows))
        firsts = np.cumsum([0] + [(size + 3) & -4 for size in sizes]).tolist()  # each aligned to 16 bytes
        self._parts = [slice(first, first + size) for first, size in zip(firsts, sizes, strict=False)]
        self._words = torch.empty(firsts[-1], dtype=torch.int32, device=device)
        self.last, tiles, self.ids, self.positions, self.slots, self.places, self._ends, *starts = (
            self._words[part] for part in self._parts
        )
        self._tiles = tiles.view(-1, 2) if shape.tiles else None
        self._starts = dict(zip(self._windows, starts, strict=True))
        self.kept: dict[Any, Any] = {}  # the lean blocks' buffers and tapes for this shape

    def fill(self, chunks: Sequence[Chunk]) -> "Step":
        """Load the chunks, which must have exactly the step's tokens. They may need fewer rows and tiles."""
        ids, positions, bases, slots, forced = zip(*chunks, strict=True)
        counts = np.array([len(part) for part in ids])
        ends = counts.cumsum()
        starts, stops = [span.start for span in forced], [span.stop for span in forced]
        by_row = np.array([positions - (ends - counts), bases, slots, starts, stops])
        position, base, slot, start, stop = np.repeat(by_row, counts, axis=1)
        position += np.arange(self.shape.tokens)
        slot = slot_at(position, slot, start, stop)
        tiles = [
            number
            for end, count in (zip(ends.tolist(), counts.tolist(), strict=True) if self.shape.tiles else ())
            for first in range(end - count, end, self.cache.tile)
            for number in (first, min(self.cache.tile, end - first))
        ]
        columns: list[Any] = [ends[: self.shape.rows] - 1, tiles, [token for part in ids for token in part]]
        columns += [position, slot, base + position, base + position + 1]
        columns += [base + window.first(position) for window in self._windows]
        words = np.zeros(len(self._words), np.int32)
        for part, column in zip(self._parts, columns, strict=True):
            words[part][: len(column)] = column
        self._words.copy_(torch.from_numpy(words), non_blocking=True)
        return self

    def attend(self, layer: int, q: Tensor, keys: Tensor, values: Tensor, **scoring: Any) -> Tensor:
        """Attend with q [tokens, heads, dim] over the layer's cache, which must hold the step's tokens."""
        tables = self._starts[self.cache.windows[layer]], self._ends, self.cache.pages, self._tiles
        starts, ends, pages, tiles = (None if table is None else table.to(q.device) for table in tables)
        return attend(q, keys, values, starts, ends, pages=pages, tiles=tiles, **scoring)  # type: ignore[arg-type]
