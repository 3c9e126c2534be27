"""What the rows of a table tell of its model, where it does not name one."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from selfcond.errors import SelfcondError

# The best rows of a table spread over their layers' whole width. That this many all miss the last tenth
# has a chance of 1e-9.
TELLING_ROWS, REACHED = 200, 0.9
TELLING_WIDTH = 8  # so many units from 0 up, with no gap, are a layer and no coincidence


@dataclass(frozen=True)
class Extent:
    layers: tuple[tuple[str, int, int], ...]  # (name, rows, highest unit + 1)
    needs_all: bool = False  # whether a condition was made from it that depends on every unit

    @classmethod
    def of(cls, names: Sequence[str], site: np.ndarray, units: np.ndarray) -> "Extent":
        """Of the table whose row i is `units[i]` in the layer `names[site[i]]`."""
        ends = np.zeros(len(names), np.int64)
        np.maximum.at(ends, site, units.astype(np.int64) + 1)
        counts = np.bincount(site, minlength=len(names))
        return cls(tuple(zip(names, counts.tolist(), ends.tolist(), strict=True)))

    @property
    def looks_complete(self) -> bool:
        """Whether it could be all of some model: no gaps, and several blocks from 0 up, all alike."""
        blocks = defaultdict(set)
        for name, _, end in self.layers:
            blocks[_block(name)].add((re.sub(r"\d+", "", name, count=1), end))
        alike = len({frozenset(block) for block in blocks.values()}) == 1
        no_gaps = all(rows == end for _, rows, end in self.layers)
        return no_gaps and alike and len(blocks) > 1 and sorted(blocks) == list(range(len(blocks)))

    def covers(self, widths: Mapping[str, int]) -> bool:
        rows = {name: count for name, count, _ in self.layers}
        return all(rows.get(name) == width for name, width in widths.items())

    def check(self, widths: Mapping[str, int], ranked: Mapping[str, int], what: str, model: str) -> None:
        """Refuse a model with sites of these `widths`, of which a whole table holds the `ranked` ones."""
        if problem := self._misfit(widths):
            raise SelfcondError(
                f"{what} comes from a table that {problem}: it is for a different model than {model}; find "
                "the experts on this one"
            )
        if self.covers(ranked):
            return
        rows, blocks = sum(rows for _, rows, _ in self.layers), {_block(name) for name, _, _ in self.layers}
        if self.needs_all:
            raise SelfcondError(
                f"{what} needs every unit, and its table has {rows:,} of the {sum(ranked.values()):,} of "
                f"{model}: it was cut, or is for a different model; find the experts again"
            )
        if self.covers({name: width for name, width in ranked.items() if _block(name) <= max(blocks)}):
            raise SelfcondError(
                f"{what} comes from a table of only the first {len(blocks)} blocks of {model}: it was cut, "
                "or is for a different model with fewer blocks; find the experts on this one"
            )

    def _misfit(self, widths: Mapping[str, int]) -> str | None:
        for name, _, end in self.layers:
            if name not in widths:
                return f"names the unknown site {name}"
            if end > widths[name]:
                return f"has unit {end - 1}, past the end of {name}"
        short = [
            (name, end) for name, rows, end in self.layers if TELLING_WIDTH <= rows == end < widths[name]
        ]
        narrow = all(end <= REACHED * widths[name] for name, _, end in self.layers)
        # A file that was cut ends in one short layer, which may be its only one.
        if len(short) > 1:
            return f"gives {short[0][0]} {short[0][1]:,} units, not {widths[short[0][0]]:,}"
        if narrow and len(self.layers) > 1 and sum(rows for _, rows, _ in self.layers) >= TELLING_ROWS:
            return "has no unit in the last tenth of any layer"
        return None


def _block(name: str) -> int:
    number = re.search(r"\d+", name)
    return int(number[0]) if number else 0
