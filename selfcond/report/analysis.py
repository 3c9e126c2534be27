"""The atlas's analyses: each concept's best units, their held-out AP, token outputs and overlaps."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import xxhash
from torch import Tensor

from selfcond.experts.ranking import Labelled, Ranker, Ranking, score_blocks
from selfcond.io.printing import progress_bar
from selfcond.model.sites import Site
from selfcond.responses.blocks import Responses, stream_blocks
from selfcond.responses.recorder import Recorder
from selfcond.responses.sentences import Sentence, pick_outputs
from selfcond.store.source import ResponseSource
from selfcond_kernels.scoring import average_precision

CHANCE_QUANTILE = 0.95
_NEIGHBOURS = 10
_TESTED = 10  # This many units are chosen on the training split and scored on the held-out one.
_DEPTHS = 6  # Sentences are batched in this many groups, by the deepest site that they need.
Query = tuple[int, int, int]  # sentence, site, unit within the site


@dataclass(frozen=True)
class ConceptAnalysis:
    """The results for one concept."""

    ranking: Ranking  # on all its sentences
    site_ap: np.ndarray  # [sites], the best in each; 0 where no unit is finite
    responses: np.ndarray  # [its sentences, the units shown]
    trained: Ranking | None  # on the sentences that are not held out
    held_out_ap: np.ndarray  # [up to TESTED], of the best units in `trained`


def analyse_concepts(
    responses: Responses,
    source: ResponseSource,
    concepts: Sequence[Labelled],
    held: Sequence[np.ndarray | None],
    top: int,
    shown: int,
) -> list[ConceptAnalysis]:
    """Rank each concept's units on all its sentences and on its training split, and test the latter."""
    splits = {i: mask for i, mask in enumerate(held) if mask is not None}
    training = [_part(concepts[i], ~mask) for i, mask in splits.items()]
    rankings, site_ap = _rank(responses, source, [*concepts, *training], max(top, shown, _TESTED))
    trained = dict(zip(splits, rankings[len(concepts) :], strict=True))

    wanted = [(concept.sentences, rankings[i].units[:shown]) for i, concept in enumerate(concepts)]
    wanted += [(concepts[i].sentences[mask], trained[i].units[:_TESTED]) for i, mask in splits.items()]
    fetched = _fetch(responses, wanted, source.progress)
    held_out_ap = {
        i: average_precision(scores, torch.from_numpy(concepts[i].labels[mask])).numpy()
        for (i, mask), scores in zip(splits.items(), fetched[len(concepts) :], strict=True)
    }
    return [
        ConceptAnalysis(
            rankings[i], site_ap[i], fetched[i].numpy(), trained.get(i), held_out_ap.get(i, np.empty(0))
        )
        for i in range(len(concepts))
    ]


def _part(concept: Labelled, mask: np.ndarray) -> Labelled:
    return Labelled(concept.sentences[mask], concept.labels[mask])


def _rank(
    responses: Responses, source: ResponseSource, concepts: Sequence[Labelled], top: int
) -> tuple[list[Ranking], np.ndarray]:
    recorder = source.recorder
    widths = torch.tensor([site.width for site in recorder.sites])
    site_of = torch.repeat_interleave(widths)
    site_ap = torch.zeros(len(concepts), len(widths))
    ranker = Ranker(len(concepts), recorder.units, top, source.store.scratch if source.store else None)
    with progress_bar("scoring", recorder.units, "unit", source.progress) as bar:
        for first, scores in score_blocks(responses, concepts, recorder.device):
            ap = scores[:, 0].nan_to_num(0.0)
            site_ap, site_of = site_ap.to(ap.device), site_of.to(ap.device)
            site_ap.scatter_reduce_(1, site_of[first : first + ap.shape[1]].expand_as(ap), ap, "amax")
            ranker.add(first, scores)
            bar.update(ap.shape[1])
    return list(ranker.rankings()), site_ap.cpu().numpy()


def _fetch(
    responses: Responses, wanted: Sequence[tuple[np.ndarray, np.ndarray]], progress: bool | None
) -> list[torch.Tensor]:
    """Return the responses, float32 [sentences, units], for each pair of (sentences, units)."""
    rows = [torch.from_numpy(responses.rows[sentences]) for sentences, _ in wanted]
    fetched = [torch.empty(len(sentences), len(units)) for sentences, units in wanted]
    columns = [(int(u), i, column) for i, (_, units) in enumerate(wanted) for column, u in enumerate(units)]
    columns.sort(reverse=True)
    with progress_bar("distributions", responses.units, "unit", progress) as bar:
        for first, block in stream_blocks(responses, torch.device("cpu")):
            while columns and columns[-1][0] < first + block.shape[1]:
                unit, i, column = columns.pop()
                fetched[i][:, column] = block[rows[i], unit - first]
            bar.update(block.shape[1])
    return fetched


def seeded_order(sentences: Sequence[Sentence], seed: int) -> np.ndarray:
    """Return a random sort key for each sentence that does not depend on the other sentences."""
    return np.array([xxhash.xxh3_64_intdigest(s.digest, seed=seed) for s in sentences], np.uint64)


def hold_out(concept: Labelled, order: np.ndarray, share: float) -> np.ndarray | None:
    """Return a mask that holds out `share` of each class. Repeats of a sentence stay together.

    Return None if a class has too few sentences to be in both splits.
    """
    held = np.zeros(len(concept.labels), bool)
    for members in (concept.labels, ~concept.labels):
        distinct = np.unique(concept.sentences[members])
        count = min(max(round(share * len(distinct)), 1), len(distinct) - 1)
        held |= np.isin(concept.sentences, distinct[np.argsort(order[distinct], kind="stable")[:count]])
    both = all(len(np.unique(concept.labels[side])) == 2 for side in (held, ~held))
    return held if both else None


@lru_cache(maxsize=4096)
def chance(positives: int, total: int) -> tuple[float, float]:
    """Return the mean AP of a random order, which exceeds the share of positives, and its CHANCE_QUANTILE."""
    harmonic = (1 / np.arange(1, total + 1)).sum()
    mean = (positives - 1 + harmonic * (total - positives) / total) / (total - 1)
    # In a random order, the negatives fall into the gaps between positives as a Dirichlet-multinomial.
    random = np.random.default_rng(0)
    samples = max(40, min(4000, 1_000_000 // positives))
    gaps = random.multinomial(total - positives, random.dirichlet(np.ones(positives + 1), samples))
    hits = np.arange(1, positives + 1)
    ap = (hits / (hits + gaps[:, :-1].cumsum(1))).mean(1)
    return float(mean), float(np.quantile(ap, CHANCE_QUANTILE, method="higher"))


def neighbours(experts: Sequence[np.ndarray]) -> Iterator[list[tuple[int, int]]]:
    """Yield for each concept the concepts that share the most units with it, as (concept, units shared)."""
    owners = defaultdict(list)
    for concept, units in enumerate(experts):
        for unit in units.tolist():
            owners[unit].append(concept)
    for concept, units in enumerate(experts):
        shared: Counter[int] = Counter()
        for unit in units.tolist():
            shared.update(owners[unit])
        del shared[concept]
        yield sorted(shared.items(), key=lambda pair: (-pair[1], pair[0]))[:_NEIGHBOURS]


def trace(
    recorder: Recorder, sentences: Sequence[Sentence], queries: Collection[Query], progress: bool | None
) -> dict[Query, np.ndarray]:
    """Return each query's outputs, float32 [the sentence's own tokens]. Each sentence runs once."""
    asked: dict[int, list[Query]] = defaultdict(list)
    for query in sorted(queries):
        asked[query[0]].append(query)
    by_depth = defaultdict(list)
    for number, own in asked.items():
        by_depth[own[-1][1] * _DEPTHS // len(recorder.sites)].append(number)
    traces: dict[Query, np.ndarray] = {}
    recorder.expect([sentences[number] for number in asked])
    with progress_bar("tokens", len(asked), "sentence", progress) as bar:
        for numbers in by_depth.values():
            for batch, ids in recorder.runner.batches([sentences[number].ids for number in numbers]):
                traces |= _trace_batch(recorder, sentences, ids, [asked[numbers[i]] for i in batch])
                bar.update(len(batch))
    return traces


def _trace_batch(
    recorder: Recorder, sentences: Sequence[Sentence], ids: Tensor, asked: list[list[Query]]
) -> dict[Query, np.ndarray]:
    pending: dict[Site, list[tuple[int, Query]]] = defaultdict(list)  # (row, probe)
    for row, own in enumerate(asked):
        for query in own:
            pending[recorder.sites[query[1]]].append((row, query))
    picks = {site: ([row for row, _ in own], [query[2] for _, query in own]) for site, own in pending.items()}
    traces = {}
    for site, picked in pick_outputs(recorder.runner, ids, picks, recorder.is_lean).items():
        for (_, query), values in zip(pending[site], picked.cpu().numpy(), strict=True):
            sentence = sentences[query[0]]
            traces[query] = values[sentence.start : len(sentence.ids)]
    return traces
