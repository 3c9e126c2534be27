"""`score`: rate how much of a concept each of many texts contains.

A response is a maximum over tokens, so it rises with their number. The experts therefore only ever score a
passage of about the length of a concept's sentences.
"""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from sentencex import segment
from torch import Tensor
from transformers import PreTrainedModel

from selfcond.conditions.fit import Fit
from selfcond.engine.base import Engine
from selfcond.engine.runner import Runner
from selfcond.errors import SelfcondError, check_whole
from selfcond.experts.table import Experts
from selfcond.io.printing import progress_bar
from selfcond.io.reading import as_list, excerpt
from selfcond.model.anatomy import Tokenizer, input_device, longest_text, unwrap
from selfcond.responses.sentences import Sentence, pick_outputs, token_pieces, tokenise
from selfcond.steering.detector import DEFAULT_K
from selfcond.steering.detector.scores import Reading, Scores
from selfcond_kernels.pooling import pool

PASSAGE_TOKENS = 24
# This is the mean correlation between two experts' responses to plain text, as measured on three concepts.
CORRELATION = 0.15
# Plain text gives high scores more often than a normal distribution would, so chance is given a margin.
MARGIN = 1.4
LONG_SPAN = 120  # A span of more characters than this is also split inside its quotes and brackets.
# These are quotation marks and brackets, except for an apostrophe inside a word.
_ENCLOSING = re.compile(r"""["`“”„‟‚‛«»‹›()\[\]{}（）「」『』《》〈〉【】]|(?<!\w)['‘’]|['‘’](?!\w)""")
_SURROGATE = re.compile("[\ud800-\udfff]")


def _sentence_spans(text: str) -> list[tuple[int, int]]:
    """Where each sentence starts and ends. Only the white space between two sentences is left out."""
    spans = []
    for start, end in _segment(text, text):
        span = text[start:end]
        # The segmenter never splits inside quotes or brackets, which may enclose a whole page.
        parts = _segment(span, _ENCLOSING.sub(" ", span)) if len(span) > LONG_SPAN else [(0, len(span))]
        spans += [(start + first, start + last) for first, last in parts]
    return spans


def _segment(text: str, masked: str) -> list[tuple[int, int]]:
    """Split `text` where the segmenter splits `masked`, a copy in which some characters may be spaces."""
    spans: list[tuple[int, int]] = []
    start = done = 0
    has_word = False
    for sentence in map(str.strip, segment("en", masked)):
        if not any(map(str.isalnum, sentence)) or (found := masked.find(sentence, done)) < 0:
            continue  # Bare punctuation stays with the sentence before it.
        end = found + len(sentence)
        if has_word:
            # A masked opening mark belongs to the sentence that follows it.
            while found > done and masked[found - 1] != text[found - 1]:
                found -= 1
            spans.append((start, start + len(text[start:found].rstrip())))
            start = found
        has_word, done = True, end
    return [*spans, (start, len(text))]


def _passage_spans(sentence: Sentence) -> list[tuple[int, int]]:
    """The sentence's own tokens, or else the fewest windows of `PASSAGE_TOKENS` that cover them evenly."""
    first, end = sentence.start, len(sentence.ids)
    steps = math.ceil((end - first) / PASSAGE_TOKENS) - 1
    if not steps:
        return [(first, end)]
    starts = (first + (end - first - PASSAGE_TOKENS) * step // steps for step in range(steps + 1))
    return [(start, start + PASSAGE_TOKENS) for start in starts]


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
    passages: np.ndarray  # [passages, concepts]
    errors: np.ndarray  # the standard error of each of those scores
    tokens: np.ndarray | None  # [the sentence's own tokens, concepts]


class _Expert(NamedTuple):
    place: tuple[str, int]  # layer, unit
    on: float
    off: float
    is_scoring: bool  # Experts past the first k only help to measure the spread, which a few cannot show.


class _Scorer:
    """Scores sentences. Each expert's response is scaled so that its class means are 0 and 1."""

    def __init__(self, fit: Fit, tables: Sequence[Experts], k: int, device: torch.device) -> None:
        chosen = [_best(fit, experts, k) for experts in tables]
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
        self._picks = {fit.layout.sites[layer]: (slice(None), own) for layer, own in units.items()}
        self._pools = np.array([experts.pool for experts in tables])
        # Under max pooling, 0 is the peak of a whole negative. How far a token lies below that says nothing.
        self._floor = torch.tensor(
            [[0.0 if method == "max" else -np.inf] for method in self._pools], device=device
        )

    def read(
        self, runner: Runner, sentences: Sequence[Sentence], ids: Tensor, by_token: bool
    ) -> list[_SentenceScores]:
        """Score one batch of sentences, whose padded ids are [rows, length]."""
        picked = pick_outputs(runner, ids, self._picks, lean=runner.device.type == "cpu")
        z = torch.cat([picked[site] for site in self._picks], -1).flatten(0, 1)
        passages = list(map(_passage_spans, sentences))
        # A row holds a passage's start, its end and its sentence's end, in the batch's rows laid end to end.
        spans = [
            [row * ids.shape[1] + token for token in (start, end, own[-1][1])]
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
        cuts = np.cumsum([len(own) for own in passages])[:-1]
        scores, errors = np.split(found[0], cuts), np.split(_standard_error(found[1], self._counts), cuts)
        tokens: list[np.ndarray | None] = [None] * len(sentences)
        if by_token:
            values = self._scaled(z).clamp_(min=self._floor).mul_(self._score_weight).sum(-1)
            rows = values.view(*ids.shape, -1).cpu().numpy()
            tokens = [row[s.start : len(s.ids)] for row, s in zip(rows, sentences, strict=True)]
        return list(map(_SentenceScores, scores, errors, tokens))

    def _score_and_spread(self, responses: Tensor) -> Tensor:
        """[n, units] -> [2, n, concepts]: the mean of the scaled responses, and their standard deviation."""
        scaled = self._scaled(responses)
        deviations = scaled - (scaled * self._spread_weight).sum(-1, keepdim=True)
        spread = (deviations * deviations * self._spread_weight).sum(-1).sqrt()
        return torch.stack([(scaled * self._score_weight).sum(-1), spread])

    def _scaled(self, outputs: Tensor) -> Tensor:
        """[n, units] -> [n, concepts, experts]."""
        return outputs[:, self._columns].sub_(self._off).mul_(self._scale)


def _best(fit: Fit, experts: Experts, k: int) -> list[_Expert]:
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
    fit.check(experts.top(len(rows)))
    return best


class _Part(NamedTuple):
    """One sentence of a text."""

    gap: str  # the white space between the sentence before and this one
    text: str
    sentence: Sentence


def score(
    model: torch.nn.Module | Engine,
    tokenizer: Tokenizer,
    experts: Experts | Iterable[Experts],
    texts: str | Iterable[str],
    *,
    k: int = DEFAULT_K,
    by_token: bool = True,
    truncate: bool = False,
    progress: bool | None = False,
) -> Scores:
    """Score each text: about 0 on the concept's negatives and 1 on its positives, with no bounds.

    The plain model reads each sentence alone, once for all concepts, and only as far as the deepest expert.
    A text gets the mean score of its sentences, or up to that of the best one if that stands out by more
    than chance. So the score does not grow with length, and one sentence among many is still found.

    Args:
        model: A causal language model, or an open engine, between its steps and on its thread.
        tokenizer: The model's tokenizer.
        experts: A table, for a result [texts]; or several, for [texts, concepts].
        texts: One string, or a list of them. A set, a dict or a whole table is refused.
        k: How many of each table's best experts to use.
        by_token: Whether to keep each token's score, in the result's `readings`.
        truncate: Whether to cut a text that is past the context length, which is otherwise refused.
        progress: Whether to show a progress bar; None shows it on a terminal.

    Example:
        selfcond.score(model, tokenizer, experts, ["He scored from a corner.", "It rained."])
    """
    check_whole("k", k, 1)
    tables = as_list(experts, "tables")
    texts = as_list(texts, "texts")
    _check_kind(tables, Experts, "tables from find_experts or load_experts")
    _check_kind(texts, str, "strings as texts")
    if broken := next(filter(_SURROGATE.search, texts), None):
        raise SelfcondError(f"{excerpt(broken)} holds bytes that are not text; give it as valid Unicode")
    if not tables:
        raise SelfcondError("there is no table of experts to score with; give one or more")
    inner = model.model if isinstance(model, Engine) else unwrap(model)
    device = input_device(inner)
    scorer = _Scorer(model.fit if isinstance(model, Engine) else Fit(inner), tables, k, device)
    split = _split(inner, tokenizer, texts, truncate)
    sentences = [part.sentence for parts in split for part in parts]
    running: AbstractContextManager[Runner] = (
        model.plain() if isinstance(model, Engine) else Runner(inner, "score", lean=device.type == "cpu")
    )
    read: dict[int, _SentenceScores] = {}
    with running as runner, progress_bar("score", len(sentences), "sentence", progress) as bar:
        for rows, ids in runner.batches([sentence.ids for sentence in sentences]):
            batch = scorer.read(runner, [sentences[row] for row in rows], ids, by_token)
            read.update(zip(rows.tolist(), batch, strict=True))
            bar.update(len(rows))
    shown = 0 if isinstance(experts, Experts) else slice(None)
    totals, readings, numbers = np.empty((len(texts), len(tables))), [], iter(range(len(sentences)))
    for total, parts in zip(totals, split, strict=True):
        passages, errors, tokens = zip(*(read.pop(next(numbers)) for _ in parts), strict=True)
        total[:] = text_score(np.concatenate(passages), np.concatenate(errors))
        if by_token:
            pieces, values = _token_scores(tokenizer, parts, tokens)
            readings.append(Reading(total[shown].copy(), pieces, values[:, shown]))
    return Scores.of(totals[:, shown], texts, [table.concept for table in tables], readings)


def _check_kind(items: list[Any], kind: type, wanted: str) -> None:
    for item in items:
        if not isinstance(item, kind):
            raise SelfcondError(f"score takes {wanted}, and was given {excerpt(item)}")


def _split(
    model: PreTrainedModel, tokenizer: Tokenizer, texts: list[str], truncate: bool
) -> list[list[_Part]]:
    """Each text's sentences. Each is tokenised alone, so that it scores as it would by itself."""
    split, limit = [], longest_text(model)
    for text, whole in zip(texts, tokenise(model, tokenizer, texts, truncate), strict=True):
        if truncate and len(whole.ids) == limit:
            text = "".join(token_pieces(tokenizer, text, whole, whole.ids[whole.start :])[0])
        spans = _sentence_spans(text)
        own = [text[start:end] for start, end in spans]
        gaps = ["", *(text[end:start] for (_, end), (start, _) in pairwise(spans))]
        sentences = tokenise(model, tokenizer, own, truncate) if len(own) > 1 else [whole]
        split.append(list(map(_Part, gaps, own, sentences)))
    return split


def _token_scores(
    tokenizer: Tokenizer, parts: list[_Part], tokens: Iterable[np.ndarray]
) -> tuple[list[str], np.ndarray]:
    """The pieces of a whole text and their values. The space before a sentence joins its first piece."""
    pieces, values = [], []
    for (gap, text, sentence), own in zip(parts, tokens, strict=True):
        (first, *rest), peaks = token_pieces(tokenizer, text, sentence, own)
        pieces += [gap + first, *rest]
        values.append(peaks)
    return pieces, np.concatenate(values)
