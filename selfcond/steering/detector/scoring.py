"""`score`: rate how much of a concept each of many texts contains."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import filterfalse
from typing import Any

import numpy as np
import torch

from selfcond.concepts import Concept
from selfcond.conditions.checker import ConditionChecker
from selfcond.conditions.condition import Condition
from selfcond.engine.base import Engine
from selfcond.engine.runner import Runner
from selfcond.errors import SelfcondError, SelfcondWarning, check_whole
from selfcond.experts.table import Experts
from selfcond.io.printing import progress_bar
from selfcond.io.reading import PathLike, as_list, excerpt, is_unicode
from selfcond.model.anatomy import Tokenizer, input_device, unwrap
from selfcond.responses.sentences import Sentence
from selfcond.steering.detector import DEFAULT_K
from selfcond.steering.detector.probe import Detector, Probe, ProbeScorer, find_probe, require_detector
from selfcond.steering.detector.scores import Reading, Scores
from selfcond.steering.detector.splitting import split_texts, token_scores
from selfcond.steering.detector.table import TableScorer
from selfcond.store.folder import StoreLike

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
    if broken := next(filterfalse(is_unicode, texts), None):
        raise SelfcondError(f"{excerpt(broken)} holds bytes that are not text; give it as valid Unicode")
    if not given:
        raise SelfcondError("there is no table, concept or condition to score with; give one or more")
    inner = model.model if isinstance(model, Engine) else unwrap(model)
    device = input_device(inner)
    checker = model.checker if isinstance(model, Engine) else ConditionChecker(inner)
    split = split_texts(inner, tokenizer, texts, truncate)
    finding = {"store": store, "truncate": truncate, "progress": progress}
    detectors = [_detector(model, tokenizer, own, finding) for own in given]
    tables = {i: own for i, own in enumerate(detectors) if isinstance(own, Experts)}
    probes = {i: own for i, own in enumerate(detectors) if isinstance(own, Probe)}
    scorers: list[TableScorer | ProbeScorer] = []
    if tables:
        scorers.append(TableScorer(checker, list(tables.values()), k, device))
    if probes:
        scorers.append(ProbeScorer(inner, tokenizer, checker, list(probes.values()), device))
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
            pieces, values = token_scores(tokenizer, text.parts, tokens)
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
