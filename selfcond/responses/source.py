"""Responses to a run's sentences, from a store where they are there and from the model where not."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from selfcond.errors import SelfcondWarning
from selfcond.io.progress import progress_bar
from selfcond.responses.blocks import HeldResponses, Responses
from selfcond.responses.recorder import Recorder
from selfcond.responses.sentences import Sentence
from selfcond.store.folder import Entry, Store
from selfcond.store.key import response_key
from selfcond.store.stored import use_stored, write_batches

StoreLike = Store | str | os.PathLike[str] | None
T = TypeVar("T")


class ResponseSource:
    """For a recorder that has been entered."""

    def __init__(self, recorder: Recorder, store: StoreLike, progress: bool | None) -> None:
        if store is not None and recorder.is_steered:
            message = "the store is not used: a condition or a hook is changing what the model computes"
            warnings.warn(message, SelfcondWarning, stacklevel=3)
            store = None
        self.recorder, self.progress = recorder, progress
        self.store = store if store is None or isinstance(store, Store) else Store(Path(store).expanduser())

    def use(self, sentences: Sequence[Sentence], work: Callable[[Responses], T]) -> T:
        """Call `work` on the responses to distinct sentences, and again if it meets a damaged shard."""
        recorder = self.recorder
        if self.store is None:
            return work(
                HeldResponses(self._record(sentences), len(sentences), recorder.units, recorder.dtype)
            )
        return use_stored(
            self.store, response_key(recorder), recorder.survey(), sentences, self.compute, work
        )

    def compute(self, entry: Entry, sentences: Sequence[Sentence]) -> None:
        """Write the responses to `sentences` into an entry."""
        write_batches(entry, sentences, self._record(sentences))

    def _record(self, sentences: Sequence[Sentence]) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        with progress_bar("responses", sum(len(s.ids) for s in sentences), "token", self.progress) as bar:
            for rows, responses in self.recorder.batches(sentences):
                yield rows, responses
                bar.update(sum(len(sentences[row].ids) for row in rows))
