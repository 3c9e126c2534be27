"""The parts of the vLLM plugin that need no vLLM. `make test-vllm` runs the rest."""

import random
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from selfcond import Capacity, Condition, SelfcondError
from selfcond.catalog.catalog import Catalog
from selfcond.conditions.bank import Bank
from selfcond.conditions.checker import ConditionChecker
from selfcond.model.skeleton import Skeleton
from selfcond.vllm.admission import Admission
from selfcond.vllm.condition_cache import SPANS, ConditionCache
from selfcond.vllm.rows import RunningRequests
from selfcond.vllm.settings import PluginSettings, check_version, experts_folder
from tests.models import tiny_model

SITE = "transformer.h.0.mlp.c_fc"
ONE = Condition.from_entries([SITE], [0], [0], [1])


def test_without_the_variable_the_plugin_imports_nothing(monkeypatch):
    monkeypatch.delenv("SELFCOND_EXPERTS", raising=False)
    code = (
        "import sys, selfcond.vllm.plugin as p; p.register(); assert not {'vllm', 'torch'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_another_version_is_refused():
    check_version("0.36.0+cu130")
    with pytest.raises(SelfcondError, match=r"not 0\.37\.0"):
        check_version("0.37.0")


@pytest.mark.parametrize(
    ("name", "value"),
    [("UNITS", "many"), ("UNITS", "0"), ("ANY_MODEL", "no"), ("EXPERTS", ""), ("EXPERTS", "absent")],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"SELFCOND_{name}", value)
    with pytest.raises(SelfcondError, match=f"SELFCOND_{name}"):
        experts_folder() if name == "EXPERTS" else PluginSettings.from_environment("")


@pytest.mark.parametrize(("family", "part"), [("gpt2", "base_model"), ("llama", None), ("mixtral", None)])
def test_a_skeleton_has_the_identity_of_the_loaded_model(tmp_path, family, part):
    model = tiny_model(family)
    (getattr(model, part) if part else model).save_pretrained(tmp_path, max_shard_size="40KB")
    skeleton = Skeleton(str(tmp_path), list(map(str, tmp_path.glob("*.safetensors"))))
    found, wanted = ConditionChecker(skeleton.model), ConditionChecker(model)
    assert (found.identity.shapes, found.identity.signs) == (wanted.identity.shapes, wanted.identity.signs)
    assert found.forcible == wanted.forcible
    if family == "mixtral":
        assert skeleton.stored_name("model.layers.1.mlp") == "model.layers.1.block_sparse_moe"


def assign(rows, spans_by_row):
    requests = [
        SimpleNamespace(req_id=row, sampling_params=SimpleNamespace(extra_args=spans and {SPANS: spans}))
        for row, spans in spans_by_row.items()
    ]
    rows.assign(requests, {row: row for row in spans_by_row})


def update(rows, numbers, done, counts, padded):
    return rows.update(np.array(numbers, np.intp), np.int32(done), np.int32(counts), padded)


def test_a_worker_that_follows_the_condition_cache_never_moves_its_tables(pretend_gpu):
    rng, slots, units = random.Random(0), 12, 1024
    sizes = [rng.choice([3, 100, 128, 128]) for _ in range(30)]
    known = {
        str(i): Condition.from_entries([SITE] * size, range(size), [0] * size, [i] * size)
        for i, size in enumerate(sizes)
    }
    bank, condition_cache = Bank(tiny_model(), slots, Capacity(units, None)), ConditionCache(slots, units)
    rows, tables, running, waits = RunningRequests(bank, slots, slots), bank.on(torch.device("cuda")), {}, 0
    number = [site.name for site in bank.sites].index(SITE)
    for _ in range(60):
        running = {row: digest for row, digest in running.items() if rng.random() < 0.7}
        new = {}
        for row in set(range(slots)) - set(running):
            digest = rng.choice(list(known))
            fits = sum(len(known[one]) for one in {*running.values(), digest}) <= units
            assert condition_cache.hold({digest: known[digest]}, running.values) == fits
            waits += not fits
            if fits:
                running[row], new[row] = digest, [(digest, 0, 9)]
        if changes := condition_cache.take_changes():
            rows.apply(changes)
        assign(rows, new)
        assert bank.on(torch.device("cuda")) is tables
        spans, shift, ones = tables.spans.cpu(), tables.shift.cpu(), [1] * len(running)
        update(rows, list(running), ones, ones, slots)
        for slot, digest in zip(rows.slots, running.values(), strict=False):
            assert shift[slice(*spans[number, slot])].tolist() == known[digest].shift.tolist()
    assert waits


def test_only_the_tokens_in_a_rows_range_get_its_slot():
    rows, condition_cache = RunningRequests(Bank(tiny_model(), 3), 3, 8), ConditionCache(3, 9)
    condition_cache.hold({"a": ONE}, list)
    rows.apply(condition_cache.take_changes())
    assign(rows, {0: [("a", 0, 99)], 1: [("a", 0, 99)], 2: [("a", 5, 7)]})
    assign(rows, {1: None})
    update(rows, [2, 1, 0], [4, 0, 20], [4, 2, 1], 8)
    assert rows.slots.tolist() == [-1, 0, 0, -1, -1, -1, 0, -1]


def test_a_device_that_gets_only_the_steps_that_changed_has_every_slot_right():
    rng, rows, condition_cache = (
        random.Random(0),
        RunningRequests(Bank(tiny_model(), 2), 3, 12),
        ConditionCache(2, 9),
    )
    condition_cache.hold(dict.fromkeys("ab", ONE), list)
    rows.apply(condition_cache.take_changes())
    spans_by_row = {0: [("a", 0, 99)], 1: [("b", 1, 3), ("a", 3, 4), ("b", 4, 6)], 2: []}
    assign(rows, spans_by_row)
    device, sent = [-1] * 12, 0
    for _ in range(300):
        numbers = rng.choice([[0, 1, 2], [0, 1, 2], [0], [1, 0]])
        done, counts = [rng.randrange(8) for _ in numbers], [rng.choice([1, 1, 1, 3]) for _ in numbers]
        padded = sum(counts) + rng.choice([0, 3])
        wanted = [
            next(("ab".index(digest) for digest, *span in spans_by_row[row] if position in range(*span)), -1)
            for row, first, count in zip(numbers, done, counts, strict=True)
            for position in range(first, first + count)
        ]
        if update(rows, numbers, done, counts, padded):
            device[:padded], sent = rows.slots[:padded].tolist(), sent + 1
        assert device[:padded] == wanted + [-1] * (padded - len(wanted))
    assert 0 < sent < 300


def test_a_condition_is_sent_once_and_the_least_recently_used_one_makes_room():
    condition_cache = ConditionCache(2, 9)

    def hold(digests, running=""):
        return condition_cache.hold(dict.fromkeys(digests, ONE), lambda: running)

    assert hold("ab") and list(condition_cache.take_changes().added) == ["a", "b"]
    assert hold("a") and condition_cache.take_changes() is None
    assert hold("c") and condition_cache.take_changes().dropped == ["b"]
    assert (
        not hold("d", running="ac") and not hold("de", running="c") and condition_cache.take_changes() is None
    )
    assert hold("da") and condition_cache.take_changes().dropped == ["c"]  # one stage never drops another


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vllm-options", "{}"], "give --engine vllm"),
        (["--engine", "vllm", "--vllm-options", "[]"], "not a JSON object"),
        (["--engine", "vllm", "--device", "cpu"], "its own devices"),
        pytest.param(
            ["--engine", "vllm"],
            "not installed",
            marks=pytest.mark.skipif(bool(find_spec("vllm")), reason="it is"),
        ),
    ],
)
def test_bench_refuses_what_vllm_cannot_take(cli, tmp_path, arguments, message):
    status, _, error = cli("bench", "--model", "any", "--out", tmp_path / "b.json", *arguments)
    assert status and message in error


def test_a_bank_that_runs_out_of_slots_grows_and_keeps_its_conditions():
    bank = Bank(tiny_model(), 1)
    conditions = [Condition.from_entries([SITE], [unit], [0], [unit]) for unit in range(5)]
    slots = [bank.acquire(conditions[0])]
    version = bank.version
    slots += map(bank.acquire, conditions[1:])
    tables, number = bank.on(torch.device("cpu")), [site.name for site in bank.sites].index(SITE)
    assert bank.version > version
    assert [tables.units[slice(*tables.spans[number, slot])].tolist() for slot in slots] == [
        [0],
        [1],
        [2],
        [3],
        [4],
    ]


def test_admission_knows_a_condition_only_while_its_files_are_unchanged(tmp_path, model):
    report = {"refused": {}, "slots": 4, "units": 9, "largest": 9.0}
    admission = Admission(Catalog(tmp_path, ConditionChecker(model)), [report])
    arguments = {"condition": '["a", "b"]'}
    ONE.save(tmp_path / "a.parquet")
    for value in (2, 3):
        Condition.from_entries([SITE], [1], [0], [value]).save(tmp_path / "b.parquet")
        assert not admission.knows(arguments)
        condition = admission.admit(arguments, False)
        assert condition.shift.tolist() == [1, value]
        assert admission.knows(arguments) and admission.admit(arguments, False) is condition
    assert not admission.knows(arguments | {"selfcond_chat": 1})
    (tmp_path / "a.parquet").unlink()
    with pytest.raises(SelfcondError, match="no concept 'a'"):
        admission.admit(arguments, False)
