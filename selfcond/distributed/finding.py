"""Finding experts on Ray. Workers that each hold the model divide the sentences, and then the units."""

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
from selfcond.store.folder import Store, StoreEntry, StoreLike
from selfcond.store.lookup import StoredResponses, use_stored
from selfcond.store.shard import SHARD_BYTES, Origin, Shard, write_shards
from selfcond.store.source import LocalResponder

try:
    import ray

    from selfcond.distributed.pool import WorkerPool
except ImportError:
    raise SelfcondError("--ray needs Ray; install selfcond with the extra `ray`") from None

TASKS_PER_WORKER = 4  # With several tasks each, the workers finish together and a crash loses little.
RESULT_BYTES = 256 << 20  # This limits the scores that one task returns.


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
    """Run `find_all_experts` on a Ray cluster. Each worker calls `load_model(model, **loading)`.

    The workers first write the responses to the store, and then score blocks of units. Apart from rounding,
    the tables equal those of one process. A worker that dies is replaced, until there have been three deaths
    for each worker.

    To size a job, count its distinct sentences. Each takes one number for each unit in the store, and each of
    its tokens costs about two FLOPs for each weight. These estimates are calculated, not measured:
    Llama-3-70B in bf16 has 6.72 million units, so a million sentences of 34 tokens take 13.4 TB, and 3.2
    worker-hours at 400 TFLOP/s. A worker's GPUs take turns, so it runs at the rate of one GPU. The file
    system is likely to limit a large cluster, so sharing negatives between concepts saves more than adding
    workers does.

    Args:
        address: The cluster's HOST:PORT, or "auto".
        model: The model's name or folder.
        store: A store on a file system that all nodes share.
        workers, gpus_per_worker: As in `Cluster`.
        concepts, sites, pool, top, truncate, progress, on_error: As in `find_all_experts`.
        loading: The options of `load_model`.

    Example:
        (experts,) = find_experts_on_ray("auto", "gpt2", [concept], store="/shared/store")
    """
    if store is None:
        raise SelfcondError(
            "Ray's workers exchange responses through a store; give --store on a file system that all "
            "nodes share"
        )
    for name, value in {"top": top, "workers": workers, "gpus_per_worker": gpus_per_worker}.items():
        check_whole(name, 1 if value is None else value, 1)
    store = store if isinstance(store, Store) else Store(store)
    store = Store(store.root.resolve(), store.limit)  # Workers have other working directories.
    model = str(folder.resolve()) if (folder := Path(os.path.expanduser(model))).is_dir() else model
    if (gpus_per_worker or 1) > 1:
        loading["device_map"] = loading.get("device_map") or "auto"
    with _connected(address):
        size, cpus, gpus = _divide_resources(workers, gpus_per_worker, loading.get("device"))
        spawn = ray.remote(num_cpus=cpus, num_gpus=gpus)(Worker).remote
        with closing(WorkerPool(spawn, size, ("start", model, loading, sites, pool, cpus))) as actors:
            responder = _PoolResponder(actors, progress)
            layout = responder.layout
            if layout.skipped:
                warnings.warn(layout.warning, SelfcondWarning, stacklevel=2)
            corpus = Corpus.tokenised_by(partial(_tokenise, actors, truncate), concepts, on_error)
            if not corpus.concepts:
                return iter(())
            rank = partial(_rank, actors, corpus, top, store, progress)
            ranker = use_stored(store, responder, corpus.sentences, rank)
    return make_tables(layout, corpus, ranker, on_error)


@contextmanager
def _connected(address: str) -> Iterator[None]:
    if address == "local":
        raise SelfcondError(
            "--ray needs a running cluster; start one with `ray start --head`, and give --ray auto"
        )
    if ray.is_initialized():  # The caller opened this connection, and will close it.
        yield
        return
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # The type of Ray's error depends on the form of the address.
        cause = str(error).strip().splitlines()[0]
        raise SelfcondError(f"cannot reach a Ray cluster at {address}: {cause}; check the address") from error
    try:
        yield
    finally:
        ray.shutdown()


def _divide_resources(workers: int | None, gpus: int | None, device: str | None) -> tuple[int, int, int]:
    """Return the number of workers, and the CPUs and GPUs of each."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if gpus is None:
        gpus = int(device != "cpu" and any(node.get("GPU") for node in nodes))
    capacity = [int(node.get("GPU", 0) // gpus if gpus else node["CPU"]) for node in nodes]
    workers = workers or (sum(capacity) if gpus else len(nodes))
    if not 0 < workers <= sum(capacity):
        each = f"{gpus} GPU(s)" if gpus else "a CPU"
        raise SelfcondError(
            f"the cluster has room for {sum(capacity)} workers with {each} each; ask for fewer workers or "
            "GPUs"
        )
    per_node = capacity if gpus else [-(-workers // len(nodes))] * len(nodes)
    cpus = min(node["CPU"] // count for node, count in zip(nodes, per_node, strict=True) if count)
    return workers, max(1, int(cpus)), gpus


class Worker:
    """A Ray actor that holds the model. Its methods are the tasks of a `WorkerPool`."""

    def start(
        self, model: str, loading: dict[str, Any], sites: Any, pool: str, threads: int
    ) -> tuple[tuple[object, ...], ResponseLayout, Origin, float]:
        """Load the model. Return what all workers must agree on, and the layout, origin and rounding."""
        torch.set_num_threads(threads)
        loaded, self.tokenizer = load_model(model, **loading)
        self.recorder = Recorder(loaded, sites, pool).__enter__()  # It stays open until the process ends.
        self.recorder.make_lean()  # A cluster is for large jobs, which come to a worker in small parts.
        self.responder = own = LocalResponder(self.recorder)
        return (own.key, own.origin.code, own.origin.settings), own.layout, own.origin, own.rounding

    def v1_key(self) -> str:
        return self.responder.v1_key()

    def respond(self, sentences: Sequence[Sentence]) -> Tensor:
        return self.responder.respond(sentences)

    def tokenise(self, texts: list[str], truncate: bool) -> tuple[list[Sentence], list[Warning | str]]:
        with warnings.catch_warnings(record=True, action="always") as caught:
            sentences = tokenise(self.recorder.model, self.tokenizer, texts, truncate)
        return sentences, [warning.message for warning in caught]

    def compute(self, entry: StoreEntry, origin: Origin, sentences: Sequence[Sentence]) -> None:
        """Compute the sentences' responses, and write them into the store's entry."""
        if not entry.manifest():
            raise SelfcondError(
                f"a worker cannot see {entry.folder}; put --store on a file system that all nodes share"
            )
        batches, device = self.recorder.batches(sentences), self.recorder.device
        with (
            enough_memory("a worker's responses"),
            write_shards(entry.folder, origin, sentences, batches, device),
        ):
            pass

    def score(
        self, job: tuple[list[Path], list[bytes], list[Labelled]], units: range, top: int | None
    ) -> Ranker | list[tuple[int, Tensor]]:
        """Return a ranker with the `top` best of `units`, or all their scores if `top` is None."""
        paths, digests, concepts = job
        if missing := [path for path in paths if not path.exists()]:
            raise SelfcondError(
                f"a worker cannot see {missing[0]}; put --store on a file system that all nodes share"
            )
        responses = StoredResponses(map(Shard, paths), digests, self.recorder.units, self.recorder.dtype)
        if len(responses.missing):
            raise SelfcondError(
                "responses were removed from the store while they were being scored; run the command again"
            )
        blocks = score_blocks(responses, concepts, self.recorder.device, units)
        if top is None:
            return [(first, scores.cpu()) for first, scores in blocks]
        ranker = Ranker(len(concepts), self.recorder.units, top)
        for first, scores in blocks:
            ranker.add(first, scores)
        return ranker.on_host()


def _tokenise(actors: WorkerPool, truncate: bool, texts: list[str]) -> list[Sentence]:
    sentences, messages = actors.ask("tokenise", texts, truncate)
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return sentences


class _PoolResponder:
    """The `Responder` for a model that runs on a pool of workers."""

    def __init__(self, actors: WorkerPool, progress: bool | None) -> None:
        self.actors, self.progress = actors, progress
        (self.key, *_), self.layout, self.origin, self.rounding = actors.first_result()

    def v1_key(self) -> str:
        return self.actors.ask("v1_key")

    def respond(self, sentences: Sequence[Sentence]) -> Tensor:
        return self.actors.ask("respond", sentences)

    @contextmanager
    def fill(
        self, entry: StoreEntry, sentences: Sequence[Sentence], stored: StoredResponses
    ) -> Iterator[None]:
        missing = [sentences[i] for i in stored.missing.tolist()]
        # Sentences of similar length need the least padding.
        missing.sort(key=lambda sentence: -len(sentence.ids))
        per_shard = SHARD_BYTES // (stored.units * stored.dtype.itemsize)
        count = max(1, min(per_shard, len(missing) // (TASKS_PER_WORKER * self.actors.size)))
        parts = [missing[first : first + count] for first in range(0, len(missing), count)]
        with progress_bar("responses", len(missing), "sentence", self.progress) as bar:
            for number, _ in self.actors.run([("compute", entry, self.origin, part) for part in parts]):
                bar.update(len(parts[number]))
        yield


def _rank(
    actors: WorkerPool,
    corpus: Corpus,
    top: int | None,
    store: Store,
    progress: bool | None,
    stored: StoredResponses,
) -> Ranker:
    ranker = Ranker(len(corpus.concepts), stored.units, top, store.scratch)
    job = ray.put((stored.paths, [sentence.digest for sentence in corpus.sentences], corpus.labelled))
    span = stored.units // (TASKS_PER_WORKER * actors.size)
    if not ranker.prunes:
        span = min(span, RESULT_BYTES // (24 * len(corpus.concepts)))
    span = max(1, span // BLOCK) * BLOCK
    parts = [range(first, min(first + span, stored.units)) for first in range(0, stored.units, span)]
    with progress_bar("scoring", stored.units, "unit", progress) as bar:
        for number, result in actors.run(
            [("score", job, part, top if ranker.prunes else None) for part in parts]
        ):
            if isinstance(result, Ranker):
                ranker.merge(result)
            else:
                for first, scores in result:
                    ranker.add(first, scores)
            bar.update(len(parts[number]))
    return ranker
