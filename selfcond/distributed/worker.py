"""A Ray actor that holds the model. Every method can be run twice without harm."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from selfcond.errors import SelfcondError
from selfcond.experts.ranking import Labelled, Ranker, score_blocks
from selfcond.model.loading import load_model
from selfcond.model.memory import enough_memory
from selfcond.responses.recorder import Recorder, Survey
from selfcond.responses.sentences import Sentence, tokenise
from selfcond.store.folder import Entry
from selfcond.store.origin import Origin
from selfcond.store.responder import LocalResponder
from selfcond.store.shard import Shard
from selfcond.store.stored import StoredResponses
from selfcond.store.writing import writing


class Worker:
    def start(
        self, model: str, loading: dict[str, Any], sites: Any, pool: str, threads: int
    ) -> tuple[tuple[object, ...], Survey, Origin, float]:
        """Load the model; returns what every worker must share, then its survey, origin and rounding."""
        torch.set_num_threads(threads)
        loaded, self.tokenizer = load_model(model, **loading)
        self.recorder = Recorder(loaded, sites, pool).__enter__()  # for as long as the process lives
        self.recorder.make_lean()  # A cluster is for large jobs, which come to a worker in small parts.
        self.responder = own = LocalResponder(self.recorder)
        return (own.key, own.origin.code, own.origin.settings), own.survey, own.origin, own.rounding

    def first_key(self) -> str:
        return self.responder.first_key()

    def respond(self, sentences: Sequence[Sentence]) -> Tensor:
        return self.responder.respond(sentences)

    def tokenise(self, texts: list[str], truncate: bool) -> tuple[list[Sentence], list[Warning | str]]:
        with warnings.catch_warnings(record=True, action="always") as caught:
            sentences = tokenise(self.recorder.model, self.tokenizer, texts, truncate)
        return sentences, [warning.message for warning in caught]

    def compute(self, entry: Entry, origin: Origin, sentences: Sequence[Sentence]) -> None:
        if not entry.manifest():
            raise SelfcondError(
                f"a worker cannot see {entry.folder}; put --store on a file system that all share"
            )
        batches, device = self.recorder.batches(sentences), self.recorder.device
        with enough_memory("a worker's responses"), writing(entry.folder, origin, sentences, batches, device):
            pass

    def score(
        self, job: tuple[list[Path], list[bytes], list[Labelled]], units: range, top: int | None
    ) -> Ranker | list[tuple[int, Tensor]]:
        """With `top`, a ranker of the best of `units`; without, the scores of them all."""
        paths, digests, concepts = job
        if missing := [path for path in paths if not path.exists()]:
            raise SelfcondError(
                f"a worker cannot see {missing[0]}; put --store on a file system that all share"
            )
        responses = StoredResponses(map(Shard, paths), digests, self.recorder.units, self.recorder.dtype)
        if len(responses.missing):
            raise SelfcondError(
                "responses left the store while they were being scored; run the command again"
            )
        blocks = score_blocks(responses, concepts, self.recorder.device, units)
        if top is None:
            return [(first, scores.cpu()) for first, scores in blocks]
        ranker = Ranker(len(concepts), self.recorder.units, top)
        for first, scores in blocks:
            ranker.add(first, scores)
        return ranker.on_host()
