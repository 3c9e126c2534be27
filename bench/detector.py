"""`selfcond.score` against a bare forward pass over the same tokens."""

import argparse
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import selfcond
from bench.models import add_model_arguments, open_model
from bench.random_text import number_tokenizer, random_texts
from bench.timing import compare
from selfcond.bench.timing import machine
from selfcond.io.printing import print_table
from selfcond.model.sites import find_sites
from selfcond.steering.detector import DEFAULT_K

SIZES = [(1, 16, 1), (1, 256, 1), (32, 32, 1), (32, 32, 100)]  # texts, tokens in each, concepts


def deepest_table(model: Any, seed: int) -> selfcond.Experts:
    """Random experts, one of them in the last site, so that the pass cannot stop early."""
    random, sites = np.random.default_rng(seed), list(find_sites(model).sites.values())
    chosen = [sites[-1], *(sites[i] for i in random.integers(len(sites), size=DEFAULT_K - 1))]
    units = random.choice(min(site.width for site in sites), DEFAULT_K, replace=False)
    columns = {"layer": [site.name for site in chosen], "unit": units}
    values = {"ap": np.ones(DEFAULT_K), "on_mean": np.ones(DEFAULT_K), "off_mean": np.zeros(DEFAULT_K)}
    return selfcond.Experts(pa.table(columns | values), str(seed))


def measure(model: Any, count: int, length: int, concepts: int, rounds: int) -> dict[str, object]:
    """The texts have one length, so the bare pass meets no padding. It has no LM head and no cache."""
    tokenizer = number_tokenizer(model.config.vocab_size)
    texts = random_texts(model.config.vocab_size, np.full(count, length))
    ids = torch.tensor(tokenizer(texts)["input_ids"], device=model.device)
    tables = [deepest_table(model, seed) for seed in range(concepts)]
    works = {
        "bare": torch.inference_mode()(lambda: model.base_model(input_ids=ids, use_cache=False)),
        "score": lambda: selfcond.score(model, tokenizer, tables, texts),
    }
    times = compare(works, rounds)
    row = {"texts": count, "tokens": length, "concepts": concepts}
    return row | {f"{name}, s": t for name, t in times.items()} | {"ratio": times["score"] / times["bare"]}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    add_model_arguments(parser)
    args = parser.parse_args(argv)
    model, _ = open_model(args)
    print_table([measure(model, *size, args.rounds) for size in SIZES], machine(model.device), 3)


if __name__ == "__main__":
    main()
