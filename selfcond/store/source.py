"""Responses to a run's sentences, from a store where they are there and from the model where not."""

import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.files import format_size
from selfcond.io.printing import progress_bar
from selfcond.model.memory import enough_memory, free_memory
from selfcond.responses.blocks import HeldResponses, Responses, stream_blocks
from selfcond.responses.recorder import Recorder
from selfcond.responses.sentences import Sentence
from selfcond.store.folder import Entry, Store, StoreLike
from selfcond.store.key import first_key, response_key, settings_digest
from selfcond.store.lookup import StoredResponses, use_stored
from selfcond.store.shard import ROUNDING, Origin, writing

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


T = TypeVar("T")


class ResponseSource:
    """For a recorder that has been entered."""

    def __init__(self, recorder: Recorder, store: StoreLike, progress: bool | None) -> None:
        self.recorder, self.progress = recorder, progress
        self.store = store if store is None or isinstance(store, Store) else Store(store)

    def use(self, sentences: Sequence[Sentence], work: Callable[[Responses], T]) -> T:
        """Call `work` on the responses to distinct sentences, and again if it meets a damaged shard."""
        with enough_memory("the responses", "free some, raise the limit, or take fewer --sites (sites=)"):
            if self.store is not None:
                foreign_code = self.recorder.runner.foreign_code
                if not (self.recorder.is_conditioned or foreign_code):
                    responder = LocalResponder(self.recorder, self.progress)
                    return use_stored(self.store, responder, sentences, work)
                cause = f"a hook, a patch or other code of your own ({foreign_code})"
                message = f"the store is not used: the model runs {cause if foreign_code else 'a condition'}"
                warnings.warn(message, SelfcondWarning, stacklevel=3)
            return work(self._hold(sentences))

    def _hold(self, sentences: Sequence[Sentence]) -> HeldResponses:
        recorder = self.recorder
        recorder.expect(sentences)
        size = len(sentences) * recorder.units * recorder.dtype.itemsize
        if fits_on_device(size, recorder.device):
            held = HeldResponses(len(sentences), recorder.units, recorder.dtype, recorder.device)
            batches = recorder.record(sentences, held.claim)
        elif size <= (free := free_memory()):
            held = HeldResponses(len(sentences), recorder.units, recorder.dtype)
            batches = recorder.batches(sentences, held.claim)
        else:
            mend = "take fewer --sites (sites=)" if self.store else "keep them on disk with --store (store=)"
            raise SelfcondError(
                f"these responses take {format_size(size)} and {format_size(free)} of memory is free; {mend}"
            )
        deque(counted(batches, sentences, self.progress), maxlen=0)
        return held
