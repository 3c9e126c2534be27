"""Expertise of every unit: how well its responses rank the positive sentences above the negative ones."""

from selfcond_kernels.scoring.api import BACKENDS, average_precision, default_backend, score_units
from selfcond_kernels.scoring.columns import COLUMNS

__all__ = ["BACKENDS", "COLUMNS", "average_precision", "default_backend", "score_units"]
