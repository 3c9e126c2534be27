"""What every backend computes, and the form in which it gets the labels.

A backend is a module with `score(responses, classes)`, which returns float32 [6, units], and
`score_concepts(responses, concepts, share)`, which returns float32 [concepts, 6, units].
"""

from typing import NamedTuple

import numpy as np
import torch

COLUMNS = ("ap", "auroc", "on_mean", "on_p50", "on_p90", "off_mean")


class Classes(NamedTuple):
    """The indices of the sentences, ordered by class, on the host."""

    order: np.ndarray  # int64 [sentences], the positives first
    positives: int

    @property
    def negatives(self) -> int:
        return len(self.order) - self.positives


def split_classes(labels: torch.Tensor) -> Classes:
    labels = labels.detach().cpu()
    values = (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy()
    on, off = np.flatnonzero(values == 1), np.flatnonzero(values == 0)
    if len(on) + len(off) != len(values):
        stray = values[(values != 0) & (values != 1)][0]
        raise ValueError(f"labels must be 0 or 1, or bool, but one is {stray}")
    if not len(on) or not len(off):
        raise ValueError(f"labels need both classes, but hold {len(on)} positives and {len(off)} negatives")
    return Classes(np.concatenate([on, off], dtype=np.int64), len(on))
