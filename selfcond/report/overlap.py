"""Which concepts have experts in common."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

NEIGHBOURS = 10


def neighbours(experts: Sequence[np.ndarray]) -> Iterator[list[tuple[int, int]]]:
    """For each concept's units, the concepts that share most of them: (concept, units shared)."""
    owners = defaultdict(list)
    for concept, units in enumerate(experts):
        for unit in units.tolist():
            owners[unit].append(concept)
    for concept, units in enumerate(experts):
        shared: Counter[int] = Counter()
        for unit in units.tolist():
            shared.update(owners[unit])
        del shared[concept]
        yield sorted(shared.items(), key=lambda pair: (-pair[1], pair[0]))[:NEIGHBOURS]
