"""Scores: an array of numbers that also knows its texts, token by token."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Reading(NamedTuple):
    """One text. `total` and each of `values` are a number for one table, and [concepts] for a list."""

    total: np.ndarray
    pieces: list[str]  # they spell the text, a token each; tokens that share a character share a piece
    values: np.ndarray


class Scores(np.ndarray):
    """What `selfcond.score` returns: a NumPy array [texts], or [texts, concepts] for a list of tables.

    `concepts` has their names, and `readings` each text's `total`, `pieces` and their `values`. A notebook
    shows it as shaded text. Slices and results of arithmetic are plain arrays.

    Example:
        for piece, value in zip(scores.readings[0].pieces, scores.readings[0].values):
            print(piece, value)
    """

    concepts: Sequence[str] = ()
    readings: Sequence[Reading] = ()

    @classmethod
    def of(cls, totals: np.ndarray, concepts: Sequence[str], readings: Sequence[Reading]) -> "Scores":
        scores = totals.view(cls)
        scores.concepts, scores.readings = concepts, readings
        return scores

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Scores.of, (np.array(self), self.concepts, self.readings)
