"""A recorder in this process, as a store sees it."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from selfcond.io.progress import progress_bar
from selfcond.model.memory import free_memory
from selfcond.responses.blocks import HeldResponses, stream_blocks
from selfcond.responses.recorder import Recorder
from selfcond.responses.sentences import Sentence
from selfcond.store.folder import Entry
from selfcond.store.key import first_key, response_key, settings_digest
from selfcond.store.origin import ROUNDING, Origin
from selfcond.store.stored import StoredResponses
from selfcond.store.writing import writing

HELD_BYTES = 1 << 30  # in the host's memory beside a store; more are read from the files


class LocalResponder:
    """For a recorder that has been entered."""

    def __init__(self, recorder: Recorder, progress: bool | None = False) -> None:
        self.recorder, self.progress = recorder, progress
        self.key, self.survey = response_key(recorder), recorder.survey()
        code = (recorder.runner.foreign_code,) if recorder.runner.foreign_code else ()
        self.origin = Origin(uuid.uuid4().hex, code, settings_digest(recorder.model))
        tf32 = recorder.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.rounding = max(ROUNDING[recorder.dtype], tf32 * ROUNDING[torch.float16])

    def first_key(self) -> str:
        return first_key(self.recorder)

    def respond(self, sentences: Sequence[Sentence]) -> Tensor:
        rows, responses = zip(*self.recorder.record(sentences), strict=True)
        return torch.cat(responses).cpu()[np.concatenate(rows).argsort()]

    @contextmanager
    def fill(
        self, entry: Entry, sentences: Sequence[Sentence], stored: StoredResponses
    ) -> Iterator[HeldResponses | None]:
        recorder, missing = self.recorder, stored.missing
        device, size = recorder.device, len(sentences) * stored.units * stored.dtype.itemsize
        held = None
        if 2 * len(missing) >= len(sentences):  # otherwise most would be read from the files anyway
            if fits_on_device(size, device):
                held = HeldResponses(len(sentences), stored.units, stored.dtype, device)
            elif size <= min(HELD_BYTES, free_memory() // 4):
                held = HeldResponses(len(sentences), stored.units, stored.dtype)
        if held is not None and len(found := np.flatnonzero(stored.rows >= 0)):
            target = held.claim(found[stored.rows[found].argsort()])
            for first, block in stream_blocks(stored, target.device):
                target[:, first : first + block.shape[1]] = block[: len(found)]
        own = [sentences[i] for i in missing.tolist()]
        recorder.expect(own)
        batches = recorder.batches(own, None if held is None else lambda rows: held.claim(missing[rows]))
        with writing(entry.folder, self.origin, own, counted(batches, own, self.progress), device):
            yield held


def fits_on_device(size: int, device: torch.device) -> bool:
    """Half of a GPU's free memory is left for the forward pass and for scoring."""
    return device.type == "cuda" and size <= free_memory(device) // 2


def counted(
    batches: Iterator[tuple[np.ndarray, Tensor]], sentences: Sequence[Sentence], progress: bool | None
) -> Iterator[tuple[np.ndarray, Tensor]]:
    with progress_bar("responses", sum(len(s.ids) for s in sentences), "token", progress) as bar:
        for rows, responses in batches:
            yield rows, responses
            bar.update(sum(len(sentences[row].ids) for row in rows))
