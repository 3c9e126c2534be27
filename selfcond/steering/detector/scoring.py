"""`score`: rate how much of a concept each of many texts contains.

A detector only ever scores a passage of about the length of its concept's sentences. In a longer one, an
expert's maximum would rise with the number of tokens, and a probe's mean would drown a single sentence.
"""

import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from sentencex import segment
from torch import Tensor
from transformers import PreTrainedModel

from selfcond.concepts import Concept
from selfcond.conditions.checker import ConditionChecker
from selfcond.conditions.condition import Condition
from selfcond.engine.base import Engine
from selfcond.engine.runner import Runner
from selfcond.errors import SelfcondError, SelfcondWarning, check_whole
from selfcond.experts.table import PASSAGE_TOKENS, Experts
from selfcond.io.printing import progress_bar
from selfcond.io.reading import PathLike, as_list, excerpt
from selfcond.model.anatomy import Tokenizer, input_device, longest_text, unwrap
from selfcond.model.private_api import uncompiled_name
from selfcond.model.sites import Site
from selfcond.responses.sentences import Sentence, pick_outputs, token_pieces, tokenise
from selfcond.steering.detector import DEFAULT_K
from selfcond.steering.detector.probe import Detector, Probe, find_probe, require_detector
from selfcond.steering.detector.scores import Reading, Scores
from selfcond.store.folder import StoreLike
from selfcond_kernels.pooling import pool

# This is the mean correlation between two experts' responses to plain text, as measured on three concepts.
CORRELATION = 0.15
# Plain text gives high scores more often than a normal distribution would, so chance is given a margin.
MARGIN = 1.4
# A probe skips attention sinks: tokens whose outputs are this many times as long as the median token's.
SINK_FACTOR = 10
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


class _Part(NamedTuple):
    """One sentence of a text."""

    gap: str  # the white space between the sentence before and this one
    text: str
    sentence: Sentence


class _Text(NamedTuple):
    whole: Sentence
    parts: list[_Part]


class _TextScores(NamedTuple):
    total: np.ndarray  # [concepts]
    tokens: Sequence[np.ndarray]  # Each part has an array [its own tokens, concepts].


# Given sentences and a function that reads a batch of them, this returns what was read for each sentence.
_ReadAll = Callable[[Sequence[Sentence], Callable[..., list[Any]]], list[Any]]


class _SentenceScores(NamedTuple):
    # For each value of the tables' `longest`, this has [(score, standard error), passages, concepts].
    passages: dict[int, np.ndarray]
    tokens: np.ndarray | None  # [the sentence's own tokens, concepts]


class _Expert(NamedTuple):
    place: tuple[str, int]  # layer, unit
    on: float
    off: float
    is_scoring: bool  # Experts past the first k only help to measure the spread, which a few cannot show.


class _TableScorer:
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

    def score(self, texts: Sequence[_Text], read_all: _ReadAll, by_token: bool) -> list[_TextScores]:
        sentences = [part.sentence for text in texts for part in text.parts]
        read, scored = iter(read_all(sentences, partial(self._read, by_token=by_token))), []
        for text in texts:
            passages, tokens = zip(*(next(read) for _ in text.parts), strict=True)
            total = np.empty(len(self._longest))
            for longest in passages[0]:
                scores, errors = np.concatenate([own[longest] for own in passages], 1)
                np.copyto(total, text_score(scores, errors), where=self._longest == longest)
            scored.append(_TextScores(total, tokens))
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


class _ProbeScorer:
    """Scores with probes. A probe is linear, so a passage's logit is the mean of its tokens' logits."""

    def __init__(
        self, model: PreTrainedModel, checker: ConditionChecker, probes: Sequence[Probe], device: torch.device
    ) -> None:
        modules = {uncompiled_name(name): module for name, module in model.named_modules()}
        self._probes, self._weights = probes, dict[Site, Tensor]()  # Each block has weights [width, probes].
        sites: dict[str, Site] = {}
        for column, probe in enumerate(probes):
            if probe.identity:
                probe.identity.check(checker.identity, f"the probe for {probe.concept}")
            for name, weights in zip(probe.blocks, probe.weights, strict=True):
                if name not in modules:
                    raise SelfcondError(
                        f"the probe for {probe.concept} reads the block {name}, which "
                        f"{checker.identity.name} lacks; score with the concept itself"
                    )
                if name not in sites:
                    sites[name] = Site(name, modules[name], len(weights), len(weights), "block")
                    self._weights[sites[name]] = torch.zeros(len(weights), len(probes), device=device)
                self._weights[sites[name]][:, column] = torch.from_numpy(weights).to(device)

    def score(self, texts: Sequence[_Text], read_all: _ReadAll, by_token: bool) -> list[_TextScores]:
        plans = [[_probe_passages(text, probe.longest) for probe in self._probes] for text in texts]
        sentences = [passage for plan in plans for passages in plan for passage in passages]
        sentences += [part.sentence for text in texts for part in text.parts if by_token]
        distinct = {sentence.digest: sentence for sentence in sentences}
        # A text's first token is an attention sink. If it is the only one, a copy of it is read after it.
        read = [Sentence(own.ids.repeat(2), 0) if len(own.ids) == 1 else own for own in distinct.values()]
        logits = {
            digest: own[-_length(sentence) :]
            for (digest, sentence), own in zip(distinct.items(), read_all(read, self._read), strict=True)
        }
        scored = []
        for text, plan in zip(texts, plans, strict=True):
            totals = [
                _text_logit(probe, [logits[passage.digest][:, i].compressed() for passage in plan[i]])
                for i, probe in enumerate(self._probes)
            ]
            shades = [self._shades(logits[part.sentence.digest]) for part in text.parts if by_token]
            scored.append(_TextScores(_sigmoid(np.array(totals)), shades))
        return scored

    def _read(self, runner: Runner, sentences: Sequence[Sentence], ids: Tensor) -> list[np.ma.MaskedArray]:
        """Return each sentence's logits, [its own tokens, probes]. Those of attention sinks are masked."""
        products, norms = [], []

        def project(site: Site, output: Tensor) -> bool:
            z = output.reshape(*ids.shape, -1).to(runner.device).float()
            products.append(z @ self._weights[site])
            norms.append(z.norm(dim=-1))
            return len(norms) == len(self._weights)

        runner.watch(ids, self._weights, project, lean=runner.device.type == "cpu")
        logits = torch.stack(products).sum(0).cpu().numpy() + [probe.bias for probe in self._probes]
        found = []
        for sentence, own, sizes in zip(sentences, logits, torch.stack(norms, 1).cpu().numpy(), strict=True):
            end = len(sentence.ids)
            typical = np.quantile(
                sizes[:, max(sentence.start, 1) : end], 0.5, 1, method="lower", keepdims=True
            )
            is_sink = (sizes > SINK_FACTOR * typical).any(0) | (np.arange(len(own)) == 0)
            mask = np.broadcast_to(is_sink[:, None], own.shape)
            found.append(np.ma.MaskedArray(own, mask)[sentence.start : end])
        return found

    def _shades(self, logits: np.ma.MaskedArray) -> np.ndarray:
        """A token's logit is much noisier than a sentence's, so it is drawn toward that of the negatives."""
        off, length = np.array([(probe.off_mean, probe.shortest) for probe in self._probes]).T
        return _sigmoid(off + (logits - off).filled(0) / np.sqrt(length))


def _probe_passages(text: _Text, longest: int) -> list[Sentence]:
    """Return what the model reads for a probe whose concept has sentences of up to `longest` tokens.

    A text of that length is read whole, as they were. Of a longer one, each sentence is read alone, and a
    sentence that is still too long is read in equal parts.
    """
    if _length(text.whole) <= longest:
        return [text.whole]
    return [
        Sentence(np.concatenate([own.ids[: own.start], ids]), own.start)
        for own in (part.sentence for part in text.parts)
        for ids in np.array_split(own.ids[own.start :], math.ceil(_length(own) / longest))
    ]


def _text_logit(probe: Probe, passages: Sequence[np.ndarray]) -> float:
    """Return a text's logit, given those of each passage's tokens."""
    tokens, logits = np.concatenate(passages), []
    for start, end in pairwise(np.unique(np.cumsum([0, *map(len, passages)]))):
        # The mean of a very short passage is mostly noise, so it takes in the tokens around it.
        size = min(max(end - start, probe.shortest // 2), len(tokens))
        start = np.clip((start + end - size) // 2, 0, len(tokens) - size)
        logits.append(tokens[start : start + size].mean())
    if not logits:
        return probe.off_mean
    # If one of n passages has the concept, each is that one with a chance of 1 / n, which divides its odds.
    return float(np.maximum(tokens.mean(), np.max(logits) - math.log(len(logits))))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).sigmoid().numpy()


def _length(sentence: Sentence) -> int:
    return len(sentence.ids) - sentence.start


_Scorable = Concept | PathLike | Condition | Detector


def score(
    model: torch.nn.Module | Engine,
    tokenizer: Tokenizer,
    concept: _Scorable | Iterable[_Scorable] | None = None,
    texts: str | Iterable[str] | None = None,
    *,
    k: int = DEFAULT_K,
    by_token: bool = True,
    truncate: bool = False,
    store: StoreLike = None,
    progress: bool | None = False,
    experts: Experts | Iterable[Experts] | None = None,
) -> Scores:
    """Score each text: near 0 if it is like the concept's negatives, and near 1 if it is like its positives.

    A linear probe gives a probability, and the result's `probes` tell its held-out AP. A table of experts
    gives a score that has no bounds. The plain model reads each sentence of a long text alone. The text gets
    the mean score of its sentences, or up to that of the best one if that stands out by more than chance. So
    the score does not grow with length, and one sentence among many is still found.

    Args:
        model: A causal language model, or an open engine, between its steps and on its thread.
        tokenizer: The model's tokenizer.
        concept: A Concept or anything that `load_concept` takes, to which a probe is fitted; a Condition from
            `steer`; a Probe; or a table of experts. One gives a result [texts], and a list [texts, concepts].
        texts: One string, or a list of them. A set, a dict or a whole table is refused.
        k: How many of each table's best experts to use.
        by_token: Whether to keep each token's score, in the result's `readings`.
        truncate: Whether to cut a text that is past the context length, which is otherwise refused.
        store: As for `find_experts`. It keeps the means of a concept's sentences for the next call.
        progress: Whether to show a progress bar; None shows it on a terminal.
        experts: Another name for `concept`.

    Example:
        selfcond.score(model, tokenizer, "football", ["He scored from a corner.", "It rained."])
    """
    check_whole("k", k, 1)
    if concept is not None and experts is not None:
        raise SelfcondError("score was given both a concept and experts; give one list as the concept")
    concept = experts if concept is None else concept
    given, texts = as_list(concept, "concepts"), as_list(texts, "texts")
    kinds = Concept, str, os.PathLike, Condition, Probe, Experts
    _check_kind(given, kinds, "concepts, conditions from steer, probes or tables from find_experts")
    _check_kind(texts, (str,), "strings as texts")
    if broken := next(filter(_SURROGATE.search, texts), None):
        raise SelfcondError(f"{excerpt(broken)} holds bytes that are not text; give it as valid Unicode")
    if not given:
        raise SelfcondError("there is no table, concept or condition to score with; give one or more")
    inner = model.model if isinstance(model, Engine) else unwrap(model)
    device = input_device(inner)
    checker = model.checker if isinstance(model, Engine) else ConditionChecker(inner)
    split = _split(inner, tokenizer, texts, truncate)
    finding = {"store": store, "truncate": truncate, "progress": progress}
    detectors = [_detector(model, tokenizer, own, finding) for own in given]
    tables = {i: own for i, own in enumerate(detectors) if isinstance(own, Experts)}
    probes = {i: own for i, own in enumerate(detectors) if isinstance(own, Probe)}
    scorers: list[_TableScorer | _ProbeScorer] = []
    if tables:
        scorers.append(_TableScorer(checker, list(tables.values()), k, device))
    if probes:
        scorers.append(_ProbeScorer(inner, checker, list(probes.values()), device))
    running: AbstractContextManager[Runner] = (
        model.plain() if isinstance(model, Engine) else Runner(inner, "score", lean=device.type == "cpu")
    )
    with running as runner:
        scored = [scorer.score(split, partial(_read_all, runner, progress), by_token) for scorer in scorers]
    # The scorers give the tables' columns first. These indices restore the caller's order.
    shown = 0 if isinstance(concept, kinds) else np.argsort([*tables, *probes])
    totals, readings = np.empty((len(texts), len(detectors))), []
    for total, text, *own in zip(totals, split, *scored, strict=True):
        total[:] = np.concatenate([scores.total for scores in own])
        if by_token:
            tokens = map(np.hstack, zip(*(scores.tokens for scores in own), strict=True))
            pieces, values = _token_scores(tokenizer, text.parts, tokens)
            readings.append(Reading(total[shown].copy(), pieces, values[:, shown]))
    names = [detector.concept for detector in detectors]
    return Scores.of(totals[:, shown], texts, names, readings, list(map(probes.get, range(len(names)))))


def _detector(
    model: torch.nn.Module | Engine, tokenizer: Tokenizer, given: _Scorable, finding: dict[str, Any]
) -> Detector:
    if isinstance(given, Probe | Experts):
        return given
    if isinstance(given, Condition):
        return require_detector(given)
    if isinstance(model, Engine):
        raise SelfcondError("an open engine cannot fit a probe; call find_probe first, and pass its result")
    probe = find_probe(model, tokenizer, given, **finding)
    if not probe.beats_chance:
        message = (
            f"the probe for {probe.concept} may be no better than chance: its held-out AP is "
            f"{probe.held_out_ap:.2f}, and a guess gets {probe.chance_ap:.2f}; check the labels, or give "
            "more sentences"
        )
        warnings.warn(message, SelfcondWarning, stacklevel=3)
    return probe


def _read_all(
    runner: Runner, progress: bool | None, sentences: Sequence[Sentence], read: Callable[..., list[Any]]
) -> list[Any]:
    found: dict[int, Any] = {}
    with progress_bar("score", len(sentences), "sentence", progress) as bar:
        for rows, ids in runner.batches([sentence.ids for sentence in sentences]):
            found.update(zip(rows.tolist(), read(runner, [sentences[row] for row in rows], ids), strict=True))
            bar.update(len(rows))
    return [found[row] for row in range(len(sentences))]


def _check_kind(items: list[Any], kinds: tuple[type, ...], wanted: str) -> None:
    for item in items:
        if not isinstance(item, kinds):
            raise SelfcondError(f"score takes {wanted}, and was given {excerpt(item)}")


def _split(model: PreTrainedModel, tokenizer: Tokenizer, texts: list[str], truncate: bool) -> list[_Text]:
    """Each text's sentences. Each is tokenised alone, so that it scores as it would by itself."""
    split, limit = [], longest_text(model)
    for text, whole in zip(texts, tokenise(model, tokenizer, texts, truncate), strict=True):
        if truncate and len(whole.ids) == limit:
            text = "".join(token_pieces(tokenizer, text, whole, whole.ids[whole.start :])[0])
        spans = _sentence_spans(text)
        own = [text[start:end] for start, end in spans]
        gaps = ["", *(text[end:start] for (_, end), (start, _) in pairwise(spans))]
        sentences = tokenise(model, tokenizer, own, truncate) if len(own) > 1 else [whole]
        split.append(_Text(whole, list(map(_Part, gaps, own, sentences))))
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
