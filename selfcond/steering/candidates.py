"""The conditions that `steer` tries: a sweep over strengths for each method and depth."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, reduce
from operator import add
from typing import cast

import numpy as np

from selfcond.conditions.condition import Condition
from selfcond.experts.contrast import Contrast
from selfcond.steering.measures import Trial
from selfcond.steering.search import Sweep

# A plan is (method, depths as fractions of the blocks, number of forced new tokens, strengths).
# A shift's strength is its length, as a multiple of the spread of the sentences at that block, so that one
# sweep suits both weak and strong concepts. Several depths share that length. An overwrite's strength is k.
Plan = tuple[str, tuple[float, ...], int | None, Sequence[float]]
# Small shifts at several depths cost less than one large shift. A shift at the last block acts only on the
# logits, so it brings in the concept's words and changes nothing that later tokens attend to.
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
# In the first half of a chat model, a shift changes how the model understands the question.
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
FINE = 2 ** (np.arange(15) / 3)  # Bisecting these 15 values takes four steps.
SUPPRESSION: Sequence[Plan] = (
    *(("shift", (depth,), None, (-0.1 * FINE).tolist()) for depth in (0.25, 0.5, 0.75, 0.92)),
    ("transport", (), None, (0.2 * FINE).tolist()),
    ("aura", (), None, (FINE / FINE[-1]).tolist()),
    ("det0", (), None, (5 * FINE**2).tolist()),
)
SUMMED_K, SUMMED_STRENGTH = 50, 0.5  # These define the overwrite in the method "sum".


def steering_sweeps(contrast: Contrast, methods: Collection[str], chat: bool, foldable: bool) -> list[Sweep]:
    """Return the candidates that add the concept, as a sweep for each plan."""
    plans = [plan for plan in (CHAT if chat else COMPLETION) if not (foldable and plan[2])]
    positions = _positions(chat, foldable)
    return [
        list(map(make, strengths)) for make, strengths in _makers(contrast, plans, methods, positions, False)
    ]


def suppression_sweeps(
    contrast: Contrast,
    methods: Collection[str],
    chat: bool,
    foldable: bool,
    is_too_costly: Callable[[Condition], bool],
) -> list[Sweep]:
    """Return the candidates that remove the concept, each method at its highest affordable strength.

    Finding that strength needs no generated text. The effect often levels off earlier, so the next lower
    strength is included too.
    """

    def strongest(make: Callable[[float], Trial], strengths: Sequence[float]) -> Sweep:
        affordable = bisect_left(
            strengths, True, key=lambda strength: is_too_costly(cast(Condition, make(strength).condition))
        )
        return [make(strength) for strength in strengths[max(0, affordable - 2) : affordable]]

    makers = _makers(contrast, SUPPRESSION, methods, _positions(chat, foldable), True)
    return [sweep for maker in makers if (sweep := strongest(*maker))]


def _positions(chat: bool, foldable: bool) -> str | None:
    """A condition for chat states its positions, so that it runs as measured wherever it is used."""
    return "all" if foldable else "reply" if chat else None


def _makers(
    contrast: Contrast, plans: Sequence[Plan], methods: Collection[str], positions: str | None, suppress: bool
) -> Iterator[tuple[Callable[[float], Trial], Sequence[float]]]:
    """Yield, for each plan, a function from a strength to a trial, and the strengths to try.

    On a model with few blocks, two plans may land on the same blocks. Only the later one is then kept.
    """
    count, placed = len(contrast.gains), {}
    usable = {i for i in range(count) if contrast.gains[i] is not None and contrast.difference(i).any()}
    for method, depths, tokens, strengths in plans:
        blocks = tuple(sorted(usable & {min(round(depth * count), count - 1) for depth in depths}))
        if method in methods and (blocks or not depths):
            placed[method, blocks, tokens] = strengths
    for place, strengths in placed.items():
        yield partial(_trial, contrast, *place, positions, suppress), strengths


def _trial(
    contrast: Contrast,
    method: str,
    blocks: tuple[int, ...],
    tokens: int | None,
    positions: str | None,
    suppress: bool,
    strength: float,
) -> Trial:
    experts = contrast.experts
    if method in ("overwrite", "det0"):
        k = min(round(strength), len(experts))
        label, condition = f"{method}, k = {k}", experts.det0(k) if suppress else experts.top(k)
    elif method == "aura":
        label, condition = f"aura × {strength:.2f}", experts.aura().with_strength(strength)
    elif method == "transport":
        label, condition = (
            f"transport × {strength:.2g}",
            contrast.transport(None, strength, suppress=suppress),
        )
    else:
        label, condition = _shifts(contrast, blocks, strength)
        if method == "sum":
            k = min(SUMMED_K, len(experts))
            label = f"overwrite × {SUMMED_STRENGTH}, k = {k}, + {label}"
            condition = experts.top(k, strength=SUMMED_STRENGTH) + condition
    label += f", for {tokens} new tokens" if tokens else ""
    is_single = method != "sum" and len(blocks) <= 1 and not tokens
    condition = condition.with_positions(positions, forced_tokens=tokens)
    return Trial(label, condition, single_method=method if is_single else None)


def _shifts(contrast: Contrast, blocks: tuple[int, ...], length: float) -> tuple[str, Condition]:
    """Return a label and the summed shifts. The label gives the exact strengths, so a user can repeat it."""
    each = length / len(blocks)
    strengths = [f"{each * contrast.spread(i) / np.linalg.norm(contrast.difference(i)):.3g}" for i in blocks]
    places = f"block{'s' * (len(blocks) > 1)} {', '.join(map(str, blocks))}"
    shifts = map(contrast.shift, blocks, map(float, strengths))
    return f"shift × {', '.join(strengths)} at {places}", reduce(add, shifts)
