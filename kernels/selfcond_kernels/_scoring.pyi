import enum

import numpy as np

DECLINED: float
MAX_SENTENCES: int

class Dtype(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2

def isas() -> list[str]:
    """The builds that this processor runs, fastest first."""

def score(
    responses: np.ndarray,  # uint8 [sentences, units * item size]
    dtype: Dtype,
    order: np.ndarray,  # int64 [sentences], the positives first
    positives: int,
    out: np.ndarray,  # float32 [6, units]
    isa: str,
    threads: int,
) -> int:
    """Fill `out`, and return how many units got DECLINED as their AP."""
