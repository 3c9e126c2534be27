"""Chosen units' outputs at every token of chosen sentences. The store has only their pooled responses."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfcond.model.anatomy import Tokenizer
from selfcond.model.patching import inference
from selfcond.progress import progress_bar
from selfcond.responses.recorder import BATCHING, Recorder
from selfcond.responses.sentences import Sentence, plan_batches

DEPTHS = 6  # sentences are batched by how far into the model they must go, in this many steps

Probe = tuple[int, int, int]  # sentence, site, unit within the site


class _AllTraced(Exception):
    """Ends a forward pass after the last site that is asked about."""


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
    max_tokens, overhead = BATCHING.get(recorder.device.type, BATCHING["cpu"])
    traces: dict[Probe, np.ndarray] = {}
    with progress_bar("tokens", len(asked), "sentence", progress) as bar:
        for numbers in by_depth.values():
            lengths = np.array([len(sentences[number].ids) for number in numbers])
            for batch in plan_batches(lengths, max_tokens, max_tokens, overhead):
                traces |= _trace_batch(recorder, sentences, {numbers[i]: asked[numbers[i]] for i in batch})
                bar.update(len(batch))
    return traces


def _trace_batch(
    recorder: Recorder, sentences: Sequence[Sentence], asked: dict[int, list[Probe]]
) -> dict[Probe, np.ndarray]:
    length = max(len(sentences[number].ids) for number in asked)
    ids = np.stack(
        [np.pad(sentences[n].ids, (0, length - len(sentences[n].ids)), mode="edge") for n in asked]
    )
    pending: dict[int, list[tuple[int, Probe]]] = defaultdict(list)  # site -> (row, probe)
    for row, own in enumerate(asked.values()):
        for probe in own:
            pending[probe[1]].append((row, probe))
    traces = {}

    def keep(site: int, module: Any, args: Any, output: Tensor) -> None:
        rows, probes = zip(*pending.pop(site), strict=True)
        picked = output.reshape(*ids.shape, -1)[list(rows), :, [unit for _, _, unit in probes]]
        for probe, values in zip(probes, picked.float().cpu().numpy(), strict=True):
            sentence = sentences[probe[0]]
            traces[probe] = values[sentence.start : len(sentence.ids)]
        # An offloaded block has to reach its end to give its weights back.
        if not pending and not hasattr(recorder.model, "hf_device_map"):
            raise _AllTraced

    with ExitStack() as stack, inference(recorder.model), suppress(_AllTraced):
        for site in pending:
            stack.enter_context(recorder.sites[site].module.register_forward_hook(partial(keep, site)))
        recorder.model.base_model(input_ids=torch.from_numpy(ids).long().to(recorder.device), use_cache=False)
    return traces


def spell_tokens(
    tokenizer: Tokenizer, text: str, sentence: Sentence, values: np.ndarray
) -> tuple[list[str], list[float]]:
    """The text in pieces, a token each, with their values. Tokens that share a character share a piece."""
    if not tokenizer.is_fast:  # it gives no offsets
        return [str(tokenizer.decode([i])) for i in sentence.ids[sentence.start :].tolist()], values.tolist()
    offsets = tokenizer(text, return_offsets_mapping=True, verbose=False)["offset_mapping"]
    pieces: list[str] = []
    peaks: list[float] = []
    done = 0
    for (_, end), value in zip(offsets[sentence.start : len(sentence.ids)], values.tolist(), strict=True):
        if pieces and end <= done:
            peaks[-1] = max(peaks[-1], value)
        else:
            pieces.append(text[done:end])
            peaks.append(value)
            done = end
    return pieces, peaks
