"""Expertise of every unit: how well its responses rank the positive sentences above the negative ones.

The labels are booleans, or 0 and 1, and must include both classes. AP and AUROC are within 1e-6 of
scikit-learn's, including ties, and percentiles are interpolated as in `numpy.percentile`. A unit's scores do
not depend on the other units or on the number of threads.

For many concepts, build `Concepts` once and reuse it for every block of units. Each concept gets the scores
that `score_units` would give, except that Triton may round the two means differently. The concepts never
share a sort if one of them has over 65,535 sentences in "cpp", or over 16,384 in "triton".

The C++ extension runs the fastest of its builds `avx512`, `avx2` and `portable` that the processor supports.
The environment variable SELFCOND_ISA selects another.

"cpp" and "triton" keep the label in a bit that they take from the exponent. A unit with a nonzero magnitude
below about 1e-19, or above about 1e18, may therefore take a slower path to the same scores. So does a concept
with over 2,097,152 sentences in "cpp", or over 16,384 in "triton".
"""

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
