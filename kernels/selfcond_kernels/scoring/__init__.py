"""Expertise of every unit: how well its responses rank the positive sentences above the negative ones."""

from selfcond_kernels.scoring.api import (
    BACKENDS,
    average_precision,
    default_backend,
    score_concepts,
    score_units,
)
from selfcond_kernels.scoring.columns import COLUMNS
from selfcond_kernels.scoring.concepts import Concepts

__all__ = [
    "BACKENDS",
    "COLUMNS",
    "Concepts",
    "average_precision",
    "default_backend",
    "score_concepts",
    "score_units",
]
