"""Building the atlas's data, which is plain JSON, from concepts and a model."""

import math
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from selfcond.concepts import Concept
from selfcond.concepts.checking import check_concept
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.experts.finding import Corpus, OnError
from selfcond.model.anatomy import Tokenizer
from selfcond.model.sites import Site
from selfcond.report.analysis import (
    ConceptAnalysis,
    Query,
    analyse_concepts,
    chance,
    hold_out,
    neighbours,
    seeded_order,
    trace,
)
from selfcond.report.page import Detail
from selfcond.responses.recorder import Recorder
from selfcond.responses.sentences import token_pieces
from selfcond.store.folder import StoreLike
from selfcond.store.source import ResponseSource
from selfcond_kernels.scoring import COLUMNS

VERSION = 1
BINS = 28
WINDOW = 64  # A long sentence shows this many tokens around its peak.

Json = dict[str, Any]


def build_atlas(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    concepts: Sequence[Concept],
    detail: Detail | None = None,
    *,
    sites: str | Sequence[str] | None = None,
    pool: str = "max",
    store: StoreLike = None,
    truncate: bool = False,
    progress: bool | None = None,
    on_error: OnError = None,
) -> Json:
    """Analyse the concepts, and return the data that `write_page` shows.

    Args:
        model: A causal language model.
        tokenizer: Its tokenizer.
        concepts: The concepts to show. Their names must differ.
        detail: How much to keep about each concept.
        sites, pool, store, truncate, progress, on_error: As for `find_all_experts`.

    Example:
        atlas = build_atlas(model, tokenizer, [load_concept("football")], Detail(units=3))
    """
    detail = detail or Detail()
    recorder = Recorder(model, sites, pool)
    corpus = Corpus.of(recorder.model, tokenizer, concepts, truncate, on_error)
    if not corpus.concepts:
        raise SelfcondError("there is no concept to report on; give at least one that the model can read")
    if len({concept.name for concept in corpus.concepts}) < len(corpus.concepts):
        raise SelfcondError("two of the concepts have the same name; rename one")
    order = seeded_order(corpus.sentences, detail.seed)
    held = [hold_out(concept, order, detail.held_out) for concept in corpus.labelled]
    with recorder:
        source = ResponseSource(recorder, store, progress)
        analyses = source.use(
            corpus.sentences,
            lambda found: analyse_concepts(found, source, corpus.labelled, held, detail.top, detail.units),
        )
        _check_finite(analyses)
        serialiser = _Serialiser(recorder.sites, tokenizer, corpus, analyses, detail)
        traces = trace(recorder, corpus.sentences, serialiser.queries(), progress)
    overlaps = neighbours([found.ranking.units[: detail.top] for found in analyses])
    name = str(recorder.model.name_or_path) or type(recorder.model).__name__
    return {
        "version": VERSION,
        # Pages are shared, so omit the path.
        "model": Path(name).resolve().name if os.path.isdir(name) else name,
        "pool": pool,
        "units": recorder.units,
        "sentences": len(corpus.sentences),
        "top": min(detail.top, recorder.units),
        "seed": detail.seed,
        "sites": _describe_sites(recorder.sites),
        "concepts": [serialiser.concept(i, held[i], shared, traces) for i, shared in enumerate(overlaps)],
    }


@dataclass
class _Serialiser:
    """Turns each concept's analysis into JSON."""

    sites: Sequence[Site]
    tokenizer: Tokenizer
    corpus: Corpus
    analyses: Sequence[ConceptAnalysis]
    detail: Detail

    def __post_init__(self) -> None:
        self._starts = np.cumsum([0, *(site.width for site in self.sites)])

    def queries(self) -> set[Query]:
        return {
            query
            for i, found in enumerate(self.analyses)
            for rank in range(found.responses.shape[1])
            for _, query in self._examples(i, rank)
        }

    def concept(
        self, i: int, held: np.ndarray | None, shared: list[tuple[int, int]], traces: dict[Query, np.ndarray]
    ) -> Json:
        concept, found = self.corpus.concepts[i], self.analyses[i]
        positives = set(concept.positives)
        in_sites = [self._locate(unit)[0] for unit in found.ranking.units[: self.detail.top]]
        notes = check_concept(concept).findings()
        if found.ranking.non_finite:
            notes.append(f"{found.ranking.non_finite:,} units have NaN or inf responses and are not ranked")
        return {
            "name": concept.name,
            "group": concept.group,
            "source": concept.source,
            "positives": len(concept.positives),
            "negatives": len(concept.negatives),
            "notes": notes,
            "site_ap": _rounded(found.site_ap),
            "site_experts": np.bincount(in_sites, minlength=len(self.sites)).tolist(),
            "held_out": self._held_out(i, held),
            "units": [self._unit(i, rank, traces) for rank in range(found.responses.shape[1])],
            "overlap": [
                {
                    "concept": other,
                    "units": count,
                    "positives": len(positives.intersection(self.corpus.concepts[other].positives)),
                }
                for other, count in shared
            ],
        }

    def _held_out(self, i: int, held: np.ndarray | None) -> Json | None:
        found = self.analyses[i]
        if held is None or found.trained is None or not len(found.held_out_ap):
            return None
        positives, total = int(self.corpus.labelled[i].labels[held].sum()), int(held.sum())
        mean, bound = _rounded(chance(positives, total))
        count = len(found.held_out_ap)
        return {
            "positives": positives,
            "negatives": total - positives,
            "chance": mean,
            "bound": bound,
            "units": [self._locate(unit) for unit in found.trained.units[:count]],
            "train_ap": _rounded(found.trained.scores[0, :count]),
            "ap": _rounded(found.held_out_ap),
        }

    def _unit(self, i: int, rank: int, traces: dict[Query, np.ndarray]) -> Json:
        found, labels = self.analyses[i], self.corpus.labelled[i].labels
        site, unit = self._locate(found.ranking.units[rank])
        responses = found.responses[:, rank].astype(float)
        edges = np.histogram_bin_edges(responses, BINS)
        return {
            "site": site,
            "unit": unit,
            **dict(zip(COLUMNS, _rounded(found.ranking.scores[:, rank]), strict=True)),
            "range": _rounded(edges[[0, -1]]),
            "on": np.histogram(responses[labels], edges)[0].tolist(),
            "off": np.histogram(responses[~labels], edges)[0].tolist(),
            "examples": [
                {"positive": bool(labels[row]), "response": _rounded([responses[row]])[0]}
                | self._tokens(self.corpus.concepts[i].sentences[row], query, traces[query])
                for row, query in self._examples(i, rank)
            ],
        }

    def _examples(self, i: int, rank: int) -> list[tuple[int, Query]]:
        """Return the sentences with a unit's highest responses, and the highest negative if it is missing."""
        if not self.detail.sentences:
            return []
        found, labelled = self.analyses[i], self.corpus.labelled[i]
        distinct = np.sort(np.unique(labelled.sentences, return_index=True)[1])
        rows = distinct[np.argsort(-found.responses[distinct, rank], kind="stable")]
        chosen = dict.fromkeys([*rows[: self.detail.sentences], *rows[~labelled.labels[rows]][:1]])
        site, unit = self._locate(found.ranking.units[rank])
        return [(int(row), (int(labelled.sentences[row]), site, unit)) for row in chosen]

    def _tokens(self, text: str, query: Query, values: np.ndarray) -> Json:
        pieces, peaks = token_pieces(self.tokenizer, text, self.corpus.sentences[query[0]], values)
        start = max(0, min(int(np.argmax(peaks)) - WINDOW // 2, len(peaks) - WINDOW))
        shown = slice(start, start + WINDOW)
        return {
            "tokens": pieces[shown],
            "values": _rounded(peaks[shown], 4),
            "cut": [start > 0, shown.stop < len(peaks)],
        }

    def _locate(self, unit: int) -> tuple[int, int]:
        site = int(self._starts.searchsorted(unit, "right")) - 1
        return site, int(unit - self._starts[site])


def _check_finite(analyses: Sequence[ConceptAnalysis]) -> None:
    advice = "if the model runs in fp16, try bf16 or fp32"
    if not any(len(found.ranking.units) for found in analyses):
        raise SelfcondError(f"every unit has NaN or inf responses; {advice}")
    if count := sum(found.ranking.non_finite > 0 for found in analyses):
        message = f"for {count:,} concept(s), units with NaN or inf responses are not ranked; {advice}"
        warnings.warn(message, SelfcondWarning, stacklevel=3)


def _describe_sites(sites: Sequence[Site]) -> list[Json]:
    """Return each site's block number and its kind, which is the rest of its name."""
    parts = [re.fullmatch(r"(.*?\.|)(\d+)(?:\.|$)(.*)", site.name) for site in sites]
    stacks = {found[1] for found in parts if found}
    return [
        {
            "name": site.name,
            "block": int(found[2]) if found else 0,
            "kind": (found[1] if len(stacks) > 1 else "") + found[3] if found else site.name,
        }
        for site, found in zip(sites, parts, strict=True)
    ]


def _rounded(values: Any, digits: int = 7) -> list[float | None]:
    """Round to `digits` significant digits, with None for NaN and inf.

    The page rounds again. Rounding twice is wrong only if the first result ends in 5, so such a value is left
    unrounded.
    """

    def rounded(value: float) -> float:
        text = f"{value:.{digits - 1}e}"
        return float(value if text.partition("e")[0].rstrip("0.").endswith("5") else text)

    return [rounded(value) if math.isfinite(value) else None for value in values]
