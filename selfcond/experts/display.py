"""A table of experts as a notebook shows it."""

import re

import pyarrow as pa

from selfcond.io import markup

ROWS, MOST_TICKS = 10, 24


def show_table(title: str, table: pa.Table) -> str:
    """Its best rows, and the best AP of each layer that it holds, in the order of the blocks."""
    if not len(table):
        return markup.figure(markup.paragraph(title))
    # Arrow's threads must not hold NumPy's memory, since releasing it while Python exits aborts.
    peaks = (
        table.select(["layer", "ap"])
        .group_by("layer", use_threads=False)
        .aggregate([("ap", "max")])
        .to_pydict()
    )
    best = dict(sorted(zip(peaks["layer"], peaks["ap_max"], strict=True), key=lambda p: (_block(p[0]), p[0])))
    blocks = list(map(_block, best))
    distinct = sorted(set(blocks))
    marked = {blocks.index(block) for block in distinct[:: -(-len(distinct) // MOST_TICKS)]}
    return markup.figure(
        markup.paragraph(title),
        markup.records(table.slice(0, ROWS).to_pylist()),
        markup.paragraph("The best AP in each layer, by block:"),
        markup.bars(best, [str(block) if i in marked else "" for i, block in enumerate(blocks)]),
    )


def _block(layer: str) -> int:
    found = re.search(r"(?:^|\.)(\d{1,9})(?:\.|$)", layer)
    return int(found[1]) if found else 0
