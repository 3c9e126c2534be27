"""From times to figures: medians, and how far they can be trusted."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from selfcond.bench.loops import Times

PLAIN, SPARSE, FUSED = "none", "sparse", "fused"
STOCK, HOOKS = "model.generate", "model.generate + hooks"


def summarise(rounds: Sequence[Mapping[str, Times]], tokens: int) -> list[dict[str, Any]]:
    """A row for each way. Ratios are taken within a round, or within a pair of neighbouring steps."""
    rows = []
    for way in rounds[0]:
        plain = STOCK if way in (STOCK, HOOKS) else PLAIN
        own = [times for times in rounds if way in times]
        steps = [step for times in own for step in times[way].steps]
        runs = [(times[way].running, times[plain].running) for times in own]
        # Rows that had to wait for cache leave unlike numbers of steps, which cannot be paired.
        alike = [times for times in own if len(times[way].steps) == len(times[plain].steps)]
        pairs = [pair for times in alike for pair in zip(times[way].steps, times[plain].steps, strict=True)]
        gains = [times[HOOKS].total / times[way].total for times in own if HOOKS in times]
        setup = float(np.median([times[way].setup for times in own]))
        rows.append(
            {
                "way": way,
                "rounds": len(own),
                "tokens_per_s": tokens / float(np.median([times[way].total for times in own])),
                "setup_ms": 1000 * setup if plain == PLAIN else None,
                "overhead": None if way == plain else overhead(runs),
                "step_ms": 1000 * float(np.median(steps)) if steps else None,
                "step_overhead": None if way == plain else overhead(pairs),
                "speedup_over_hooks": float(np.median(gains)),
            }
        )
    return rows


def overhead(pairs: Sequence[tuple[float, float]]) -> dict[str, float] | None:
    """In percent, from pairs of (seconds, plain seconds): the median, and its 95% confidence interval.

    The interval is the sign test's, which assumes no shape of noise. Up to eight pairs, it is their range.
    """
    if not pairs:
        return None
    percents, count = sorted(100 * (own / plain - 1) for own, plain in pairs), len(pairs)
    tails = accumulate(math.comb(count, below) for below in range(count // 2))
    skipped = max(0, sum(40 * tail <= 2**count for tail in tails) - 1)
    median = float(np.median(percents))
    return {"percent": median, "low": percents[skipped], "high": percents[-1 - skipped], "pairs": count}
