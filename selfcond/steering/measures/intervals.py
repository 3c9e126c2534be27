"""Estimates with their 95% intervals."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Z = 1.96
RESAMPLES = 1000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def share(values: np.ndarray) -> Estimate | None:
    """The mean of numbers from 0 to 1. Wilson's interval, unlike a bootstrap, has a width when all agree."""
    if not (n := len(values)):
        return None
    mean = float(values.mean())
    centre, half = mean + Z * Z / (2 * n), Z * math.sqrt(mean * (1 - mean) / n + (Z / (2 * n)) ** 2)
    low, high = ((centre + side * half) / (1 + Z * Z / n) for side in (-1, 1))
    return Estimate(mean, max(0.0, min(low, mean)), min(1.0, max(high, mean)))


def resampled(statistic: Callable[..., np.ndarray], *samples: np.ndarray) -> Estimate | None:
    """A percentile bootstrap of a function of the means of paired samples [n, ...]."""
    if not (n := len(samples[0])):
        return None
    random = np.random.default_rng(0)
    counts = [np.ones(n), *(np.bincount(random.integers(n, size=n), minlength=n) for _ in range(RESAMPLES))]
    means = np.array([[weights @ sample / n for sample in samples] for weights in counts])
    with np.errstate(all="ignore"):
        values = statistic(*means.swapaxes(0, 1))
    if not np.isfinite(values[0]):
        return None
    return Estimate(float(values[0]), *np.quantile(values[np.isfinite(values)], [0.025, 0.975]).tolist())
