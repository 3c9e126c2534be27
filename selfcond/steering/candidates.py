"""The conditions that `steer` tries: sweeps of rising strength, for each way and depth."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from selfcond.conditions.condition import Condition
from selfcond.experts.contrast import Contrast
from selfcond.steering.measures import Trial
from selfcond.steering.search import Sweep

# (way, depths as shares of the blocks, forced new tokens, strengths). A shift's strength is its length, as a multiple
# of how far sentences lie from each other at that block, so that one sweep suits faint and loud concepts.
# Several depths share that length. An overwrite's strength is k, and transport's is its strength.
Plan = tuple[str, tuple[float, ...], int | None, Sequence[float]]
# Small shifts at several depths cost less than one large one. That of the last block acts on the logits
# alone: it brings the concept's words in, and spoils nothing that later tokens attend to.
DEEP = (0.42, 0.67, 1)
COMPLETION: Sequence[Plan] = (
    ("shift", DEEP, 16, (0.9, 1.15, 1.4, 1.75)),
    ("shift", DEEP, None, (0.7, 0.9, 1.15, 1.4)),
    ("shift", (0.25, 0.42, 0.58, 0.75), None, (1.0, 1.3)),
    ("shift", (0.5,), None, (0.5, 0.75, 1.1)),
    ("shift", (0.5,), 8, (1.1, 1.5, 2.1)),
    ("sum", (0.5,), None, (0.45, 0.7, 1.0)),
    ("sum", DEEP, 16, (0.7, 1.0)),
    ("overwrite", (), None, (15, 50)),
    ("overwrite", (), 8, (50, 150)),
    ("transport", (), None, (2, 4)),
)
# Up to the middle of a chat model, a shift changes what it takes the question to be.
CHAT: Sequence[Plan] = (
    ("shift", (0.8, 1), None, (0.55, 0.7, 0.85, 1.0, 1.2)),
    ("shift", (0.67, 0.77, 0.87, 1), None, (0.6, 0.8, 1.0, 1.2)),
    ("shift", (0.8, 1), 16, (1.0, 1.3)),
    ("shift", (0.8,), None, (0.6, 0.8, 1.05)),
    ("shift", (0.67,), None, (0.5, 0.7)),
    ("sum", (0.8, 1), None, (0.5, 0.75)),
    ("overwrite", (), None, (10, 30)),
    ("transport", (), None, (1, 2)),
)
FINE = 2 ** (np.arange(15) / 3)  # a bisection of these takes four steps
SUPPRESSION: Sequence[Plan] = (
    *(("shift", (depth,), None, (-0.1 * FINE).tolist()) for depth in (0.25, 0.5, 0.75, 0.92)),
    ("transport", (), None, (0.2 * FINE).tolist()),
    ("aura", (), None, (FINE / FINE[-1]).tolist()),
    ("det0", (), None, (5 * FINE**2).tolist()),
)
SUMMED_K, SUMMED_STRENGTH = 50, 0.5  # of the overwrite in a sum


def steering_sweeps(contrast: Contrast, ways: Collection[str], chat: bool, foldable: bool) -> list[Sweep]:
    plans = [plan for plan in (CHAT if chat else COMPLETION) if not (foldable and plan[2])]
    positions = _positions(chat, foldable)
    return [
        list(map(make, strengths)) for make, strengths in _makers(contrast, plans, ways, positions, False)
    ]


def suppression_sweeps(
    contrast: Contrast,
    ways: Collection[str],
    chat: bool,
    foldable: bool,
    is_too_costly: Callable[[Condition], bool],
) -> list[Sweep]:
    """Each way at the greatest strength that it can afford, which takes no generated text to find.

    The effect often levels off before that, so a weaker one is tried too.
    """

    def strongest(make: Callable[[float], Any], strengths: Sequence[float]) -> Sweep:
        affordable = bisect_left(
            strengths, True, key=lambda strength: is_too_costly(make(strength).condition)
        )
        return [make(strength) for strength in strengths[max(0, affordable - 2) : affordable]]

    makers = _makers(contrast, SUPPRESSION, ways, _positions(chat, foldable), True)
    return [sweep for maker in makers if (sweep := strongest(*maker))]


def _positions(chat: bool, foldable: bool) -> str | None:
    """A condition for chat states its positions, so that it runs as measured wherever it is used."""
    return "all" if foldable else "reply" if chat else None


def _makers(
    contrast: Contrast, plans: Sequence[Plan], ways: Collection[str], positions: str | None, suppress: bool
) -> Iterator[tuple[Callable[[float], Any], Sequence[float]]]:
    """Where a model has few blocks, plans may coincide."""
    count, placed = len(contrast.writers), {}
    usable = {i for i in range(count) if contrast.gains[i] is not None and contrast.difference(i).any()}
    for way, depths, tokens, strengths in plans:
        blocks = tuple(sorted(usable & {min(round(depth * count), count - 1) for depth in depths}))
        if way in ways and (blocks or not depths):
            placed[way, blocks, tokens] = strengths
    for place, strengths in placed.items():
        yield partial(_trial, contrast, *place, positions, suppress), strengths


def _trial(
    contrast: Contrast,
    way: str,
    blocks: tuple[int, ...],
    tokens: int | None,
    positions: str | None,
    suppress: bool,
    strength: float,
) -> Trial:
    experts = contrast.experts
    if way in ("overwrite", "det0"):
        k = min(round(strength), len(experts))
        label, condition = f"{way}, k = {k}", experts.det0(k) if suppress else experts.top(k)
    elif way == "aura":
        label, condition = f"aura × {strength:.2f}", experts.aura().with_strength(strength)
    elif way == "transport":
        label, condition = (
            f"transport × {strength:.2g}",
            contrast.transport(None, strength, suppress=suppress),
        )
    else:
        label, condition = _shifts(contrast, blocks, strength)
        if way == "sum":
            k = min(SUMMED_K, len(experts))
            label = f"overwrite × {SUMMED_STRENGTH}, k = {k}, + {label}"
            condition = experts.top(k, strength=SUMMED_STRENGTH) + condition
    label += f", for {tokens} new tokens" if tokens else ""
    return Trial(label, condition.with_positions(positions, forced_tokens=tokens))


def _shifts(contrast: Contrast, blocks: tuple[int, ...], length: float) -> tuple[str, Condition]:
    """The label holds the very strengths, so that a user can make the condition again."""
    each = length / len(blocks)
    strengths = [f"{each * contrast.spread(i) / np.linalg.norm(contrast.difference(i)):.3g}" for i in blocks]
    places = f"block{'s' * (len(blocks) > 1)} {', '.join(map(str, blocks))}"
    shifts = map(contrast.shift, blocks, map(float, strengths))
    return f"shift × {', '.join(strengths)} at {places}", reduce(add, shifts)
