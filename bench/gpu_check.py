"""A short check of correctness, then the GPU benchmarks and tests, on random weights and in limited time."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

import torch

from selfcond.io.printing import print_table


class Stage(NamedTuple):
    command: str  # what follows `python -m`
    real: str  # These arguments are added on a GPU.
    toy: str  # These are added with --toy.
    seconds: int  # The stage's time budget. What it does not use goes to later stages.
    needs: tuple[str, ...] = ()  # packages without which it is skipped


LLAMA, TINY = "--model random:llama-3-8b", "--model random:tiny-llama --device cpu"
BRIEF = "--batch 2 -k 30 --new-tokens 3 --rounds 1 --out {scratch}/toy"
TESTS = "tests/kernels tests/responses tests/store tests/conditions tests/generation/test_generate.py"
STAGES = {
    "correct": Stage("bench.correctness", "", "--device cpu", 55),
    "ap": Stage("bench.average_precision", "", "--device cpu --units 64", 30),
    "concepts": Stage("bench.many_concepts", "", "--device cpu --units 64 --concepts 2 --sentences 50", 40),
    "linear": Stage("bench.fused_linear", "", "--device cpu --tune", 35),
    "experts": Stage("bench.whole_jobs experts", LLAMA, f"{TINY} --sentences 34", 65),
    "decode": Stage(
        "bench.overhead",
        f"{LLAMA} --batch 256 -k 300 --conditions 256 --new-tokens 96 --rounds 2",
        f"{TINY} {BRIEF} --conditions 2",
        100,
    ),
    "prefill": Stage("bench.whole_jobs prefill", LLAMA, f"{TINY} --prompt-tokens 600", 40),
    "server": Stage(
        "bench.whole_jobs server",
        LLAMA,
        f"{TINY} --clients 3 --new-tokens 4",
        60,
        ("fastapi", "uvicorn", "prometheus_client"),
    ),
    "store": Stage("bench.store --dtype bf16", "", "--device cpu --units 2000 --sentences 50", 40),
    "vllm": Stage("tests.vllm.gpu_check", "", "--toy", 240, ("vllm", "pytest")),
    "responses": Stage("bench.responses", LLAMA, f"{TINY} --sentences 34", 40),
    "gpt2": Stage(
        "bench.overhead --conditions 1",
        "--model random:gpt2-xl --batch 256 -k 300 --rounds 1 --out bench/results/gpt2-xl",
        f"--model random:tiny --device cpu {BRIEF}",
        50,
    ),
    "tests": Stage(
        f"pytest -q -p no:cacheprovider -k 'not spill and not scoring_compiles' {TESTS}",
        "-n 12" if find_spec("xdist") else "",
        "--collect-only -qq",
        60,
        ("pytest", "hypothesis", "sklearn"),
    ),
}
# Unless they are named, these stages run only if enough time is left for them.
SPARE = ("responses", "gpt2", "tests")
TOTAL = 470  # In seconds. The stage `vllm` adds its own budget, where it can run.
GRACE = 5  # seconds for a stage that is out of time to print what it has


def run(arguments: str, limit: float, toy: bool) -> str:
    command = [sys.executable, "-u", "-m", *shlex.split(arguments)]
    settings = {"OMP_NUM_THREADS": "1"} if arguments.startswith("pytest") else {}
    settings |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if toy else {}
    process = subprocess.Popen(command, env=os.environ | settings, start_new_session=True)
    try:
        return "failed" if process.wait(limit - GRACE) else "ok"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return "out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"run only these stages: {', '.join(STAGES)}")
    parser.add_argument("--toy", action="store_true", help="run on the CPU at tiny sizes, to test the script")
    args = parser.parse_args(argv)
    names = list(dict.fromkeys(args.stages or STAGES))
    if unknown := set(names) - STAGES.keys():
        parser.error(f"unknown stage {unknown.pop()}")
    if not (args.toy or torch.cuda.is_available()):
        sys.exit("gpu-check needs a CUDA device; --toy tries the stages without one")
    missing = {name: [package for package in STAGES[name].needs if not find_spec(package)] for name in names}
    owed = {n: STAGES[n].seconds for n in names if not missing[n] and (args.stages or n not in SPARE)}
    total = TOTAL + owed.get("vllm", 0)
    scale = total / max(total, sum(owed.values()))
    end, rows = time.monotonic() + total, []
    for name in names:
        stage, start, spare = STAGES[name], time.monotonic(), owed.pop(name, None) is None
        limit = TOTAL if args.toy else end - start - scale * sum(owed.values())
        if missing[name]:
            result = f"skipped: no {', '.join(missing[name])}"
        elif spare and limit < stage.seconds:
            result = "skipped: no time left; name it to run it"
        else:
            with tempfile.TemporaryDirectory() as scratch:
                more = stage.toy.format(scratch=shlex.quote(scratch)) if args.toy else stage.real
                result = run(f"{stage.command} {more}", limit, args.toy)
        rows.append({"stage": name, "result": result, "seconds": time.monotonic() - start})
    print_table(rows, "gpu-check")
    sys.exit(any(row["result"] in ("failed", "out of time") for row in rows))


if __name__ == "__main__":
    main()
