"""The parts of the vLLM plugin that need no vLLM. `make test-vllm` runs the rest."""

import random
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from selfcond import Capacity, Condition, SelfcondError
from selfcond.conditions.bank import Bank
from selfcond.conditions.fit import Fit
from selfcond.model.skeleton import Skeleton
from selfcond.vllm.admission import Admitted
from selfcond.vllm.ledger import Ledger, Ticket
from selfcond.vllm.rows import Rows
from selfcond.vllm.settings import Settings, experts_folder
from selfcond.vllm.support import check_version
from tests.models import tiny_model

SITE = "transformer.h.0.mlp.c_fc"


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
        experts_folder() if name == "EXPERTS" else Settings.from_environment("")


@pytest.mark.parametrize(("family", "part"), [("gpt2", "base_model"), ("llama", None), ("mixtral", None)])
def test_a_skeleton_has_the_identity_of_the_loaded_model(tmp_path, family, part):
    model = tiny_model(family)
    (getattr(model, part) if part else model).save_pretrained(tmp_path, max_shard_size="40KB")
    skeleton = Skeleton(str(tmp_path), list(map(str, tmp_path.glob("*.safetensors"))))
    found, wanted = Fit(skeleton.model), Fit(model)
    assert (found.identity.shapes, found.identity.signs) == (wanted.identity.shapes, wanted.identity.signs)
    assert found.forcible == wanted.forcible
    if family == "mixtral":
        assert skeleton.stored_name("model.layers.1.mlp") == "model.layers.1.block_sparse_moe"


def test_a_worker_that_follows_the_ledger_never_moves_its_tables(pretend_gpu):
    rng, slots, units = random.Random(0), 12, 1024
    sizes = [rng.choice([3, 100, 128, 128]) for _ in range(30)]
    known = {
        str(i): Condition.from_entries([SITE] * size, range(size), [0] * size, [i] * size)
        for i, size in enumerate(sizes)
    }
    bank, ledger = Bank(tiny_model(), slots, Capacity(units, None)), Ledger(slots, units)
    rows, tables, running, waits = Rows(bank, slots), bank.on(torch.device("cuda")), {}, 0
    number = [site.name for site in bank.sites].index(SITE)
    for _ in range(60):
        running = {row: digest for row, digest in running.items() if rng.random() < 0.7}
        new = {}
        for row in set(range(slots)) - set(running):
            digest = rng.choice(list(known))
            fits = sum(len(known[one]) for one in {*running.values(), digest}) <= units
            assert ledger.hold(Admitted(known[digest], digest), running.values) == fits
            waits += not fits
            if fits:
                running[row], new[row] = digest, Ticket(digest, 0, 9)
        rows.apply(ledger.take_changes())
        rows.seat(new)
        assert bank.on(torch.device("cuda")) is tables
        spans, shift, ones = tables.spans.cpu(), tables.shift.cpu(), np.ones(len(running), int)
        for slot, digest in zip(
            rows.slots(list(running), ones, ones, len(ones)), running.values(), strict=True
        ):
            assert shift[slice(*spans[number, slot])].tolist() == known[digest].shift.tolist()
    assert waits


def test_only_the_tokens_in_a_rows_range_get_its_slot():
    rows, ledger = Rows(Bank(tiny_model(), 3), 3), Ledger(3, 9)
    ledger.hold(Admitted(Condition.from_entries([SITE], [0], [0], [1]), "a"), list)
    rows.apply(ledger.take_changes())
    rows.seat({0: Ticket("a", 0, 99), 1: Ticket("a", 0, 99), 2: Ticket("a", 5, 7)})
    rows.seat({1: None})
    slots = rows.slots(np.array([2, 1, 0]), np.array([4, 0, 20]), np.array([4, 2, 1]), 8)
    assert slots.tolist() == [-1, 0, 0, -1, -1, -1, 0, -1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vllm-options", "{}"], "give --engine vllm"),
        (["--engine", "vllm", "--vllm-options", "[]"], "no JSON object"),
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
