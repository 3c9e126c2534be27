"""`Scores`: an array of scores that also holds the texts and the score of each token."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from selfcond.io import markup

if TYPE_CHECKING:
    from selfcond.steering.detector.probe import Probe

SHOWN_TEXTS, SHOWN_CONCEPTS = 50, 3


class Reading(NamedTuple):
    """One text's scores. `total` and each of `values` are a number, or [concepts] for a list."""

    total: np.ndarray
    pieces: list[str]  # The text, cut into tokens. Tokens that share a character share a piece.
    values: np.ndarray


class Scores(np.ndarray):
    """The result of `score`: a NumPy array [texts], or [texts, concepts] for a list of concepts.

    It has the `texts`, the names of the `concepts`, and in `readings` each text's `total`, `pieces` and their
    `values`. `probes` has each concept's `Probe`, with its `held_out_ap`, or None where experts scored. A
    notebook shows it as shaded text. Slices and results of arithmetic are plain arrays.

    Example:
        for piece, value in zip(scores.readings[0].pieces, scores.readings[0].values):
            print(piece, value)
    """

    texts: Sequence[str] = ()
    concepts: Sequence[str] = ()
    readings: Sequence[Reading] = ()
    probes: Sequence["Probe | None"] = ()

    @classmethod
    def of(
        cls,
        totals: np.ndarray,
        texts: Sequence[str],
        concepts: Sequence[str],
        readings: Sequence[Reading],
        probes: Sequence["Probe | None"],
    ) -> "Scores":
        scores = totals.view(cls)
        scores.texts, scores.concepts, scores.readings, scores.probes = texts, concepts, readings, probes
        return scores

    def _repr_html_(self) -> str | None:
        """A row for each text and concept. Of many concepts, a text shows those that it scores highest on."""
        if not self.readings:
            return None
        rows = []
        for total, pieces, values in self.readings[:SHOWN_TEXTS]:
            totals, by_concept = np.atleast_1d(total), values.reshape(len(pieces), -1).T
            for i in np.argsort(-totals, kind="stable")[:SHOWN_CONCEPTS]:
                name = markup.escape(self.concepts[i])
                rows.append([name, f"{totals[i]:.2f}", markup.shaded(pieces, by_concept[i].tolist())])
        more = len(self.readings) - SHOWN_TEXTS
        rest = markup.paragraph(f"and {more:,} more texts") if more > 0 else ""
        return markup.figure(markup.table(["concept", "score", "text"], rows), rest)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Scores.of, (np.array(self), self.texts, self.concepts, self.readings, self.probes)
