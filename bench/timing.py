"""Timing pieces of work against each other."""

import statistics
from collections.abc import Callable, Mapping

from selfcond.bench.timing import seconds


def compare(works: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """Median seconds of each piece of work after a warm-up. They take turns, so drift touches all alike."""
    for work in works.values():
        work()
    times = [{name: seconds(work) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(row[name] for row in times) for name in works}
