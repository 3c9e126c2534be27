"""How much of a concept a text holds, from 0 to 1."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from selfcond.concepts.words import WordMatcher
from selfcond.conditions.fit import Fit
from selfcond.errors import SelfcondError
from selfcond.experts.table import Experts
from selfcond.model.anatomy import Tokenizer, unwrap
from selfcond.responses.recorder import Recorder
from selfcond.responses.sentences import tokenise

Judge = Callable[[list[str]], Sequence[float] | np.ndarray]  # texts, none of them blank -> their presence
READERS = 30  # experts that read a text


class WordJudge:
    """1 for a text that holds any of the words, whole and in any case. A * at either end leaves it open."""

    def __init__(self, words: Sequence[str]) -> None:
        self.matcher = WordMatcher(words)

    def __call__(self, texts: list[str]) -> np.ndarray:
        return np.array([self.matcher.holds(text) for text in texts], float)


class ExpertJudge:
    """The unconditioned model reads the text, and its best experts' responses are averaged.

    Each response counts from 0, at the unit's mean on negatives, to 1, at its mean on positives.
    """

    def __init__(self, model: torch.nn.Module, tokenizer: Tokenizer, experts: Experts) -> None:
        self.model, self.tokenizer, self.pool = unwrap(model), tokenizer, experts.pool
        columns = experts.table.column_names
        on = "on_mean" if "on_mean" in columns else "on_p50"
        best = experts.table.slice(0, READERS).to_pylist() if {on, "off_mean"} <= set(columns) else []
        self.readers = [row for row in best if row[on] > row["off_mean"]]
        if not self.readers:
            raise SelfcondError(
                f"the table for {experts.concept} does not show its experts responding more to positives "
                "than to negatives, so they cannot judge a text; give --words"
            )
        Fit(self.model).check(experts.top(len(best)))
        self.on, self.off = (np.array([row[name] for row in self.readers]) for name in (on, "off_mean"))

    def __call__(self, texts: list[str]) -> np.ndarray:
        sentences = tokenise(self.model, self.tokenizer, texts, truncate=True)
        responses = np.empty((len(texts), len(self.readers)))
        with Recorder(self.model, sorted({row["layer"] for row in self.readers}), self.pool) as recorder:
            offsets = np.cumsum([0, *(site.width for site in recorder.sites)])
            first = {site.name: offset for site, offset in zip(recorder.sites, offsets, strict=False)}
            units = [int(first[row["layer"]]) + row["unit"] for row in self.readers]
            for rows, batch in recorder.batches(sentences):
                responses[rows] = batch[:, units].float().numpy()
        return np.nan_to_num((responses - self.off) / (self.on - self.off)).clip(0, 1).mean(1)
