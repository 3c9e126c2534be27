"""Every GPU benchmark, then every test that runs natively on CUDA, on random weights and within 8 minutes."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec

import torch

from selfcond.io.printing import print_table

LLAMA, GPT2 = "--model random:llama-3-8b", "--model random:gpt2-xl"
TESTS = "tests/kernels " + " ".join(
    f"tests/test_{name}.py" for name in ("responses", "store", "conditioned", "generate")
)
WORKERS = "-n 12" if find_spec("xdist") else ""
# name -> (arguments of `python -m`, its share of the time in seconds). Time left over passes on.
STAGES = {
    "ap": ("bench.average_precision --device cuda", 25),
    "concepts": ("bench.many_concepts --device cuda", 25),
    "store": ("bench.store --device cuda --dtype bf16", 40),
    "linear": ("bench.fused_linear", 45),
    "responses": (f"bench.responses {LLAMA}", 40),
    "decode": (f"bench.overhead {LLAMA} --batch 256 -k 300 --conditions 256 --new-tokens 96 --rounds 2", 100),
    "gpt2": (
        f"bench.overhead {GPT2} --batch 256 -k 300 --conditions 1 --rounds 1 --out bench/results/gpt2-xl",
        50,
    ),
    # Last, since they compile the most and so need what is left.
    "tests": (
        f"pytest -q -p no:cacheprovider -k 'not spill and not scoring_compiles' {WORKERS} {TESTS}",
        130,
    ),
}
GRACE = 5  # seconds for a stage that is out of time to print what it has


def run(arguments: str, limit: float) -> str:
    command = [sys.executable, "-u", "-m", *shlex.split(arguments)]
    threads = {"OMP_NUM_THREADS": "1"} if WORKERS and arguments.startswith("pytest") else {}
    process = subprocess.Popen(command, env=os.environ | threads, start_new_session=True)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; they then share all the time")
    names = parser.parse_args().stages or list(STAGES)
    if unknown := set(names) - STAGES.keys():
        parser.error(f"unknown stage {unknown.pop()}")
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a CUDA device; `make test` runs the kernels under Triton's interpreter")
    deadline = time.monotonic() + sum(share for name, (_, share) in STAGES.items() if name not in names)
    rows = []
    for name in names:
        arguments, share = STAGES[name]
        start, deadline = time.monotonic(), deadline + share
        result = run(arguments, deadline - start)
        rows.append({"stage": name, "result": result, "seconds": time.monotonic() - start})
    print_table(rows, "gpu-check")
    sys.exit(any(row["result"] != "ok" for row in rows))


if __name__ == "__main__":
    main()
