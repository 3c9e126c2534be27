"""`selfcond bench`: what it runs, and its arithmetic. No test depends on a time."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import selfcond
from bench import lean_blocks
from bench import overhead as developers
from selfcond.bench import BenchPlan, timing
from selfcond.bench.conditions import distinct_conditions
from selfcond.bench.overhead import GENERATE, HOOKS, measure_overhead, overhead, summarise
from selfcond.bench.timing import Times, make_hooks, run_transformers
from selfcond.engine import weights
from selfcond_kernels.linear import HAS_KERNEL
from tests.engine.test_running_ahead import EagerGraphs
from tests.models import PETS, plain_hooks, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")

SMALL = ["--batch", 3, 1, "--conditions", 3, "--new-tokens", 3, "--rounds", 2]


@pytest.fixture(scope="module")
def experts(tokenizer):
    return selfcond.find_experts(tiny_model(), tokenizer, PETS)


@pytest.mark.parametrize(
    ("source", "units", "ks"),
    [(None, "random", {300, 576}), ("--experts", "pets", {300, 576}), ("--condition", "pets", {7})],
)
def test_command(source, units, ks, experts, cli, tiny_folder, tmp_path, monkeypatch):
    (experts.det0(7) if source == "--condition" else experts).save(path := tmp_path / "given.parquet")
    requests, begin = [], timing._begin
    monkeypatch.setattr(timing, "_begin", lambda *given: requests.append(found := begin(*given)) or found)
    out, given = tmp_path / "b.json", [source, path] if source else []
    given += ["--device", "cpu"]  # a GPU has one more variant
    status, printed, error = cli("bench", "--model", tiny_folder, "--quick", *SMALL, *given, "--out", out)
    assert status == 0, error
    results = json.loads(out.read_text(), parse_constant=pytest.fail)
    rows = results["rows"]
    assert (results["version"], results["units"], {row["k"] for row in rows}) == (1, units, ks)
    assert [row["way"] for row in rows[:4]] == ["none", "sparse", GENERATE, HOOKS]
    assert rows[1]["step_overhead"]["pairs"] == 4 and rows[1]["overhead"]["pairs"] == 2
    _, table, methods, columns, saved = printed.split("\n\n")
    header, *lines = table.splitlines()
    assert header.split()[3] == "method" and len(lines) == len(rows) and str(out) in saved
    assert all(f"  {row['way']}  " in methods for row in rows) and "vs hooks" in columns
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    (_, plain), (_, forced) = requests[:2]
    assert [row.condition for row in plain] == [None] * 3
    assert len({(row.condition.scale.tobytes(), row.condition.shift.tobytes()) for row in forced}) == 3
    assert [row.tokens for row in plain] != [row.tokens for row in forced]


@pytest.mark.parametrize("family", ["gpt2", "opt"])
@pytest.mark.parametrize("kind", ["top", "aura"])
def test_the_baselines_hooks_force_each_rows_own_condition(family, kind, tokenizer):
    model = tiny_model(family)
    table = selfcond.find_experts(model, tokenizer, PETS)
    rows = distinct_conditions(model, table if kind == "top" else table.aura(), 3, 100)
    prompts = torch.tensor([[5, 6, 7]] * 3)
    found = run_transformers(model, prompts, 5, make_hooks(model, rows), top_k=1)
    for row, condition in zip(found, rows, strict=True):
        with plain_hooks(model, condition):
            assert torch.equal(row, run_transformers(model, prompts[:1], 5, {}, top_k=1)[0])


def test_overhead_is_taken_within_pairs_so_drift_cancels():
    def one_round(speed):
        plain = [speed, 2 * speed, 3 * speed]
        forced = Times(10.5 * speed, [1.02 * step for step in plain])
        return {
            "none": Times(10 * speed, plain),
            "sparse": forced,
            GENERATE: Times(20 * speed),
            HOOKS: Times(21 * speed),
        }

    none, sparse, _, hooks = summarise([one_round(speed) for speed in (1, 7, 2)], tokens=42)
    assert none["overhead"] is None and hooks["step_overhead"] is None
    assert sparse["step_overhead"] == pytest.approx({"percent": 2, "low": 2, "high": 2, "pairs": 9})
    assert [sparse["overhead"]["percent"], hooks["overhead"]["percent"]] == pytest.approx([5, 5])
    assert [sparse["tokens_per_s"], sparse["speedup_over_hooks"]] == pytest.approx([2, 2])


def test_set_up_is_in_the_whole_calls_rate_and_not_in_the_overhead():
    none, sparse, _, _ = summarise(
        [{"none": Times(10, [], 1), "sparse": Times(11, [], 9), GENERATE: Times(40), HOOKS: Times(40)}], 220
    )
    assert (none["setup_ms"], sparse["setup_ms"], sparse["tokens_per_s"]) == (1000, 9000, 11)
    assert sparse["overhead"]["percent"] == pytest.approx(10) and sparse["speedup_over_hooks"] == 2


def test_an_engine_with_graphs_is_timed_running_ahead_and_its_captures_are_set_up(monkeypatch):
    """On a pretend clock, a capture takes 100 s and a pass 1 s on the device, and the host takes no time."""
    clock = SimpleNamespace(host=0.0, passes=[])  # when each queued pass will be done

    def queue():
        clock.passes.append(max([clock.host, *clock.passes]) + 1)

    class TimedGraphs(EagerGraphs):
        def _capture(self, step, kind):
            clock.host += 100
            return step

        def should_replay(self, shape, is_forced):
            queue()  # the prompts' pass, which runs with no graph
            return False

        def run(self, *arguments):
            logits = super().run(*arguments)
            queue()
            return logits

    def reading(tokens):
        done = clock.passes[-1]
        return lambda: wait(done) or tokens.tolist()

    def wait(until=None):
        clock.host = max(clock.host, until or max(clock.passes, default=0))

    @contextmanager
    def opening(model, **options):
        with selfcond.open_engine(model, **options) as engine:
            engine.graphs = TimedGraphs(model.device, engine.max_rows, {})
            yield engine

    monkeypatch.setattr(timing, "open_engine", opening)
    monkeypatch.setattr("selfcond.engine.loop._start_copy", reading)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.host))
    monkeypatch.setattr(timing, "wait_for_device", wait)
    variants = {name: timing.Variant(tiny_model(), [None] * 2) for name in "ab"}
    for times in timing.run_loops(variants, torch.tensor([[5, 6, 7]] * 2), 20).values():
        assert times == Times(running=20, steps=[1] * 17, setup=101)


@pytest.mark.parametrize(("count", "ranks"), [(1, (1, 1)), (8, (1, 8)), (9, (2, 8)), (100, (40, 61))])
def test_the_interval_has_the_sign_tests_ranks(count, ranks):
    found = overhead([(100 + rank, 100) for rank in np.random.default_rng(0).permutation(count) + 1])
    assert (found["low"], found["high"]) == pytest.approx(ranks)


def test_each_list_varies_alone_and_no_point_is_measured_twice():
    assert BenchPlan((4, 1), (10, 99, 999), (8, 1)).points(range(1, 51)) == {
        (4, 10, 4): ["batch", "k", "conditions"], (1, 10, 1): ["batch"],
        (4, 50, 4): ["k"], (4, 10, 1): ["conditions"],
    }  # fmt: skip


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--out", "b.csv"], "end its name in .json"),
        (["--out", "config.json"], "not overwritten"),
        (["--out", "photo.json"], "photo.png exists"),
        (["--experts", "none.parquet"], "none.parquet"),
        (["--experts", "a", "--condition", "b"], "not allowed with"),
        (["--condition", "a", "-k", "3"], "leave -k out"),
        (["-k", "0"], "whole number"),
        (["--batch", "1000000"], "from 1 to 4,096"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(arguments, cause, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("config.json", "photo.png"):
        (tmp_path / name).write_text('{"version": 1}')
    status, _, error = cli("bench", "--model", "/absent", "--out", "b.json", *arguments)
    assert status and cause in error and error.count("\n") == 1


@pytest.mark.skipif(not HAS_KERNEL, reason="only the C++ matmul packs weights")
def test_the_weights_are_packed_in_the_warm_up_and_not_in_a_timed_round(monkeypatch):
    runs, packed_in, pack = [], [], weights.pack
    monkeypatch.setattr(weights, "pack", lambda *given: packed_in.append(len(runs)) or pack(*given))
    monkeypatch.setattr(
        "selfcond.bench.overhead.run_loops", lambda *a, **k: runs.append(1) or timing.run_loops(*a, **k)
    )
    measure_overhead(tiny_model(), BenchPlan([1], [3], [1], new_tokens=12, rounds=2, stock_rounds=1))
    assert len(runs) == 3 and packed_in == [1, 1]  # Each of the two engines has its own copy.


def test_a_model_on_its_own_cache_has_step_figures_too():
    plan = BenchPlan([2], [5], [2], new_tokens=3, rounds=1)
    sparse = measure_overhead(tiny_model("mamba"), plan)["rows"][1]
    assert sparse["overhead"]["pairs"] == 1 and sparse["step_overhead"]["pairs"] == 2


def test_another_models_table_is_refused(cli, tokenizer, tiny_folder, tmp_path):
    selfcond.find_experts(tiny_model(seed=1), tokenizer, PETS).save(path := tmp_path / "t.parquet")
    status, _, error = cli("bench", "--model", tiny_folder, "--experts", path, "--out", tmp_path / "b.json")
    assert status == 1 and "model" in error and not (tmp_path / "b.json").exists()


@pytest.mark.skipif(not HAS_KERNEL, reason="the C++ kernels are not built")
def test_the_benchmark_of_lean_blocks_turns_them_off_for_one_copy_only(monkeypatch, capsys):
    counts, begin = {}, timing._begin

    def note(stack, variant, *arguments):
        engine, requests = begin(stack, variant, *arguments)
        counts.setdefault(variant.model, set()).add(len(engine.forward.lean.blocks))
        return engine, requests

    monkeypatch.setattr(timing, "_begin", note)
    monkeypatch.setattr(lean_blocks, "NEW", 2)
    lean_blocks.main(["--model", "random:tiny", "--device", "cpu", "--rounds", "1", "--sentences", "2"])
    assert list(counts.values()) == [{0}, {2}]
    assert "a prompt of 512 tokens" in capsys.readouterr().out


def test_the_developers_benchmark_adds_folding_and_the_roofline(tmp_path, monkeypatch):
    for ceiling in ("matmul_flops", "memory_bandwidth"):
        monkeypatch.setattr(developers, ceiling, lambda *_: 1e12)
    developers.main([*map(str, SMALL), "-k", "9", "--model", "random:tiny", "--out", str(tmp_path / "o")])
    rows = json.loads((tmp_path / "o.json").read_text())["rows"]
    assert [row["batch"] for row in rows if row["way"] == "folded" and row["roofline_percent"]] == [1]
