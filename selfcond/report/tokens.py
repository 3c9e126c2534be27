"""Chosen units' outputs at every token of chosen sentences. The store has only their pooled responses."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from torch import Tensor

from selfcond.io.progress import progress_bar
from selfcond.model.sites import Site
from selfcond.responses.recorder import Recorder
from selfcond.responses.sentences import Sentence
from selfcond.responses.tokens import pick_outputs

DEPTHS = 6  # sentences are batched by how far into the model they must go, in this many steps

Probe = tuple[int, int, int]  # sentence, site, unit within the site


def trace(
    recorder: Recorder, sentences: Sequence[Sentence], probes: Collection[Probe], progress: bool | None
) -> dict[Probe, np.ndarray]:
    """float32 [the sentence's own tokens] for each probe. A sentence runs once, whoever asks about it."""
    asked: dict[int, list[Probe]] = defaultdict(list)
    for probe in sorted(probes):
        asked[probe[0]].append(probe)
    by_depth = defaultdict(list)
    for number, own in asked.items():
        by_depth[own[-1][1] * DEPTHS // len(recorder.sites)].append(number)
    traces: dict[Probe, np.ndarray] = {}
    recorder.expect([sentences[number] for number in asked])
    with progress_bar("tokens", len(asked), "sentence", progress) as bar:
        for numbers in by_depth.values():
            for batch, ids in recorder.runner.batches([sentences[number].ids for number in numbers]):
                traces |= _trace_batch(recorder, sentences, ids, [asked[numbers[i]] for i in batch])
                bar.update(len(batch))
    return traces


def _trace_batch(
    recorder: Recorder, sentences: Sequence[Sentence], ids: Tensor, asked: list[list[Probe]]
) -> dict[Probe, np.ndarray]:
    pending: dict[Site, list[tuple[int, Probe]]] = defaultdict(list)  # (row, probe)
    for row, own in enumerate(asked):
        for probe in own:
            pending[recorder.sites[probe[1]]].append((row, probe))
    picks = {site: ([row for row, _ in own], [probe[2] for _, probe in own]) for site, own in pending.items()}
    traces = {}
    for site, picked in pick_outputs(recorder.runner, ids, picks, recorder.is_lean).items():
        for (_, probe), values in zip(pending[site], picked.cpu().numpy(), strict=True):
            sentence = sentences[probe[0]]
            traces[probe] = values[sentence.start : len(sentence.ids)]
    return traces
