"""Units scored per second, against the usual methods of computing an average precision.

python -m bench.average_precision [--device cuda]
"""

import argparse
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from bench.distributions import make_labels, make_responses
from bench.timing import compare
from selfcond.bench.timing import machine
from selfcond.io.printing import print_table
from selfcond_kernels.scoring import average_precision, default_backend

SENTENCES, POSITIVES = 1700, 700  # the size of the paper's concepts
# (distribution, dtype, sentences)
CASES = [
    *(("normal", torch.float32, sentences) for sentences in (350, SENTENCES, 10_000, 100_000)),
    ("normal", torch.bfloat16, SENTENCES),
    *((name, torch.float32, SENTENCES) for name in ("few_values", "huge")),
]
# Real models have a multiple of 16 units, and Triton would compile again for other counts.
UNITS_MULTIPLE = 16
Work = tuple[Callable[[], object], int]  # a call, and how many units it scores


def merge(on: np.ndarray, off: np.ndarray, out: np.ndarray) -> None:
    """AP of each row of sorted positives and negatives, ties included."""
    positives, negatives = on.shape[1], off.shape[1]
    for unit in range(len(on)):
        total, on_below, off_below = 0.0, 0, 0
        for place in range(positives):
            value = on[unit, place]
            if value != on[unit, on_below]:
                on_below = place
            while off_below < negatives and off[unit, off_below] < value:
                off_below += 1
            total += (positives - on_below) / (positives - on_below + negatives - off_below)
        out[unit] = total / positives


def sort_and_merge(on: np.ndarray, off: np.ndarray, compiled_merge: Callable[..., None]) -> np.ndarray:
    """Its input is already split by class and transposed to [units, sentences], which favours it."""
    out = np.empty(len(on), np.float32)

    def block(first: int) -> None:
        units = slice(first, first + 64)
        compiled_merge(np.sort(on[units]), np.sort(off[units]), out[units])

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(block, range(0, len(on), 64)))
    return out


def sort_and_cumsum(rows: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Its input is already transposed to [units, sentences], and it ignores ties; both favour it."""
    ranked = labels[rows.sort(descending=True).indices]
    retrieved = torch.arange(1, len(labels) + 1, device=rows.device)
    return (ranked.cumsum(1) / retrieved * ranked).sum(1) / labels.sum()


def with_isa(isa: str, responses: torch.Tensor, labels: torch.Tensor) -> None:
    os.environ["SELFCOND_ISA"] = isa
    average_precision(responses, labels, backend="cpp")
    del os.environ["SELFCOND_ISA"]


def cpu_works(responses: torch.Tensor, labels: torch.Tensor, ours: torch.Tensor) -> dict[str, Work]:
    import numba
    from sklearn.metrics import average_precision_score

    units, threads = responses.shape[1], torch.get_num_threads()
    on, off = (responses[mask].T.contiguous().numpy() for mask in (labels, ~labels))
    baseline = functools.partial(sort_and_merge, on, off, numba.njit(merge, nogil=True, error_model="numpy"))
    np.testing.assert_allclose(ours, baseline(), rtol=0, atol=1e-6)
    truth, rows = labels.numpy(), responses[:, :100].T.contiguous().numpy()
    works: dict[str, Work] = {
        "np.sort + Numba merge": (baseline, units),
        # It holds the GIL, so it runs on one thread and is credited with perfect scaling.
        "scikit-learn": (lambda: [average_precision_score(truth, row) for row in rows], len(rows) * threads),
        "selfcond, numba": (lambda: average_precision(responses, labels, backend="numba"), units),
    }
    if default_backend("cpu") == "cpp":
        from selfcond_kernels.scoring.cpp_backend import ISAS

        for isa in ISAS[1:]:
            works[f"selfcond, cpp {isa}"] = (functools.partial(with_isa, isa, responses, labels), units)
    return works


def cuda_works(responses: torch.Tensor, labels: torch.Tensor, ours: torch.Tensor) -> dict[str, Work]:
    rows, on_device = responses.T.contiguous(), labels.to(responses.device, torch.float32)
    expected = average_precision(responses[:, -512:], labels, backend="reference")
    torch.testing.assert_close(ours[-512:], expected, rtol=0, atol=1e-6)
    return {"torch.sort + cumsum": (lambda: sort_and_cumsum(rows, on_device), len(rows))}


def against_baselines(device: torch.device, units: int) -> None:
    labels = make_labels(SENTENCES, POSITIVES)
    responses = make_responses("normal", labels.to(device), units)
    ours = functools.partial(average_precision, responses, labels)
    name = f"selfcond, {default_backend(device)}"
    others = (cuda_works if device.type == "cuda" else cpu_works)(responses, labels, ours())
    works: dict[str, Work] = {name: (ours, units), **others}
    times = compare({method: work for method, (work, _) in works.items()})
    rates = {method: count / times[method] for method, (_, count) in works.items()}
    print_table(
        [
            {"method": m, "units/s": rate, "lead of the default": rates[name] / rate}
            for m, rate in rates.items()
        ],
        f"Average precision, {SENTENCES:,} sentences x {units:,} units, float32 ({machine(device)})",
    )


def across_inputs(device: torch.device, responses_per_case: int) -> None:
    rows = []
    for name, dtype, sentences in CASES:
        labels = make_labels(sentences, sentences * POSITIVES // SENTENCES)
        units = max(1, responses_per_case // sentences // UNITS_MULTIPLE) * UNITS_MULTIPLE
        responses = make_responses(name, labels.to(device), units).to(dtype)
        time = compare({name: functools.partial(average_precision, responses, labels)}, rounds=3)[name]
        case = {"responses": name, "dtype": str(dtype).removeprefix("torch."), "sentences": f"{sentences:,}"}
        rows.append({**case, "units/s": units / time, "million responses/s": responses.numel() / time / 1e6})
    print_table(rows, "The default backend on other inputs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--units", type=int, help="default: 221,184 (GPT-2 medium) on CUDA, else 32,768")
    arguments = parser.parse_args()
    units = arguments.units or (221_184 if arguments.device.type == "cuda" else 32_768)
    against_baselines(arguments.device, units)
    across_inputs(arguments.device, units * SENTENCES // 2)


if __name__ == "__main__":
    main()
