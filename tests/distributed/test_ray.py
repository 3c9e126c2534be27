"""`selfcond experts --ray` on a real cluster of two workers."""

import subprocess
import sys

import psutil
import pyarrow as pa
import pytest

import selfcond
from selfcond import Concept, SelfcondError, SelfcondWarning
from tests.models import PETS, tiny_model
from tests.ray_cluster import local_cluster

POOL = "mean"  # under max, sentences that begin alike tie, and in so small a model rounding splits the ties
CONCEPTS = [PETS, Concept("dogs", ["A dog barks.", "Dogs run far", "Good dog"], PETS.negatives[:5])]


@pytest.fixture(scope="module")
def address():
    with local_cluster() as address:
        yield address


@pytest.fixture(scope="module")
def wide(tmp_path_factory, tokenizer):
    """(folder, the tables of one process) for a model with three blocks of units."""
    folder, model = tmp_path_factory.mktemp("wide"), tiny_model("llama", intermediate_size=4500)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, [selfcond.find_experts(model, tokenizer, concept, pool=POOL) for concept in CONCEPTS]


def assert_same(found, expected):
    """Equal but for rounding, which differs with the batch and may swap two nearly equal responses."""
    found, expected = (t.sort_by([("layer", "ascending"), ("unit", "ascending")]) for t in (found, expected))
    assert found.select(["layer", "unit"]).equals(expected.select(["layer", "unit"]))
    assert (found["ap"].to_numpy() != expected["ap"].to_numpy()).mean() < 0.001
    assert found["on_mean"].to_numpy() == pytest.approx(expected["on_mean"].to_numpy(), abs=1e-4)


def test_the_command_gives_the_tables_of_one_process(address, wide, tmp_path):
    folder, expected = wide
    for concept in [*CONCEPTS, Concept("long", ["cat " * 100], ["sun"])]:
        rows = zip(concept.sentences, concept.labels, strict=True)
        (tmp_path / f"{concept.name}.csv").write_text(
            "text,label\n" + "".join(f'"{t}",{y}\n' for t, y in rows)
        )
    command = [
        sys.executable,
        "-m",
        "selfcond",
        "experts",
        *sorted(tmp_path.glob("*.csv")),
        "--model",
        folder,
    ]
    command += ["--ray", address, "--ray-workers", "2", "--store", "store", "--out", "out", "--top", "50"]
    command += ["--pool", POOL]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 1 and "skipping long: the sentence" in done.stderr, done.stderr
    for experts in expected:
        found = selfcond.load_experts(tmp_path / "out" / f"{experts.concept}.parquet")
        assert_same(found.table, experts.table.slice(0, 50))
        assert (found.ranked, found.identity.signs) == (len(experts), experts.identity.signs)


def test_a_killed_worker_and_a_damaged_shard_lose_nothing(address, wide, tmp_path, monkeypatch):
    from selfcond.distributed.finding import find_experts_on_ray
    from selfcond.distributed.pool import WorkerPool

    (folder, expected), give, given = wide, WorkerPool._give, []
    model, tokenizer = selfcond.load_model(str(folder), device="cpu")
    selfcond.find_experts(model, tokenizer, Concept("few", ["cat"], ["sun"]), store=tmp_path, pool=POOL)
    (damaged,) = tmp_path.glob("*/*.arrow")
    data = damaged.read_bytes()
    damaged.write_bytes(data[:5000] + bytes(100) + data[5100:])

    def kill_on_third_task(self, actor, task, number):
        given.append(task[0])
        if task[0] == "compute" and given.count("compute") == 3:
            import ray

            pid = ray.get(actor.__ray_call__.remote(lambda worker: __import__("os").getpid()))
            psutil.Process(pid).suspend()  # so that it dies holding the task
            give(self, actor, task, number)
            psutil.Process(pid).kill()
        else:
            give(self, actor, task, number)

    monkeypatch.setattr(WorkerPool, "_give", kill_on_third_task)
    with pytest.warns(SelfcondWarning) as caught:
        found = list(
            find_experts_on_ray(address, str(folder), CONCEPTS, store=tmp_path, workers=2, pool=POOL)
        )
    assert [any(cause in str(w.message) for w in caught) for cause in ("worker died", "damaged")] == [
        True
    ] * 2
    for ours, alone in zip(found, expected, strict=True):
        assert_same(ours.table, alone.table)
    assert sum(len(pa.ipc.open_file(path).get_batch(0)) for path in tmp_path.glob("*/*.arrow")) == 16


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"store": None}, "through a store"),
        ({"workers": 3}, "room for 2"),
        ({"gpus_per_worker": 2}, "room for 0"),
    ],
)
def test_what_cannot_run_is_refused(settings, cause, address, tmp_path):
    from selfcond.distributed.finding import find_experts_on_ray

    with pytest.raises(SelfcondError, match=cause):
        find_experts_on_ray(address, "unused", CONCEPTS, **{"store": tmp_path} | settings)
