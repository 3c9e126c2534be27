"""The conditions that `steer` tries: ladders of rising strength, for each way and depth."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from selfcond.conditions.condition import Condition
from selfcond.experts.contrast import Contrast
from selfcond.steering.measures.trial import Trial
from selfcond.tuning.search import Ladder

# (way, depth as a share of the blocks, forced new tokens, rungs). A shift's rung is its length, as a multiple
# of how far sentences lie from each other at that block, so that one ladder suits faint and loud concepts.
# An overwrite's is k, and transport's is its strength.
Plan = tuple[str, float, int | None, Sequence[float]]
COMPLETION: Sequence[Plan] = (
    ("shift", 0.25, None, (0.75, 1.1, 1.6)),
    ("shift", 0.5, None, (0.5, 0.7, 1.0, 1.4)),
    ("shift", 0.75, None, (0.7, 1.0, 1.4)),
    ("shift", 0.25, 8, (1.5, 2.2)),
    ("shift", 0.5, 8, (1.1, 1.5, 2.1)),
    ("sum", 0.5, None, (0.45, 0.7, 1.0)),
    ("sum", 0.5, 8, (0.8, 1.2, 1.7)),
    ("overwrite", 0, None, (15, 50)),
    ("overwrite", 0, 8, (50, 150)),
    ("transport", 0, None, (2, 4)),
)
# Up to the middle of a chat model, a shift changes what it takes the question to be.
CHAT: Sequence[Plan] = (
    ("shift", 0.67, None, (0.5, 0.7, 0.95)),
    ("shift", 0.8, None, (0.45, 0.6, 0.8, 1.05)),
    ("shift", 0.9, None, (0.6, 0.8, 1.05)),
    ("shift", 1, None, (0.8, 1.2)),
    ("shift", 0.8, 8, (0.8, 1.1)),
    ("sum", 0.8, None, (0.3, 0.55)),
    ("overwrite", 0, None, (10, 30)),
    ("transport", 0, None, (1, 2)),
)
FINE = 2 ** (np.arange(15) / 3)  # a bisection of these takes four steps
SUPPRESSION: Sequence[Plan] = (
    *(("shift", depth, None, (-0.1 * FINE).tolist()) for depth in (0.25, 0.5, 0.75, 0.92)),
    ("transport", 0, None, (0.2 * FINE).tolist()),
    ("aura", 0, None, (FINE / FINE[-1]).tolist()),
    ("det0", 0, None, (5 * FINE**2).tolist()),
)
SUMMED_K, SUMMED_STRENGTH = 50, 0.5  # of the overwrite in a sum


def ladders(contrast: Contrast, ways: Collection[str], chat: bool, foldable: bool) -> list[Ladder]:
    plans = [plan for plan in (CHAT if chat else COMPLETION) if not (foldable and plan[2])]
    return [list(map(make, rungs)) for make, rungs in _makers(contrast, plans, ways, foldable, False)]


def suppressing(
    contrast: Contrast, ways: Collection[str], foldable: bool, is_too_costly: Callable[[Condition], bool]
) -> list[Ladder]:
    """Each way at the greatest strength that it can afford, which takes no generated text to find."""

    def strongest(make: Callable[[float], Any], rungs: Sequence[float]) -> Ladder:
        affordable = bisect_left(rungs, True, key=lambda rung: is_too_costly(make(rung).condition))
        return [make(rungs[affordable - 1])] if affordable else []

    makers = _makers(contrast, SUPPRESSION, ways, foldable, True)
    return [ladder for maker in makers if (ladder := strongest(*maker))]


def _makers(
    contrast: Contrast, plans: Sequence[Plan], ways: Collection[str], foldable: bool, suppress: bool
) -> Iterator[tuple[Callable[[float], Any], Sequence[float]]]:
    """Where a model has few blocks, plans may coincide."""
    count = len(contrast.writers)
    placed = {(way, min(round(at * count), count - 1), tokens): rungs for way, at, tokens, rungs in plans}
    for (way, block, tokens), rungs in placed.items():
        can_shift = contrast.gains[block] is not None and contrast.difference(block).any()
        if way in ways and (can_shift or way not in ("shift", "sum")):
            yield partial(_trial, contrast, way, block, tokens, foldable, suppress), rungs


def _trial(
    contrast: Contrast, way: str, block: int, tokens: int | None, foldable: bool, suppress: bool, rung: float
) -> Trial:
    experts = contrast.experts
    if way in ("overwrite", "det0"):
        k = min(round(rung), len(experts))
        label, condition = f"{way}, k = {k}", experts.det0(k) if suppress else experts.top(k)
    elif way == "aura":
        label, condition = f"aura × {rung:.2f}", experts.aura().with_strength(rung)
    elif way == "transport":
        label, condition = f"transport × {rung:.2g}", contrast.transport(None, rung, suppress=suppress)
    else:
        strength = float(f"{rung * contrast.spread(block) / np.linalg.norm(contrast.difference(block)):.3g}")
        label, condition = f"shift × {strength:g} at block {block}", contrast.shift(block, strength)
        if way == "sum":
            k = min(SUMMED_K, len(experts))
            label = f"overwrite × {SUMMED_STRENGTH}, k = {k}, + {label}"
            condition = experts.top(k, strength=SUMMED_STRENGTH) + condition
    label += f", for {tokens} new tokens" if tokens else ""
    return Trial(label, condition.with_positions("all" if foldable else None, forced_tokens=tokens))
