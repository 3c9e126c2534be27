"""Two passes over the responses: one ranks every unit, and one fetches the few that the page shows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from selfcond.experts.ranking import Labelled, Ranker, Ranking, score_blocks
from selfcond.io.progress import progress_bar
from selfcond.responses.blocks import Responses, stream_blocks
from selfcond.store.source import ResponseSource
from selfcond_kernels.scoring import average_precision

TESTED = 10  # units chosen on the training sentences, then scored on the held-out ones


@dataclass(frozen=True)
class Survey:
    """One concept's part of the result."""

    ranking: Ranking  # on all its sentences
    site_ap: np.ndarray  # [sites], the best in each; 0 where no unit is finite
    responses: np.ndarray  # [its sentences, the units shown]
    trained: Ranking | None  # on the sentences that are not held out
    held_out_ap: np.ndarray  # [up to TESTED], of the best units in `trained`


def survey(
    responses: Responses,
    source: ResponseSource,
    concepts: Sequence[Labelled],
    held: Sequence[np.ndarray | None],
    top: int,
    shown: int,
) -> list[Survey]:
    splits = {i: mask for i, mask in enumerate(held) if mask is not None}
    training = [_part(concepts[i], ~mask) for i, mask in splits.items()]
    rankings, site_ap = _rank(responses, source, [*concepts, *training], max(top, shown, TESTED))
    trained = dict(zip(splits, rankings[len(concepts) :], strict=True))

    wanted = [(concept.sentences, rankings[i].units[:shown]) for i, concept in enumerate(concepts)]
    wanted += [(concepts[i].sentences[mask], trained[i].units[:TESTED]) for i, mask in splits.items()]
    fetched = _fetch(responses, wanted, source.progress)
    held_out_ap = {
        i: average_precision(scores, torch.from_numpy(concepts[i].labels[mask])).numpy()
        for (i, mask), scores in zip(splits.items(), fetched[len(concepts) :], strict=True)
    }
    return [
        Survey(rankings[i], site_ap[i], fetched[i].numpy(), trained.get(i), held_out_ap.get(i, np.empty(0)))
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
    """float32 [sentences, units] for each pair of (sentences, units)."""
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
