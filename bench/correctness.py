"""A short check of a device: kernels at the benchmarks' sizes, and tiny models against plain hooks.

The checks run side by side, a process for each core. So their kernels are compiled side by side too, and
the benchmarks then find them in Triton's cache.
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch

from bench import average_precision, fused_linear
from bench.distributions import make_labels, make_responses
from selfcond_kernels.overwrite import linear_overwrite, overwrite_reference
from selfcond_kernels.scoring import Concepts, score_concepts

Check = Callable[[torch.device], None]
MOST_WORKERS = 14


def scoring(name: str, dtype: torch.dtype, sentences: int, share: bool, device: torch.device) -> None:
    labels = make_labels(sentences, sentences // 3)
    responses = make_responses(name, labels, average_precision.UNITS_MULTIPLE).to(dtype)
    concepts = Concepts([(torch.arange(sentences), labels), (torch.arange(sentences), ~labels)])
    scores = score_concepts(responses.to(device), concepts, share=share).cpu()
    expected = score_concepts(responses, concepts, backend="reference")
    torch.testing.assert_close(scores[:, :2], expected[:, :2], rtol=0, atol=1e-6)  # AP and AUROC


def linear(features: int, width: int, token_counts: tuple[int, ...], device: torch.device) -> None:
    """Check the fused linear on small integers, whose sums are exact in fp32 in any order."""
    weight = torch.randint(-2, 3, (width, features), device=device).bfloat16()
    for tokens in token_counts:
        x = torch.randint(-2, 3, (tokens, features), device=device).bfloat16()
        conditions = fused_linear.random_conditions(tokens, width, 4, device)
        expected = overwrite_reference((x.float() @ weight.float().T).bfloat16(), *conditions)
        torch.testing.assert_close(linear_overwrite(x, weight, None, *conditions), expected, rtol=0, atol=0)


def whole_run(shape: str, device: torch.device) -> None:
    """Check a table of experts, and then greedy text while rows with different conditions come and go."""
    import selfcond
    from bench.models import open_model
    from bench.random_text import number_tokenizer, random_concept, random_texts
    from selfcond.model.sites import find_sites
    from tests.models import plain_greedy, plain_responses

    model, _ = open_model(argparse.Namespace(model=shape, device=str(device), dtype="fp32"))
    vocabulary = model.config.vocab_size
    tokenizer, concept = number_tokenizer(vocabulary), random_concept(vocabulary, 34)
    experts = selfcond.find_experts(model, tokenizer, concept, progress=False)
    responses = plain_responses(model, tokenizer, concept.positives, list(find_sites(model).sites))
    np.testing.assert_allclose(np.sort(experts.table["on_mean"]), responses.mean(0).sort().values, atol=1e-4)

    prompts = tokenizer(random_texts(vocabulary, np.array([3, 70, 9, 1, 20])))["input_ids"]
    conditions, lengths = [None, *map(experts.top, (5, 50, 300, 20))], [8, 3, 6, 9, 5]
    found = selfcond.generate(
        model, tokenizer, prompts, conditions, lengths, 0, stop_tokens=[], max_rows=3, details=True
    )
    expected = [plain_greedy(model, *row) for row in zip(prompts, lengths, conditions, strict=True)]
    np.testing.assert_equal([list(completion.tokens) for completion in found], expected)


def checks(on_gpu: bool) -> dict[str, Check]:
    """Return the checks, with those that are slowest to compile first."""
    found: dict[str, Check] = {s: partial(whole_run, s) for s in ("random:tiny-llama", "random:tiny")}
    cases = [(*case, False) for case in average_precision.CASES]
    cases += [("few_values", torch.float32, 3000, share) for share in (False, True)]
    for name, dtype, sentences, share in sorted(cases, key=lambda case: -case[2]):
        title = f"scoring, {sentences:,} sentences, {name}, {dtype}{', shared sort' * share}"
        found[title] = partial(scoring, name, dtype, sentences, share)
    for site, shape in (fused_linear.LLAMA if on_gpu else fused_linear.TINY).items():
        found[f"fused linear, {site}"] = partial(linear, *shape, fused_linear.TOKENS)
    return found


def attempt(name: str, check: Check, device: torch.device) -> bool:
    torch.set_num_threads(1)
    start, error = time.perf_counter(), ""
    try:
        check(device)
    except Exception:
        error = traceback.format_exc()
    print(f"{error}{'FAILED' if error else 'ok'}: {name} ({time.perf_counter() - start:.1f} s)", flush=True)
    return not error


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args(argv).device
    workers = min(MOST_WORKERS, os.cpu_count() or 1) if device.type == "cuda" else 1
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        runs = [pool.submit(attempt, *item, device) for item in checks(device.type == "cuda").items()]
    sys.exit(not all(run.result() for run in runs))


if __name__ == "__main__":
    main()
