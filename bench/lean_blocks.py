"""Lean blocks on and off: decoding, a long prompt and recording responses.

Two copies of the model share their weights, and one of them is given an empty plan. Both therefore use the
same engine, matmuls, attention and sampler, and they differ only in whose code runs between those.
"""

import argparse
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from bench.models import add_model_arguments, open_model
from bench.random_text import sentence_lengths
from selfcond.bench.conditions import random_conditions
from selfcond.bench.overhead import overhead
from selfcond.bench.timing import Variant, machine, run_loops, seconds, twin
from selfcond.engine.lean.planning import LeanPlan, plan_blocks
from selfcond.io.printing import print_table
from selfcond.responses.recorder import Recorder
from selfcond.responses.sentences import Sentence

NEW, UNITS = 25, 300  # So many new tokens are enough for a CPU to pack the weights in the warm-up.
Pairs = list[tuple[float, float]]  # seconds with lean blocks off, and with them on


def generating(off: Any, on: Any, batch: int, length: int, new: int, rounds: int) -> Pairs:
    """Time each decode step, or the prompt if there is none. Every row has its own condition."""
    prompts = torch.randint(on.config.vocab_size, (batch, length), generator=torch.Generator().manual_seed(0))
    rows = random_conditions(on, batch, UNITS)
    variants, pairs = [("off", Variant(off, rows)), ("on", Variant(on, rows))], Pairs()
    run_loops(dict(variants), prompts, new, warm_up=True)
    for turn in range(rounds):
        times = run_loops(dict(variants[:: (-1) ** turn]), prompts, new)
        pairs += zip(*(times[name].steps or [times[name].running] for name in ("off", "on")), strict=True)
    return pairs


def recording(off: Any, on: Any, sentences: Sequence[Sentence], rounds: int) -> Pairs:
    """Time the recording of every unit's responses, from opening the recorder to closing it."""

    def record(model: Any) -> None:
        with Recorder(model) as recorder:
            recorder.make_lean()
            if recorder.is_lean != (model is on):
                raise SystemExit("this model's blocks cannot all be lean, so there is nothing to compare")
            deque(recorder.batches(sentences), maxlen=0)

    def timed(models: Iterable[Any]) -> tuple[float, float]:
        times = {model: seconds(partial(record, model)) for model in models}
        return times[off], times[on]

    return [timed([off, on][:: (-1) ** turn]) for turn in range(1 + rounds)][1:]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--sentences", type=int, default=64)
    add_model_arguments(parser)
    args = parser.parse_args(argv)
    on, _ = open_model(args)
    off, rng, lengths = twin(on), np.random.default_rng(0), sentence_lengths(args.sentences)
    sentences = [Sentence(rng.integers(on.config.vocab_size, size=n, dtype=np.int32), 0) for n in lengths]
    planning = []

    def plan(model: Any, layout: Any) -> LeanPlan:
        plans = [LeanPlan({}, False)]
        if model is on:
            planning.append(seconds(lambda: plans.append(plan_blocks(model, layout))))
        return plans[-1]

    with patch("selfcond.engine.runner.plan_blocks", plan):
        works = {
            "a decode step, batch 1": generating(off, on, 1, 8, NEW, args.rounds),
            "a decode step, batch 32": generating(off, on, 32, 8, NEW, -(-args.rounds // 3)),
            "a prompt of 512 tokens": generating(off, on, 1, 512, 1, args.rounds),
            f"responses to {lengths.sum():,} tokens": recording(off, on, sentences, args.rounds),
        }
    rows = []
    for work, pairs in works.items():
        found = overhead(pairs) or {}
        ratio, low, high = (1 + found[name] / 100 for name in ("percent", "low", "high"))
        off_ms, on_ms = (1000 * median(times) for times in zip(*pairs, strict=True))
        speedup = f"{ratio:.2f} ({low:.2f} to {high:.2f})"
        rows.append({"work": work, "off ms": off_ms, "on ms": on_ms, "speed-up": speedup})
    print_table(rows, f"{args.model}, {on.dtype}; {machine(on.device)}", digits=1)
    print(f"Planning the blocks took {1000 * planning[0]:.0f} ms, which the rows above leave out.")


if __name__ == "__main__":
    main()
