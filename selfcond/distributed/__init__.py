"""Finding experts on a Ray cluster. Ray and torch are imported only when the work starts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from selfcond.concepts import Concept
from selfcond.model.checkpoint import Checkpoint

if TYPE_CHECKING:
    from selfcond.experts.table import Experts


@dataclass(frozen=True)
class Cluster:
    """Where `write_experts` does its work. The store must be on a file system that all nodes share.

    Args:
        address: HOST:PORT, or "auto".
        workers: The number of workers. The default is one for each GPU, or else for each node.
        gpus_per_worker: How many GPUs each worker spreads the model over.

    Example:
        write_experts(Checkpoint("gpt2"), "senses", "experts", cluster=Cluster("auto"), store="/shared/store")
    """

    address: str
    workers: int | None = None
    gpus_per_worker: int | None = None

    def find(self, checkpoint: Checkpoint, concepts: Sequence[Concept], **settings: Any) -> Iterator[Experts]:
        from selfcond.distributed.finding import find_experts_on_ray

        loading = asdict(checkpoint)
        settings = {
            "store": None,
            "workers": self.workers,
            "gpus_per_worker": self.gpus_per_worker,
        } | settings
        return find_experts_on_ray(self.address, loading.pop("name"), concepts, **settings, **loading)
