"""The plugin's host time inside a real engine. In the environment of `make test-vllm`:

python -m pytest -s tests/vllm/host_time.py
"""

import time
from collections import defaultdict
from statistics import median

from selfcond.vllm import engine, frontend, hooks, worker
from tests.vllm.offline import generate, started
from tests.vllm.sample import Sample, prompt

ROWS = 256


def test_host_time(tmp_path, monkeypatch):
    times = defaultdict(list)

    def watch(owner, name, inner=False):
        """With `inner`, the call is given vLLM's own function, whose time is left out."""
        function = getattr(owner, name)

        def timed(*args, **kwargs):
            def own(*given, **named):
                nonlocal start
                before = time.thread_time()
                result = theirs(*given, **named)
                start += time.thread_time() - before
                return result

            if inner:
                theirs, args = args[1], (args[0], own, *args[2:])
            start = time.thread_time()
            result = function(*args, **kwargs)
            times[name].append(time.thread_time() - start)
            return result

        monkeypatch.setattr(owner, name, timed)

    watch(worker.Forcing, "fill")
    watch(hooks, "_force")
    watch(frontend, "admit")
    watch(engine.Steering, "_admit", inner=True)
    watch(engine.Steering, "_schedule", inner=True)
    sample = Sample.tiny(tmp_path, "qwen3")
    with started(
        sample, {"VLLM_ON_CPU_FAST": "1"}, max_num_seqs=ROWS, max_num_batched_tokens=2 * ROWS
    ) as llm:
        cases = {
            "256 recipes": [{"concept": "pets", "k": 45 + i} for i in range(ROWS)],
            "a name": ["pets"] * ROWS,
        }
        for case in ("256 recipes", "a name", "a name among 260 files"):
            if case not in cases:
                for number in range(ROWS):
                    sample.put(f"other-{number}", sample.saved["scattered"])
            for tokens in (1, 6 if case == "256 recipes" else 1):  # the first time makes them known
                times.clear()
                generate(
                    llm,
                    [prompt(2)] * ROWS,
                    cases.get(case, cases["a name"]),
                    max_tokens=tokens,
                    logprobs=None,
                )
            medians = {name: round(1000 * median(own), 3) for name, own in times.items()}
            print(f"{case}: median ms a call {medians}; most for a fill {1000 * max(times['fill']):.3f}")
