"""Responses to a run's sentences, from a store where they are there and from the model where not."""

import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.files import format_size
from selfcond.model.memory import enough_memory, free_memory
from selfcond.responses.blocks import HeldResponses, Responses
from selfcond.responses.recorder import Recorder
from selfcond.responses.sentences import Sentence
from selfcond.store.folder import Store, StoreLike
from selfcond.store.responder import LocalResponder, counted, fits_on_device
from selfcond.store.using import use_stored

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
