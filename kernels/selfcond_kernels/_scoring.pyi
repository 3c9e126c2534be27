import enum

import numpy as np

DECLINED: float
MAX_SENTENCES: int
MAX_SHARING: int

class Dtype(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2

def isas() -> list[str]:
    """The builds that this processor runs, fastest first."""

def score(
    pieces: list[np.ndarray],  # uint8 [rows, units * item size]
    dtype: Dtype,
    sentences: np.ndarray,  # these four as in scoring.concepts.Concepts
    members: np.ndarray,
    sizes: np.ndarray,
    masks: np.ndarray | None,  # None scores each concept alone
    out: np.ndarray,  # float32 [concepts, 6, units]
    isa: str,
    threads: int,
) -> int:
    """Fill `out`, and return how many scores got DECLINED as their AP."""
