"""The plugin's host time inside a real engine. In the environment of `make test-vllm`:

python -m pytest -s tests/vllm/host_time.py
"""

import pickle
from collections import defaultdict
from statistics import median
from time import perf_counter

import numpy as np

import selfcond
from selfcond.io.printing import print_table
from selfcond.vllm import frontend, worker
from selfcond.vllm import scheduler as engine
from tests.models import tiny_model
from tests.vllm.offline import generate, params, started
from tests.vllm.sample import Sample, prompt

ROWS, WIDTH, RANDOM_UNITS, ROUNDS, NEW_TOKENS = 256, 4096, 300, 3, 5
ENVIRONMENT = {"VLLM_ON_CPU_FAST": "1", "SELFCOND_UNITS": str(1 << 22)}
WRAPPERS = {  # with the place of vLLM's own function among the arguments
    "frontend": (frontend, "check_offline", 0),
    "engine": (engine.SchedulerPlugin, "_admit", 1),
    "room": (engine.SchedulerPlugin, "_may_run", 1),
    "schedule": (engine.SchedulerPlugin, "_schedule", 1),
    "worker": (worker.WorkerForcing, "_prepare_inputs", 1),
}


def test_host_time(tmp_path, monkeypatch):
    times, steps = defaultdict(list), []
    for label, wrapper in WRAPPERS.items():
        watch(monkeypatch, times[label], *wrapper, results=steps if label == "schedule" else None)
    sample, table = wide_sample(tmp_path), []

    def batch(names, lengths):
        """The plugin's seconds in each step, by the number of requests that are new in it."""
        for kept in (*times.values(), steps):
            kept.clear()
        settings = [params(name, max_tokens=n, logprobs=None) for name, n in zip(names, lengths, strict=True)]
        llm.generate([{"prompt_token_ids": prompt(2)}] * len(names), settings, use_tqdm=False)
        scheduled = [
            pair for pair in zip(steps, times["schedule"], strict=True) if pair[0].num_scheduled_tokens
        ]
        by_new = defaultdict(list)
        for (step, in_engine), in_worker in zip(scheduled, times["worker"], strict=True):
            new = len(step.scheduled_new_reqs)
            by_new[new].append(in_engine + in_worker + new * median(times["room"]))
        return by_new

    def run(names):
        by_new = batch(names, [NEW_TOKENS] * ROWS)
        start = perf_counter()  # with several GPUs, a step goes to the workers as a pickle
        sent = steps[0].selfcond, [new.sampling_params.extra_args for new in steps[0].scheduled_new_reqs]
        pickle.loads(pickle.dumps(sent, pickle.HIGHEST_PROTOCOL))
        transport = perf_counter() - start
        return {
            "admit one": median(np.add(times["frontend"], times["engine"])),
            "step of 256 new": median(by_new[ROWS]),
            "its pickling": transport,
            "decode step": median(by_new[0]),
        }

    def report(case, runs):
        table.append({"case": case} | {n: f"{1000 * median(one[n] for one in runs):.3f}" for n in runs[0]})

    with started(sample, ENVIRONMENT, max_num_seqs=ROWS, max_num_batched_tokens=2 * ROWS) as llm:
        generate(llm, [prompt(2)], ["warm-up"])
        names = {kind: [f"{kind}-{row}" for row in range(ROWS)] for kind in ("dense", "random")}
        for kind in names:
            report(f"{kind}, first use", [run(names[kind])])
            report(f"{kind}, again", [run(names[kind]) for _ in range(ROUNDS)])
            # The rows end 32 at a time, and waiting requests take their places.
            lengths = [1 + row // 32 for row in range(ROWS)] + [8] * ROWS
            print(f"{kind}, a step of 32 new: {1000 * median(batch(2 * names[kind], lengths)[32]):.3f} ms")
        report("the two in turn", [run(names[kind]) for _ in range(2) for kind in names])
    print_table(table, "milliseconds")


def wide_sample(root):
    """Two blocks as wide as those of Llama-3-8B, with small inner layers."""
    model = tiny_model("qwen3", hidden_size=WIDTH, num_attention_heads=2, head_dim=32, intermediate_size=64)
    sample, rng = Sample(root, model), np.random.default_rng(0)
    model.save_pretrained(sample.path)
    sample.tokenizer.save_pretrained(sample.path)
    sites = np.repeat(list(sample.sites), [site.width for site in sample.sites.values()])
    units = np.concatenate([np.arange(site.width) for site in sample.sites.values()])
    dense = np.flatnonzero(np.char.endswith(sites, "down_proj"))
    assert len(dense) == 2 * WIDTH

    def put(name, chosen, scale):
        values = np.full(len(chosen), scale), rng.normal(size=len(chosen))
        sample.put(name, selfcond.Condition.from_entries(sites[chosen].tolist(), units[chosen], *values))

    put("warm-up", dense, 1)
    for row in range(ROWS):
        put(f"dense-{row}", dense, 1)
        put(f"random-{row}", rng.choice(len(units), RANDOM_UNITS, replace=False), 0)
    return sample


def watch(monkeypatch, times, owner, name, place, results):
    """Time each call of a wrapper, less the time of the function of vLLM's that it wraps."""
    wrapper = getattr(owner, name)

    def timed(*args, **kwargs):
        inside = 0

        def theirs(*given, **named):
            nonlocal inside
            before = perf_counter()
            result = args[place](*given, **named)
            inside += perf_counter() - before
            return result

        arguments = (*args[:place], theirs, *args[place + 1 :])
        start = perf_counter()
        result = wrapper(*arguments, **kwargs)
        times.append(perf_counter() - start - inside)
        if results is not None:
            results.append(result)
        return result

    monkeypatch.setattr(owner, name, timed)
