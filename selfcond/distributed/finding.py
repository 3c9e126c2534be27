"""Finding experts on Ray: workers that hold the model share the sentences, and then the blocks of units."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from selfcond.concepts import Concept
from selfcond.distributed.pool import WorkerPool
from selfcond.errors import SelfcondError, SelfcondWarning, check_whole
from selfcond.experts.finding import Corpus, OnError, make_tables
from selfcond.experts.ranking import Labelled, Ranker, score_blocks
from selfcond.experts.table import Experts
from selfcond.io.printing import progress_bar
from selfcond.model.loading import load_model
from selfcond.model.memory import enough_memory
from selfcond.responses.blocks import BLOCK
from selfcond.responses.recorder import Recorder, ResponseLayout
from selfcond.responses.sentences import Sentence, tokenise
from selfcond.store.folder import Entry, Store, StoreLike
from selfcond.store.lookup import StoredResponses, use_stored
from selfcond.store.shard import SHARD_BYTES, Origin, Shard, writing
from selfcond.store.source import LocalResponder


class Worker:
    def start(
        self, model: str, loading: dict[str, Any], sites: Any, pool: str, threads: int
    ) -> tuple[tuple[object, ...], ResponseLayout, Origin, float]:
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


try:
    import ray
except ImportError:
    raise SelfcondError("--ray needs Ray; install selfcond with the extra `ray`") from None


TASKS_PER_WORKER = 4  # so that the workers end together, and a death costs little
RESULT_BYTES = 256 << 20  # of scores from one task


def find_experts_on_ray(
    address: str,
    model: str,
    concepts: Sequence[Concept],
    *,
    store: StoreLike,
    workers: int | None = None,
    gpus_per_worker: int | None = None,
    sites: str | Sequence[str] | None = None,
    pool: str = "max",
    top: int | None = None,
    truncate: bool = False,
    progress: bool | None = None,
    on_error: OnError = None,
    **loading: Any,
) -> Iterator[Experts]:
    """`model` is a name or folder that each worker opens with `load_model(model, **loading)`."""
    if store is None:
        raise SelfcondError("Ray's workers meet in a store; give --store on a file system that all share")
    for name, value in {"top": top, "workers": workers, "gpus_per_worker": gpus_per_worker}.items():
        check_whole(name, 1 if value is None else value, 1)
    store = store if isinstance(store, Store) else Store(store)
    store = Store(store.root.resolve(), store.limit)  # workers have other working directories
    model = str(folder.resolve()) if (folder := Path(os.path.expanduser(model))).is_dir() else model
    if (gpus_per_worker or 1) > 1:
        loading["device_map"] = loading.get("device_map") or "auto"
    with _connected(address):
        size, cpus, gpus = _share(workers, gpus_per_worker, loading.get("device"))
        spawn = ray.remote(num_cpus=cpus, num_gpus=gpus)(Worker).remote
        with closing(WorkerPool(spawn, size, ("start", model, loading, sites, pool, cpus))) as crew:
            responder = _CrewResponder(crew, progress)
            survey = responder.survey
            if survey.skipped:
                warnings.warn(survey.warning, SelfcondWarning, stacklevel=2)
            corpus = Corpus.tokenised_by(partial(_tokenise, crew, truncate), concepts, on_error)
            if not corpus.concepts:
                return iter(())
            rank = partial(_rank, crew, corpus, top, store, progress)
            ranker = use_stored(store, responder, corpus.sentences, rank)
    return make_tables(survey, corpus.concepts, ranker, on_error)


@contextmanager
def _connected(address: str) -> Iterator[None]:
    if address == "local":
        raise SelfcondError("--ray needs a running cluster; start one with `ray start --head`, and give auto")
    if ray.is_initialized():  # the caller's connection, and the caller's to end
        yield
        return
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray raises many kinds, by the form of the address
        cause = str(error).strip().splitlines()[0]
        raise SelfcondError(f"cannot reach a Ray cluster at {address}: {cause}; check the address") from error
    try:
        yield
    finally:
        ray.shutdown()


def _share(workers: int | None, gpus: int | None, device: str | None) -> tuple[int, int, int]:
    """(workers, CPUs of each, GPUs of each)."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if gpus is None:
        gpus = int(device != "cpu" and any(node.get("GPU") for node in nodes))
    room = [int(node.get("GPU", 0) // gpus if gpus else node["CPU"]) for node in nodes]
    workers = workers or (sum(room) if gpus else len(nodes))
    if not 0 < workers <= sum(room):
        each = f"{gpus} GPU(s)" if gpus else "a CPU"
        raise SelfcondError(f"the cluster has room for {sum(room)} workers with {each} each; ask for less")
    per_node = room if gpus else [-(-workers // len(nodes))] * len(nodes)
    cpus = min(node["CPU"] // count for node, count in zip(nodes, per_node, strict=True) if count)
    return workers, max(1, int(cpus)), gpus


def _tokenise(crew: WorkerPool, truncate: bool, texts: list[str]) -> list[Sentence]:
    sentences, messages = crew.ask("tokenise", texts, truncate)
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return sentences


class _CrewResponder:
    """The workers' model, as a store sees it."""

    def __init__(self, crew: WorkerPool, progress: bool | None) -> None:
        self.crew, self.progress = crew, progress
        (self.key, *_), self.survey, self.origin, self.rounding = crew.greeting()

    def first_key(self) -> str:
        return self.crew.ask("first_key")

    def respond(self, sentences: Sequence[Sentence]) -> Tensor:
        return self.crew.ask("respond", sentences)

    @contextmanager
    def fill(self, entry: Entry, sentences: Sequence[Sentence], stored: StoredResponses) -> Iterator[None]:
        missing = [sentences[i] for i in stored.missing.tolist()]
        missing.sort(key=lambda sentence: -len(sentence.ids))  # like lengths pad least
        fill_a_shard = SHARD_BYTES // (stored.units * stored.dtype.itemsize)
        count = max(1, min(fill_a_shard, len(missing) // (TASKS_PER_WORKER * self.crew.size)))
        parts = [missing[first : first + count] for first in range(0, len(missing), count)]
        with progress_bar("responses", len(missing), "sentence", self.progress) as bar:
            for number, _ in self.crew.run([("compute", entry, self.origin, part) for part in parts]):
                bar.update(len(parts[number]))
        yield


def _rank(
    crew: WorkerPool,
    corpus: Corpus,
    top: int | None,
    store: Store,
    progress: bool | None,
    stored: StoredResponses,
) -> Ranker:
    ranker = Ranker(len(corpus.concepts), stored.units, top, store.scratch)
    job = ray.put((stored.paths, [sentence.digest for sentence in corpus.sentences], corpus.labelled))
    span = stored.units // (TASKS_PER_WORKER * crew.size)
    if not ranker.prunes:
        span = min(span, RESULT_BYTES // (24 * len(corpus.concepts)))
    span = max(1, span // BLOCK) * BLOCK
    parts = [range(first, min(first + span, stored.units)) for first in range(0, stored.units, span)]
    with progress_bar("scoring", stored.units, "unit", progress) as bar:
        for number, result in crew.run(
            [("score", job, part, top if ranker.prunes else None) for part in parts]
        ):
            if isinstance(result, Ranker):
                ranker.merge(result)
            else:
                for first, scores in result:
                    ranker.add(first, scores)
            bar.update(len(parts[number]))
    return ranker
