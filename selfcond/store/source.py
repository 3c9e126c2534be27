"""Getting the responses to a run's sentences: from the store if it has them, and otherwise from the model."""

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
from selfcond.store.folder import Store, StoreEntry, StoreLike
from selfcond.store.key import response_key, settings_digest, v1_key
from selfcond.store.lookup import StoredResponses, use_stored
from selfcond.store.shard import ROUNDING, Origin, write_shards

# With a store, at most this much is also kept in host memory. Larger runs are read from the files.
HELD_BYTES = 1 << 30
T = TypeVar("T")


class ResponseSource:
    """Provides the responses of an open recorder, through a store if one is given and can be used."""

    def __init__(self, recorder: Recorder, store: StoreLike, progress: bool | None) -> None:
        self.recorder, self.progress = recorder, progress
        self.store = store if store is None or isinstance(store, Store) else Store(store)

    def use(self, sentences: Sequence[Sentence], work: Callable[[Responses], T]) -> T:
        """Call `work` on the responses to distinct sentences, and again if it meets a damaged shard."""
        with enough_memory(
            "the responses", "free some memory, raise its limit, or take fewer --sites (sites=)"
        ):
            if self.store is not None:
                foreign_code = self.recorder.runner.foreign_code
                if not (self.recorder.is_conditioned or foreign_code):
                    responder = LocalResponder(self.recorder, self.progress)
                    return use_stored(self.store, responder, sentences, work)
                cause = f"a hook, a patch or other code of your own ({foreign_code})"
                message = f"the store is not used: the model runs {cause if foreign_code else 'a condition'}"
                warnings.warn(message, SelfcondWarning, stacklevel=3)
            return work(self._compute_in_memory(sentences))

    def _compute_in_memory(self, sentences: Sequence[Sentence]) -> HeldResponses:
        recorder = self.recorder
        recorder.expect(sentences)
        size = len(sentences) * recorder.units * recorder.dtype.itemsize
        if _fits_on_device(size, recorder.device):
            held = HeldResponses(len(sentences), recorder.units, recorder.dtype, recorder.device)
            batches = recorder.record(sentences, held.reserve)
        elif size <= (free := free_memory()):
            held = HeldResponses(len(sentences), recorder.units, recorder.dtype)
            batches = recorder.batches(sentences, held.reserve)
        else:
            advice = (
                "take fewer --sites (sites=)" if self.store else "keep them on disk with --store (store=)"
            )
            sizes = f"take {format_size(size)} and {format_size(free)} of memory is free"
            raise SelfcondError(f"these responses {sizes}; {advice}")
        deque(_with_progress(batches, sentences, self.progress), maxlen=0)
        return held


class LocalResponder:
    """The `Responder` for a model in this process. The recorder must be open."""

    def __init__(self, recorder: Recorder, progress: bool | None = False) -> None:
        self.recorder, self.progress = recorder, progress
        self.key, self.layout = response_key(recorder), recorder.response_layout()
        code = (recorder.runner.foreign_code,) if recorder.runner.foreign_code else ()
        self.origin = Origin(uuid.uuid4().hex, code, settings_digest(recorder.model))
        tf32 = recorder.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.rounding = max(ROUNDING[recorder.dtype], tf32 * ROUNDING[torch.float16])

    def v1_key(self) -> str:
        return v1_key(self.recorder)

    def respond(self, sentences: Sequence[Sentence]) -> Tensor:
        rows, responses = zip(*self.recorder.record(sentences), strict=True)
        return torch.cat(responses).cpu()[np.concatenate(rows).argsort()]

    @contextmanager
    def fill(
        self, entry: StoreEntry, sentences: Sequence[Sentence], stored: StoredResponses
    ) -> Iterator[HeldResponses | None]:
        recorder, missing = self.recorder, stored.missing
        device, size = recorder.device, len(sentences) * stored.units * stored.dtype.itemsize
        held = None
        if 2 * len(missing) >= len(sentences):  # Otherwise, most would be read from the files anyway.
            if _fits_on_device(size, device):
                held = HeldResponses(len(sentences), stored.units, stored.dtype, device)
            elif size <= min(HELD_BYTES, free_memory() // 4):
                held = HeldResponses(len(sentences), stored.units, stored.dtype)
        if held is not None and len(found := np.flatnonzero(stored.rows >= 0)):
            target = held.reserve(found[stored.rows[found].argsort()])
            for first, block in stream_blocks(stored, target.device):
                target[:, first : first + block.shape[1]] = block[: len(found)]
        own = [sentences[i] for i in missing.tolist()]
        recorder.expect(own)
        batches = recorder.batches(own, None if held is None else lambda rows: held.reserve(missing[rows]))
        with write_shards(
            entry.folder, self.origin, own, _with_progress(batches, own, self.progress), device
        ):
            yield held


def _fits_on_device(size: int, device: torch.device) -> bool:
    """Return whether `size` bytes leave half of a GPU's free memory for the forward pass and scoring."""
    return device.type == "cuda" and size <= free_memory(device) // 2


def _with_progress(
    batches: Iterator[tuple[np.ndarray, Tensor]], sentences: Sequence[Sentence], progress: bool | None
) -> Iterator[tuple[np.ndarray, Tensor]]:
    with progress_bar("responses", sum(len(s.ids) for s in sentences), "token", progress) as bar:
        for rows, responses in batches:
            yield rows, responses
            bar.update(sum(len(sentences[row].ids) for row in rows))
