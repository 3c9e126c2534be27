"""Checking a table that names no model, by the layers and units that its rows cover."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from selfcond.errors import SelfcondError

# A table's best rows spread over their layers' whole width. The chance that this many rows all miss the last
# tenth is 1e-9.
MIN_ROWS, COVERED_SHARE = 200, 0.9
MIN_WIDTH = 8  # This many units from 0 up, with no gap, are taken to be a whole layer.


@dataclass(frozen=True)
class Extent:
    layers: tuple[tuple[str, int, int], ...]  # (name, rows, highest unit + 1)
    needs_all: bool = False  # Whether a condition that depends on every unit was made from the table.

    @classmethod
    def of(cls, names: Sequence[str], site: np.ndarray, units: np.ndarray) -> "Extent":
        """Return the extent of the table whose row i is `units[i]` in the layer `names[site[i]]`."""
        ends = np.zeros(len(names), np.int64)
        np.maximum.at(ends, site, units.astype(np.int64) + 1)
        counts = np.bincount(site, minlength=len(names))
        return cls(tuple(zip(names, counts.tolist(), ends.tolist(), strict=True)))

    @property
    def looks_complete(self) -> bool:
        """Whether the table could hold a whole model: it has no gaps, and several equal blocks from 0 up."""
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
        """Refuse a model that the table does not match.

        `widths` has the width of every site, and `ranked` has those of the sites that a whole table holds.
        """
        if problem := self._mismatch(widths):
            raise SelfcondError(
                f"{what} comes from a table that {problem}: it is for a different model than {model}; find "
                "the experts on this one"
            )
        if self.covers(ranked):
            return
        rows, blocks = sum(rows for _, rows, _ in self.layers), {_block(name) for name, _, _ in self.layers}
        if self.needs_all:
            raise SelfcondError(
                f"{what} needs every unit, and its table has {rows:,} of the {sum(ranked.values()):,} units "
                f"of {model}: it was cut, or is for a different model; find the experts again"
            )
        if self.covers({name: width for name, width in ranked.items() if _block(name) <= max(blocks)}):
            raise SelfcondError(
                f"{what} comes from a table of only the first {len(blocks)} blocks of {model}: it was cut, "
                "or is for a different model with fewer blocks; find the experts on this one"
            )

    def _mismatch(self, widths: Mapping[str, int]) -> str | None:
        for name, _, end in self.layers:
            if name not in widths:
                return f"names the unknown site {name}"
            if end > widths[name]:
                return f"has unit {end - 1}, past the end of {name}"
        short = [(name, end) for name, rows, end in self.layers if MIN_WIDTH <= rows == end < widths[name]]
        narrow = all(end <= COVERED_SHARE * widths[name] for name, _, end in self.layers)
        # A file that was cut ends in one short layer, which may be its only one.
        if len(short) > 1:
            return f"gives {short[0][0]} {short[0][1]:,} units, not {widths[short[0][0]]:,}"
        if narrow and len(self.layers) > 1 and sum(rows for _, rows, _ in self.layers) >= MIN_ROWS:
            return "has no unit in the last tenth of any layer"
        return None


def _block(name: str) -> int:
    number = re.search(r"\d+", name)
    return int(number[0]) if number else 0
