"""Host time of the steps that handle a table or a contrast, on random ones in the shape of a large model.

python -m bench.large_tables [--shape 8b 70b]
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from selfcond import Condition, Experts, Recipe, combine, load_condition, load_experts
from selfcond.catalog.catalog import Catalog
from selfcond.experts.contrast import Contrast
from selfcond.io.printing import print_table
from selfcond.model.identity import Identity
from selfcond.steering.candidates import steering_sweeps, suppression_sweeps
from selfcond.steering.options import MAX_SENTENCES, METHODS, SUPPRESSING_METHODS
from selfcond_kernels.scoring import COLUMNS

SHAPES = {"8b": (32, 4096, 14336), "70b": (80, 8192, 28672)}  # Llama 3's blocks, width and MLP width
KEYS = 1024  # the width of the keys and of the values


def random_experts(blocks: int, width: int, inner: int) -> Experts:
    widths = {"self_attn.q": width, "self_attn.k": KEYS, "self_attn.v": KEYS, "self_attn.o": width}
    widths |= {"mlp.gate": inner, "mlp.up": inner, "mlp.down": width}
    sites = {f"model.layers.{i}.{name}_proj": size for i in range(blocks) for name, size in widths.items()}
    random = np.random.default_rng(0)
    order = random.permutation(sum(sites.values()))
    layer = pa.array(sites.keys()).take(np.repeat(np.arange(len(sites)), list(sites.values()))[order])
    unit = np.concatenate([np.arange(size, dtype=np.int32) for size in sites.values()])[order]
    scores = {name: random.random(len(order), np.float32) for name in COLUMNS}
    scores["ap"] = -np.sort(-scores["ap"])
    table = pa.table({"layer": layer, "unit": unit} | scores)
    return Experts(table, "random", identity=Identity("random", "0", ""), ranked=len(order))


def random_contrast(experts: Experts, blocks: int, width: int) -> Contrast:
    """It has the most sentences that `steer` uses. All blocks share their numbers, to save memory."""
    means = np.random.default_rng(0).random((2 * MAX_SENTENCES, 1, width), np.float32)
    means = np.broadcast_to(means, (2 * MAX_SENTENCES, blocks, width))
    writers = tuple(f"model.layers.{i}.mlp.down_proj" for i in range(blocks))
    return Contrast(
        experts, writers, (1.0,) * blocks, np.arange(2 * MAX_SENTENCES) < MAX_SENTENCES, means, means
    )


def steps(blocks: int, width: int, inner: int, folder: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each step gets objects that have cached nothing."""
    experts = random_experts(blocks, width, inner)
    contrast = random_contrast(experts, blocks, width)

    def fresh() -> Contrast:
        return replace(contrast, experts=replace(experts))

    def is_too_costly(condition: Condition) -> bool:
        return False

    def save_and_load(condition: Condition) -> Condition:
        condition.save(folder / "condition.parquet")
        return load_condition(folder / "condition.parquet")

    yield "steer's candidates", lambda: steering_sweeps(fresh(), METHODS, False, False)
    yield (
        "the same, to suppress",
        lambda: suppression_sweeps(fresh(), SUPPRESSING_METHODS, False, False, is_too_costly),
    )
    yield "top(300)", lambda: replace(experts).top(300)
    yield "det0(300)", lambda: replace(experts).det0(300)
    dense = contrast._condition_on(range(blocks), np.ones((blocks, width)), np.ones((blocks, width)))
    yield "with_strength, on every block", lambda: dense.with_strength(0.5)
    yield "+ and combine, on every block", lambda: (dense + dense, combine(dense, dense))
    yield "saving and loading that", lambda: save_and_load(dense)
    yield "saving the table", lambda: experts.save(folder / "random.parquet")
    yield "loading the table", lambda: load_experts(folder / "random.parquet")
    target: Any = SimpleNamespace(check=lambda condition: None)
    yield (
        "a server's first use of it",
        lambda: Catalog(folder, target).condition([Recipe("random", k=300)], False),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=list(SHAPES))
    rows: dict[str, dict[str, object]] = {}
    for shape in parser.parse_args().shape:
        with tempfile.TemporaryDirectory() as folder:
            for name, step in steps(*SHAPES[shape], Path(folder)):
                started = time.perf_counter()
                step()
                rows.setdefault(name, {"step": name})[shape] = f"{time.perf_counter() - started:.3f}"
    print_table(list(rows.values()), "Seconds")


if __name__ == "__main__":
    main()
