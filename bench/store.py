"""Ranking millions of units from the store, against the scoring kernel on responses in memory."""

import argparse
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

from bench.ceilings import host_to_device
from bench.timing import compare
from selfcond.bench.timing import machine
from selfcond.experts.ranking import Labelled, Ranker, score_blocks
from selfcond.io.printing import print_table
from selfcond.model.loading import DTYPES, choose_device
from selfcond.store.lookup import StoredResponses
from selfcond.store.shard import SHARD_BYTES, Origin, Shard, write_shard
from selfcond_kernels.scoring import score_units


def fill(folder: Path, digests: list[bytes], units: int, dtype: torch.dtype) -> None:
    """Fill the store with shards of the size that a real run writes."""
    rows = min(len(digests), -(-SHARD_BYTES // (units * dtype.itemsize)))
    responses = torch.randn(rows, units).to(dtype)
    for first in range(0, len(digests), rows):
        own = digests[first : first + rows]
        write_shard(folder, own, [responses[: len(own)].roll(first, 1)], Origin())


def rank(
    folder: Path,
    digests: list[bytes],
    labels: np.ndarray,
    units: int,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Rank from the store, from opening the files to the sorted scores, checksums included."""
    responses = StoredResponses(map(Shard, sorted(folder.iterdir())), digests, units, dtype)
    ranker = Ranker(1, units, None)
    for first, scores in score_blocks(responses, [Labelled(np.arange(len(digests)), labels)], device):
        ranker.add(first, scores)
    next(ranker.rankings())


def peak_private_bytes(work: Callable[[], object]) -> int:
    """The process's largest resident memory that no file backs, libraries' own included."""
    process, done, peak = psutil.Process(), threading.Event(), [0]

    def watch() -> None:
        while not peak[0] or not done.wait(0.01):
            memory = process.memory_info()
            peak[0] = max(peak[0], memory.rss - getattr(memory, "shared", 0))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return peak[0]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, default=2_000_000)
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--dtype", choices=list(DTYPES), default="fp32")
    parser.add_argument("--device")
    args = parser.parse_args(argv)
    device, dtype, tenth = choose_device(args.device), DTYPES[args.dtype], args.units // 10
    digests = [i.to_bytes(16) for i in range(args.sentences)]
    labels = np.random.default_rng(0).random(args.sentences) < 0.41
    with tempfile.TemporaryDirectory() as root:
        works: dict[str, Callable[[], object]] = {}
        for name, units in {"store": args.units, "store, a tenth": tenth}.items():
            fill(Path(root, str(units)), digests, units, dtype)
            works[name] = partial(rank, Path(root, str(units)), digests, labels, units, dtype, device)
        peak = peak_private_bytes(works["store"])
        held = torch.randn(args.sentences, tenth, device=device).to(dtype)
        works["kernel in memory, a tenth"] = partial(score_units, held, torch.from_numpy(labels))
        times = compare(works, rounds=3 if device.type == "cuda" else 9)
    rates = {name: (args.units if name == "store" else tenth) / t for name, t in times.items()}
    kernel = rates["kernel in memory, a tenth"]
    print_table(
        [
            {"work": n, "seconds": times[n], "units/s": r, "% of kernel": 100 * r / kernel}
            for n, r in rates.items()
        ],
        f"{args.units:,} units × {args.sentences:,} sentences, {args.dtype}, files cached; {machine(device)}",
    )
    print(f"\nTen times the units: {times['store'] / times['store, a tenth']:.1f}× the time.")
    print(f"Peak non-file memory: {peak / 1e6:,.0f} MB.")
    if device.type == "cuda":
        rate, link = rates["store"] * args.sentences * dtype.itemsize, host_to_device(device)
        print(f"{rate / 1e9:.1f} GB/s, {100 * rate / link:.0f}% of the host-to-device {link / 1e9:.1f} GB/s.")


if __name__ == "__main__":
    main()
