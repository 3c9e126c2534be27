"""Scoring texts with tables of experts, as the paper does."""

import math
from collections.abc import Sequence
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from selfcond.conditions.checker import ConditionChecker
from selfcond.engine.runner import Runner
from selfcond.errors import SelfcondError
from selfcond.experts.table import PASSAGE_TOKENS, Experts
from selfcond.responses.sentences import Sentence, pick_outputs
from selfcond.steering.detector import DEFAULT_K
from selfcond.steering.detector.splitting import ReadAll, SplitText, TextScores
from selfcond_kernels.pooling import pool

# This is the mean correlation between two experts' responses to plain text, as measured on three concepts.
CORRELATION = 0.15
# Plain text gives high scores more often than a normal distribution would, so chance is given a margin.
MARGIN = 1.4


def _passage_spans(sentence: Sentence, longest: int) -> list[tuple[int, int]]:
    """The sentence's own tokens, or if they are more than `longest`, the fewest windows that cover them."""
    first, end = sentence.start, len(sentence.ids)
    if end - first <= longest:
        return [(first, end)]
    size = max(PASSAGE_TOKENS, longest // 2)  # This is about the length of a concept's typical sentence.
    steps = math.ceil((end - first) / size) - 1
    starts = (first + (end - first - size) * step // steps for step in range(steps + 1))
    return [(start, start + size) for start in starts]


def _standard_error(spread: np.ndarray, experts: np.ndarray) -> np.ndarray:
    """The noise in a mean over `experts` experts whose responses have the standard deviation `spread`."""
    return spread * np.sqrt(CORRELATION / (1 - CORRELATION) + 1 / experts)


def text_score(scores: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The mean of the passages' scores, raised toward the best of them if that leads by more than chance.

    The scores and their standard errors are [passages, concepts], and the result is [concepts].
    """
    if (count := len(scores)) == 1:
        return scores[0]
    mean = scores.mean(0)
    lead = scores.max(0) - mean
    # Blom's formula gives the expected maximum of `count` standard normal values.
    chance = MARGIN * np.median(errors, 0) * NormalDist().inv_cdf((count - 0.375) / (count + 0.25))
    return mean + np.minimum(2 * np.maximum(lead - chance, 0), lead)


class _SentenceScores(NamedTuple):
    # For each value of the tables' `longest`, this has [(score, standard error), passages, concepts].
    passages: dict[int, np.ndarray]
    tokens: np.ndarray | None  # [the sentence's own tokens, concepts]


class _Expert(NamedTuple):
    place: tuple[str, int]  # layer, unit
    on: float
    off: float
    is_scoring: bool  # Experts past the first k only help to measure the spread, which a few cannot show.


class TableScorer:
    """Scores with tables. Each expert's response is scaled so that its class means are 0 and 1."""

    def __init__(
        self, checker: ConditionChecker, tables: Sequence[Experts], k: int, device: torch.device
    ) -> None:
        chosen = [_best(checker, experts, k) for experts in tables]
        units: dict[str, list[int]] = {}
        for layer, unit in sorted({expert.place for best in chosen for expert in best}):
            units.setdefault(layer, []).append(unit)
        column = {place: i for i, place in enumerate((name, u) for name in units for u in units[name])}
        self._counts = np.array([sum(expert.is_scoring for expert in best) for best in chosen])
        # [concepts, experts, 5]. A concept with fewer experts is padded with one of its own, at weight 0.
        entries = np.zeros((len(tables), max(map(len, chosen)), 5))
        for own, best, count in zip(entries, chosen, self._counts, strict=True):
            own[:, 0] = column[best[0].place]
            own[: len(best)] = [
                (column[place], off, 1 / (on - off), is_scoring / count, 1 / len(best))
                for place, on, off, is_scoring in best
            ]
        self._columns, self._off, self._scale, self._score_weight, self._spread_weight = (
            torch.from_numpy(entries[..., i]).to(dtype).to(device)
            for i, dtype in enumerate([torch.long, *[torch.float32] * 4])
        )
        self._picks = {checker.layout.sites[layer]: (slice(None), own) for layer, own in units.items()}
        self._pools = np.array([experts.pool for experts in tables])
        self._longest = np.array([max(experts.longest or 0, PASSAGE_TOKENS) for experts in tables])
        # Under max pooling, 0 is the peak of a whole negative. How far a token lies below that says nothing.
        self._floor = torch.tensor(
            [[0.0 if method == "max" else -np.inf] for method in self._pools], device=device
        )

    def score(self, texts: Sequence[SplitText], read_all: ReadAll, by_token: bool) -> list[TextScores]:
        sentences = [part.sentence for text in texts for part in text.parts]
        read, scored = iter(read_all(sentences, partial(self._read, by_token=by_token))), []
        for text in texts:
            passages, tokens = zip(*(next(read) for _ in text.parts), strict=True)
            total = np.empty(len(self._longest))
            for longest in passages[0]:
                scores, errors = np.concatenate([own[longest] for own in passages], 1)
                np.copyto(total, text_score(scores, errors), where=self._longest == longest)
            scored.append(TextScores(total, tokens))
        return scored

    def _read(
        self, runner: Runner, sentences: Sequence[Sentence], ids: Tensor, by_token: bool
    ) -> list[_SentenceScores]:
        """Score one batch of sentences, whose padded ids are [rows, length]."""
        picked = pick_outputs(runner, ids, self._picks, lean=runner.device.type == "cpu")
        z = torch.cat([picked[site] for site in self._picks], -1).flatten(0, 1)
        passages = {own: self._passages(z, sentences, own) for own in set(self._longest.tolist())}
        tokens: list[np.ndarray | None] = [None] * len(sentences)
        if by_token:
            values = self._scaled(z).clamp_(min=self._floor).mul_(self._score_weight).sum(-1)
            rows = values.view(*ids.shape, -1).cpu().numpy()
            tokens = [row[s.start : len(s.ids)] for row, s in zip(rows, sentences, strict=True)]
        return [
            _SentenceScores({longest: found[row] for longest, found in passages.items()}, own)
            for row, own in enumerate(tokens)
        ]

    def _passages(self, z: Tensor, sentences: Sequence[Sentence], longest: int) -> list[np.ndarray]:
        """Score each sentence's passages, given the outputs [tokens of the padded batch, units]."""
        passages, width = [_passage_spans(own, longest) for own in sentences], len(z) // len(sentences)
        # A row holds a passage's start, its end and its sentence's end, in the batch's rows laid end to end.
        spans = [
            [row * width + token for token in (start, end, own[-1][1])]
            for row, own in enumerate(passages)
            for start, end in own
        ]
        starts, ends, sentence_ends = torch.tensor(spans, dtype=torch.int32).T.contiguous().to(z.device)
        found = np.empty((2, len(spans), len(self._pools)))
        for method in set(self._pools.tolist()):
            responses = z.new_empty(len(spans), z.shape[1])
            # Experts of the last token were ranked at the ends of sentences, and say little elsewhere.
            pool(z, starts, sentence_ends if method == "last" else ends, responses, method)
            np.copyto(found, self._score_and_spread(responses).cpu().numpy(), where=self._pools == method)
        found[1] = _standard_error(found[1], self._counts)
        return np.split(found, np.cumsum([len(own) for own in passages])[:-1], 1)

    def _score_and_spread(self, responses: Tensor) -> Tensor:
        """[n, units] -> [2, n, concepts]: the mean of the scaled responses, and their standard deviation."""
        scaled = self._scaled(responses)
        deviations = scaled - (scaled * self._spread_weight).sum(-1, keepdim=True)
        spread = (deviations * deviations * self._spread_weight).sum(-1).sqrt()
        return torch.stack([(scaled * self._score_weight).sum(-1), spread])

    def _scaled(self, outputs: Tensor) -> Tensor:
        """[n, units] -> [n, concepts, experts]."""
        return outputs[:, self._columns].sub_(self._off).mul_(self._scale)


def _best(checker: ConditionChecker, experts: Experts, k: int) -> list[_Expert]:
    """Return those of the first max(k, DEFAULT_K) experts that respond more strongly to positives."""
    columns = experts.table.column_names
    on = "on_mean" if "on_mean" in columns else "on_p50"
    rows = experts.table.slice(0, max(k, DEFAULT_K)).to_pylist() if {on, "off_mean"} <= set(columns) else []
    best = [
        _Expert((row["layer"], row["unit"]), row[on], row["off_mean"], rank < k)
        for rank, row in enumerate(rows)
        if row[on] > row["off_mean"]
    ]
    if not best or not best[0].is_scoring:
        raise SelfcondError(
            f"the table for {experts.concept} does not show its experts responding more to positives than to "
            "negatives, so they cannot score a text; find the experts again"
        )
    checker.check(experts.top(len(rows)))
    return best
