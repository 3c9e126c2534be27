"""A cold `find_experts` against the matmul ceiling and against the paper's recipe."""

import argparse
import csv
import tempfile
import time
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from sklearn.metrics import average_precision_score

import selfcond
from bench.ceilings import matmul_flops
from bench.models import add_model_arguments, open_model
from bench.random_text import number_tokenizer, random_concept
from selfcond.bench.timing import machine, seconds
from selfcond.io.printing import print_table
from selfcond.model.sites import find_sites

RECIPE_LENGTH, RECIPE_BATCH, RECIPE_UNITS = 128, 8, 1000


@torch.inference_mode()
def recipe_seconds(model: Any, tokenizer: Any, concept: selfcond.Concept, units: int, sample: int) -> float:
    """Time the paper's recipe: pad to 128 tokens, pool in hooks, and run scikit-learn on each unit.

    Every batch and every unit costs the same, so samples are timed and scaled. scikit-learn is credited
    with a perfect speed-up over the threads.
    """
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts, pooled = list(concept.sentences[:sample]), []

    def respond() -> None:
        for first in range(0, len(texts), RECIPE_BATCH):
            batch = tokenizer(
                texts[first : first + RECIPE_BATCH],
                padding="max_length",
                max_length=RECIPE_LENGTH,
                truncation=True,
                return_tensors="pt",
            )
            model.base_model(**batch.to(model.device))

    with ExitStack() as stack:
        for site in find_sites(model).sites.values():
            stack.enter_context(
                site.module.register_forward_hook(lambda m, x, z: pooled.append(z.amax(1).cpu()))
            )
        responding = seconds(respond) * len(concept.sentences) / len(texts)
    scores = np.random.default_rng(0).standard_normal((RECIPE_UNITS, len(concept.sentences)), np.float32)
    labels = np.array(concept.labels)
    scoring = seconds(lambda: [average_precision_score(labels, unit) for unit in scores])
    return responding + scoring * units / RECIPE_UNITS / torch.get_num_threads()


def compare_expected(experts: selfcond.Experts, path: str) -> None:
    with open(path, newline="") as file:
        expected = {(row.pop("layer"), int(row.pop("unit"))): row for row in csv.DictReader(file)}
    ours = {(row["layer"], row["unit"]): row for row in experts.table.to_pylist()}
    shared = len(expected.keys() & list(ours)[: len(expected)])
    errors = {
        name: max(abs(ours[key][name] - float(row[name])) for key, row in expected.items())
        for name in next(iter(expected.values()))
    }
    print_table([errors], f"Largest difference from {path}; {shared} of the top {len(expected)} are the same")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("concept", nargs="?", default="football")
    parser.add_argument("--expected", help="a CSV of the best units to compare with")
    parser.add_argument("--recipe-sentences", type=int, default=64, help="how many of them to time")
    add_model_arguments(parser)
    args = parser.parse_args(argv)
    concept = selfcond.load_concept(args.concept)
    model, tokenizer = open_model(args)
    if tokenizer is None:  # random weights get as many random sentences
        tokenizer = number_tokenizer(model.config.vocab_size)
        tokenizer.pad_token = "0"
        concept = random_concept(model.config.vocab_size, len(concept.sentences))
    tokens = sum(map(len, tokenizer(list(dict.fromkeys(concept.sentences)))["input_ids"]))
    flops = 2 * tokens * sum(site.inputs * site.width for site in find_sites(model).sites.values())
    ceiling = matmul_flops(model.device, model.dtype)
    with tempfile.TemporaryDirectory() as store:
        start = time.perf_counter()
        experts = selfcond.find_experts(model, tokenizer, concept, store=store)
        times = {"selfcond, empty store": time.perf_counter() - start}
        warm = seconds(lambda: selfcond.find_experts(model, tokenizer, concept, store=store))
    ceiling = max(ceiling, matmul_flops(model.device, model.dtype))
    times["the paper's recipe"] = recipe_seconds(
        model, tokenizer, concept, len(experts), args.recipe_sentences
    )
    print_table(
        [
            {
                "method": method,
                "seconds": t,
                "% of ceiling": 100 * flops / t / ceiling,
                "× ours": t / min(times.values()),
            }
            for method, t in times.items()
        ],
        f"{args.model}, {concept.name}: {tokens:,} tokens, {len(experts):,} units; {machine(model.device)}; "
        f"ceiling {ceiling / 1e9:,.0f} GFLOP/s; from a full store {warm:.2f} s",
    )
    if args.expected:
        compare_expected(experts, args.expected)


if __name__ == "__main__":
    main()
