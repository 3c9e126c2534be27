"""Timing and reporting shared by the benchmarks."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch


def seconds(work: Callable[[], object]) -> float:
    """Wall time of one call, device work included."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def compare(works: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """Median seconds of each piece of work after a warm-up. They take turns, so drift touches all alike."""
    for work in works.values():
        work()
    times = [{name: seconds(work) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(row[name] for row in times) for name in works}


def machine(device: torch.device | str) -> str:
    if torch.device(device).type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def print_table(title: str, rows: Sequence[Mapping[str, object]]) -> None:
    """Print rows with the same keys as a Markdown table."""

    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        return str(value)

    print(f"\n{title}\n")
    for line in (list(rows[0]), ["---"] * len(rows[0]), *([cell(v) for v in row.values()] for row in rows)):
        print(f"| {' | '.join(line)} |", flush=True)
