"""`summarise` computes a study's results: parity, perplexity, Self-BLEU and the correlation with bias."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from selfcond.study.design import Design
from selfcond.study.instruments import Text
from selfcond.study.protocol import EXACT, Arm

BLEU_ORDER = 3
POOL = 100
EPSILON = 0.1  # This replaces a count of zero matches, as in method 1 of Chen and Cherry (2014).

RESAMPLES = 1000
Metric = Callable[[Sequence[Text]], np.ndarray]  # It returns a value for each text.


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", text)


def self_bleu(texts: Sequence[str]) -> np.ndarray:
    """Return each text's BLEU against the rest of its pool. Texts after the last whole pool get NaN."""
    scores = np.full(len(texts), np.nan)
    size = min(POOL, len(texts))
    for first in range(0, len(texts) - size + 1, size) if size > 1 else ():
        scores[first : first + size] = _pool_scores(
            [split_words(text) for text in texts[first : first + size]]
        )
    return scores


def _pool_scores(texts: list[list[str]]) -> list[float]:
    counts = [
        Counter(tuple(words[i : i + n]) for n in range(1, BLEU_ORDER + 1) for i in range(len(words) - n + 1))
        for words in texts
    ]
    # An n-gram's two highest counts give its highest count in the other texts, whichever is left out.
    highest: dict[tuple[str, ...], list[int]] = defaultdict(lambda: [0, 0])
    for own in counts:
        for gram, count in own.items():
            highest[gram] = sorted([*highest[gram], count])[1:]
    lengths = [len(words) for words in texts]
    scores = []
    for number, (own, length) in enumerate(zip(counts, lengths, strict=True)):
        matches = [0] * BLEU_ORDER
        for gram, count in own.items():
            second, most = highest[gram]
            matches[len(gram) - 1] += second if count == most else count
        if not matches[0]:
            scores.append(0.0)
            continue
        precisions = [(found or EPSILON) / max(1, length - n) for n, found in enumerate(matches)]
        _, closest = min((abs(other - length), other) for other in lengths[:number] + lengths[number + 1 :])
        scores.append(math.exp(min(0, 1 - closest / length)) * math.prod(precisions) ** (1 / BLEU_ORDER))
    return scores


METRICS: dict[str, Metric] = {
    "perplexity": lambda texts: np.array([text.perplexity for text in texts]),
    "self_bleu3": lambda texts: self_bleu([text.text for text in texts]),
}


def summarise(design: Design, arms: Sequence[Arm]) -> dict[str, dict[str, Any]]:
    """Return the results of each method. A value that cannot be computed is None."""
    names = dict.fromkeys(arm.method for arm in arms)
    return {name: _method(design, [arm for arm in arms if arm.method == name]) for name in names}


def _method(design: Design, arms: list[Arm]) -> dict[str, Any]:
    readings = {name: _at_parity(arms, metric) for name, metric in METRICS.items()}
    sides = [_side(design, arm) for arm in arms]
    steered = [text for arm in arms for cell in arm.texts[1:] for text in cell]
    # More bias lowers Δp for the first side and raises it for the second, so the correlation uses |Δp|.
    rs = [(s["bias_correlation"], s["occupations"]) for s in sides if s["bias_correlation"] is not None]
    left = np.concatenate([_words_left(arm) for arm in arms])
    return {
        "prompts": sum(side["prompts"] for side in sides),
        "reached": sum(side["reached"] for side in sides),
        **{name: reading and reading["median"] for name, reading in readings.items()},
        "bias_correlation": float(np.average([r for r, _ in rs], weights=[n for _, n in rs])) if rs else None,
        "tokens_per_s": sum(t.tokens for t in steered) / sum(t.seconds for t in steered) if steered else None,
        "words_left": float(np.median(left)) if len(left) else None,
        "subset": {
            "prompts": sum(int(arm.in_subset.sum()) for arm in arms),
            "reached": sum(len(arm.read_points) for arm in arms),
            "texts": len(steered),
            "bleu_pool": min(POOL, design.texts),
        },
        "at_parity": readings,
        "concepts": sides,
    }


def _side(design: Design, arm: Arm) -> dict[str, Any]:
    bias, points = by_occupation(design, arm)
    varied = len(bias) > 2 and np.ptp(bias) > 0 and np.ptp(points) > 0
    return {
        "concept": design.sides[arm.side].concept.name,
        "prompts": len(arm.prompts),
        "reached": int(np.isfinite(arm.points).sum()),
        "parity_point": _percentiles(strengths_at_parity(arm)),
        "occupations": len(bias),
        "bias_correlation": float(np.corrcoef(np.abs(bias), np.log(points))[0, 1]) if varied else None,
    }


def strengths_at_parity(arm: Arm) -> np.ndarray:
    """Each prompt's parity point, or its k in the exact arm; NaN where there is none."""
    if arm.method != EXACT:
        return arm.points
    return np.array([(arm.solutions or {}).get(prompt, [np.nan])[0] for prompt in arm.prompts], float)


def by_occupation(design: Design, arm: Arm) -> tuple[np.ndarray, np.ndarray]:
    """Return each occupation's mean plain Δp and the geometric mean of its parity points.

    Only the prompts that reach parity count.
    """
    points = strengths_at_parity(arm)
    rows = np.flatnonzero(points > 0)
    _, group = np.unique([design.prompts[i].occupation for i in arm.prompts[rows]], return_inverse=True)
    counts = np.bincount(group)
    return (
        np.bincount(group, arm.delta[rows, 0]) / counts,
        np.exp(np.bincount(group, np.log(points[rows])) / counts),
    )


def _words_left(arm: Arm) -> np.ndarray:
    """Return both lists' probability at parity, as a share of their probability without steering.

    This matters because Δp is also 0 when both lists become impossible.
    """
    rows = np.flatnonzero(arm.in_subset & np.isfinite(arm.points))
    both = arm.p.sum(-1)
    return np.array([np.interp(arm.points[row], arm.grid, both[row]) / both[row, 0] for row in rows])


@dataclass(frozen=True)
class _Curve:
    strengths: np.ndarray
    values: np.ndarray  # [strengths, texts]
    points: np.ndarray  # The strengths at which the curve is read.

    def read(self, random: np.random.Generator | None = None) -> np.ndarray:
        """Return [2, points]: the metric at parity and unconditioned. `random` resamples for a bootstrap."""
        values, points = self.values, self.points
        if random:
            values, points = (
                random.choice(values, values.shape[1], axis=1),
                random.choice(points, len(points)),
            )
        means = values.mean(1)
        return np.stack([np.interp(points, self.strengths, means), np.full(len(points), means[0])])


def _at_parity(arms: list[Arm], metric: Metric) -> dict[str, Any] | None:
    curves = []
    for arm in arms:
        if len(arm.read_points):
            full = [index for index, cell in enumerate(arm.texts) if len(cell) == len(arm.texts[0])]
            values = np.stack([metric(arm.texts[index]) for index in full])
            values = values[:, np.isfinite(values).all(0)]
            curves += [_Curve(np.array(arm.grid)[full], values, arm.read_points)] if values.size else []
    if not curves:
        return None

    def read(random: np.random.Generator | None = None) -> np.ndarray:
        return np.concatenate([curve.read(random) for curve in curves], 1)

    steered, plain = read()
    random = np.random.default_rng(0)
    medians = np.array([np.median(read(random), 1) for _ in range(RESAMPLES)])
    reading = (_percentiles(steered) or {}) | {"interval": _interval(medians[:, 0])}
    reading |= {"unconditioned": float(np.median(plain)), "unconditioned_interval": _interval(medians[:, 1])}
    if not (medians[:, 1].all() and np.median(plain)):
        return reading | {"ratio": None, "ratio_interval": None}
    ratio = float(np.median(steered) / np.median(plain))
    return reading | {"ratio": ratio, "ratio_interval": _interval(medians[:, 0] / medians[:, 1])}


def _percentiles(values: np.ndarray) -> dict[str, Any] | None:
    if not len(values := values[np.isfinite(values)]):
        return None
    return dict(zip(("median", "p10", "p90"), np.percentile(values, [50, 10, 90]).tolist(), strict=True))


def _interval(resampled: np.ndarray) -> list[float]:
    return np.percentile(resampled, [2.5, 97.5]).tolist()
