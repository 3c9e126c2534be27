import copy
import errno
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path

import filelock
import numpy as np
import pyarrow as pa
import pytest
import torch
import xxhash

import selfcond
from selfcond import Concept, SelfcondError, SelfcondWarning, Store
from selfcond.experts.ranking import Ranker
from selfcond.responses.blocks import BLOCK, stream_blocks
from selfcond.responses.recorder import Recorder
from selfcond.responses.sentences import Sentence
from selfcond.store import shard as shard_module
from selfcond.store.lookup import StoredResponses
from selfcond.store.shard import HAS_KERNEL, DamagedShard, Origin, Shard
from tests.models import PETS, plain_hooks, tiny_model, tiny_tokenizer

OTHER = Concept("other", ["A dog barks.", "Dogs run."], PETS.negatives)


@pytest.fixture
def computed(monkeypatch):
    """The sentences that go through the model, but for the sample that tests the store."""
    sentences, batches = [], Recorder.batches

    def note(self, own, place):
        for rows, responses in batches(self, own, place):
            sentences.extend(own[row] for row in rows)
            yield rows, responses

    monkeypatch.setattr(Recorder, "batches", note)
    return sentences


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("selfcond.responses.recorder.BATCH_BYTES", 1)
    monkeypatch.setattr("selfcond.store.shard.SHARD_BYTES", 8000)


def shards(root):
    return sorted(root.glob("*/*.arrow"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_stored_responses_give_the_same_table_in_their_own_dtype(dtype, tokenizer, tmp_path, device):
    model = tiny_model("llama", intermediate_size=4500).to(device, dtype)  # three blocks of units
    expected = selfcond.find_experts(model, tokenizer, PETS).table
    for _ in range(2):
        assert selfcond.find_experts(model, tokenizer, PETS, store=tmp_path).table.equals(expected)
    file = pa.ipc.open_file(shards(tmp_path)[0])
    assert file.num_record_batches == 3
    assert file.schema.field("responses").type.value_type.byte_width == dtype.itemsize


@pytest.mark.parametrize("held_bytes", [0, 1 << 30])
def test_responses_that_leave_the_device_give_the_same_table(
    held_bytes, tokenizer, tmp_path, device, small_shards, monkeypatch
):
    model = tiny_model("llama", intermediate_size=4500).to(device, torch.bfloat16)
    expected = selfcond.find_experts(model, tokenizer, PETS).table
    monkeypatch.setattr("selfcond.store.source.free_memory", lambda on=None: (not on) << 30)
    monkeypatch.setattr("selfcond.store.source.HELD_BYTES", held_bytes)
    for store in None, tmp_path, tmp_path:
        assert selfcond.find_experts(model, tokenizer, PETS, store=store).table.equals(expected)


def test_a_sentence_is_computed_once_whichever_concept_uses_it(tokenizer, tmp_path, computed, small_shards):
    model = tiny_model()
    expected = selfcond.find_experts(model, tokenizer, OTHER).table
    computed.clear()
    selfcond.find_experts(model, tokenizer, PETS, store=tmp_path)
    assert selfcond.find_experts(copy.deepcopy(model), tokenizer, OTHER, store=tmp_path).table.equals(
        expected
    )
    assert len(computed) == len(PETS.sentences) + len(OTHER.positives)


def test_an_interrupted_run_resumes(tokenizer, tmp_path, computed, small_shards, monkeypatch):
    model, record = tiny_model(), Recorder._record

    def stop_at_six(self, *batch):
        if len(computed) == 6:
            raise KeyboardInterrupt
        return record(self, *batch)

    with monkeypatch.context() as context, pytest.raises(KeyboardInterrupt):
        context.setattr(Recorder, "_record", stop_at_six)
        selfcond.find_experts(model, tokenizer, PETS, store=tmp_path)
    resumed = selfcond.find_experts(model, tokenizer, PETS, store=tmp_path)
    assert len(computed) == len(PETS.sentences)
    assert resumed.table.equals(selfcond.find_experts(model, tokenizer, PETS).table)


def one_weight(model):
    model.transformer.h[1].attn.c_proj.weight.data[5, 7] += 0.5
    return {}


CHANGES = {
    "one weight": one_weight,
    "dtype": lambda model: model.bfloat16() and {},
    "config": lambda model: {"model": tiny_model(activation_function="relu")},
    "tokenizer": lambda model: {"tokenizer": tiny_tokenizer("<s> $A")},
    "sites": lambda model: {"sites": "*.mlp.*"},
    "pool": lambda model: {"pool": "mean"},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_never_reads_the_old_responses(change, tokenizer, tmp_path):
    model = tiny_model()
    old = selfcond.find_experts(model, tokenizer, PETS, store=tmp_path).table
    settings = {"model": model, "tokenizer": tokenizer, "concept": PETS} | CHANGES[change](model)
    new = selfcond.find_experts(**settings, store=tmp_path).table
    assert new.equals(selfcond.find_experts(**settings).table)
    assert not new.equals(old)


def test_switching_an_adapter_off_changes_the_key(tokenizer, tmp_path):
    peft = pytest.importorskip("peft")
    base = tiny_model("llama")
    plain = selfcond.find_experts(base, tokenizer, PETS).table
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), config)
    assert not selfcond.find_experts(model, tokenizer, PETS, store=tmp_path).table.equals(plain)
    with model.disable_adapter():
        assert selfcond.find_experts(model, tokenizer, PETS, store=tmp_path).table.equals(plain)


@pytest.mark.parametrize("steer", [selfcond.conditioned, plain_hooks])
def test_a_steered_model_neither_reads_nor_writes(steer, tokenizer, tmp_path, foreign_hooks):
    model = tiny_model()
    plain = selfcond.find_experts(model, tokenizer, PETS, store=tmp_path)
    before = shards(tmp_path)
    with steer(model, plain.top(1)), pytest.warns(SelfcondWarning, match="store is not used"):
        assert not selfcond.find_experts(model, tokenizer, PETS, store=tmp_path).table.equals(plain.table)
        selfcond.find_experts(model, tokenizer, OTHER, store=tmp_path)
    assert shards(tmp_path) == before


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 0x10]) + data[place + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "a bit of a response": lambda data: flip(data, len(data) // 2),
    "a bit of a digest": lambda data: flip(data, data.rindex(b'"sentences"') + 20),
    "a bit of the width": lambda data: data.replace(b'"units": 576', b'"units": 574'),
    "zeroed": lambda data: data[:2000] + bytes(2000) + data[4000:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_alone_is_computed_again(damage, tokenizer, tmp_path, computed, small_shards):
    model = tiny_model()
    expected = selfcond.find_experts(model, tokenizer, PETS, store=tmp_path).table
    path = max(shards(tmp_path), key=lambda path: path.stat().st_size)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    (path.parent / "manifest.json").write_text("{")
    computed.clear()
    with pytest.warns(SelfcondWarning, match="damaged"):
        assert selfcond.find_experts(model, tokenizer, PETS, store=tmp_path).table.equals(expected)
    assert len(computed) == 4


def through_shards(device, folder, monkeypatch):
    """Batches on `device` are written, come back as they were, and are refused once a bit has changed."""
    monkeypatch.setattr(shard_module, "TAIL_BYTES", 1 << 20)
    monkeypatch.setattr("selfcond.store.shard.PINNED_BYTES", 300_000)
    monkeypatch.setattr("selfcond.responses.blocks.JOINED_BYTES", 2 << 20)
    values = torch.randn(40, 19 * BLOCK + 5).bfloat16()
    sentences = [Sentence(np.array([i]), 0) for i in range(len(values))]
    batches = [(rows, values[rows].to(device)) for rows in np.split(np.arange(len(values)), [3, 20, 21])]
    with shard_module.write_shards(folder, Origin(), sentences, batches, device):
        pass
    paths = sorted(folder.glob("*.arrow"))
    assert len(paths) > 1 or device.type == "cpu"

    def read(wanted):
        digests = [sentence.digest for sentence in sentences[wanted]]
        stored = StoredResponses(map(Shard, paths), digests, values.shape[1], values.dtype)
        found = torch.zeros_like(values[wanted], device=device)
        for first, block in stream_blocks(stored, device):
            found[:, first : first + block.shape[1]] = block
        return found.cpu()[stored.rows]

    for wanted in slice(None), slice(1, None, 3):
        assert torch.equal(read(wanted), values[wanted])
    paths[0].write_bytes(flip(paths[0].read_bytes(), paths[0].stat().st_size // 3))
    with pytest.raises(DamagedShard):
        read(slice(None))


@pytest.mark.parametrize("has_kernel", sorted({False, HAS_KERNEL}))
def test_responses_come_back_from_their_shards(has_kernel, device, tmp_path, monkeypatch):
    monkeypatch.setattr("selfcond.store.shard.HAS_KERNEL", has_kernel)
    through_shards(device, tmp_path, monkeypatch)


def test_the_kernel_copies_and_gives_the_librarys_checksums():
    kernel, random = pytest.importorskip("selfcond_kernels._checksum"), np.random.default_rng(0)
    sizes = [*range(241, 2200), 1 << 20]
    sources = [random.integers(256, size=size + 1, dtype=np.uint8)[1:] for size in sizes]
    targets = [np.zeros(size, np.uint8) for size in sizes]
    seeds = [0, *random.integers(2**64, size=len(sizes) - 1, dtype=np.uint64).tolist()]
    assert kernel.copy_hashed(sources, targets, seeds) == list(map(xxhash.xxh3_64_intdigest, sources, seeds))
    assert all(map(np.array_equal, sources, targets))
    with pytest.raises(ValueError, match="one size"):
        kernel.copy_hashed(sources[1:2], targets[:1], [0])


def test_too_little_disk_is_refused_before_the_work(tokenizer, tmp_path, computed, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    with pytest.raises(SelfcondError, match="not enough disk space"):
        selfcond.find_experts(tiny_model(), tokenizer, PETS, store=tmp_path)
    assert not computed


def test_a_disk_that_fills_leaves_no_part_of_a_file(tokenizer, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr("selfcond.store.shard._checksum", full)
    with pytest.raises(SelfcondError, match="No space left"):
        selfcond.find_experts(tiny_model(), tokenizer, PETS, store=tmp_path)
    assert [path.name for path in tmp_path.glob("*/*")] == ["manifest.json"]


def test_the_cap_evicts_what_was_used_least_recently(tokenizer, tmp_path, computed):
    store, models = Store(tmp_path, limit=70_000), [tiny_model(seed=seed) for seed in range(3)]
    for i in (0, 1, 0, 2):
        selfcond.find_experts(models[i], tokenizer, PETS, store=store)
    assert sum(path.stat().st_size for path in shards(tmp_path)) <= store.limit
    computed.clear()
    selfcond.find_experts(models[0], tokenizer, PETS, store=store)
    assert not computed
    with pytest.raises(SelfcondError, match="past the store's cap"):
        selfcond.find_experts(models[1], tokenizer, PETS, store=Store(tmp_path, limit=1000))


def test_fresh_responses_are_scored_from_memory_while_their_shard_is_written(
    tokenizer, tmp_path, monkeypatch
):
    model, scored, write = tiny_model(), threading.Event(), shard_module.write_shard
    expected = selfcond.find_experts(model, tokenizer, PETS).table
    monkeypatch.setattr(shard_module, "write_shard", lambda *shard: scored.wait(60) and write(*shard))
    monkeypatch.setattr(Ranker, "add", lambda *block, add=Ranker.add: add(*block) or scored.set())
    monkeypatch.delattr(Shard, "block")
    assert selfcond.find_experts(model, tokenizer, PETS, store=tmp_path).table.equals(expected)
    assert len(shards(tmp_path)) == 1


def test_a_slow_disk_holds_the_model_back(tokenizer, tmp_path, computed, small_shards, monkeypatch):
    model, ahead, write = tiny_model(), [], shard_module.write_shard
    monkeypatch.setattr(shard_module, "SHARD_BYTES", 1)
    monkeypatch.setattr("selfcond.store.source.HELD_BYTES", 0)

    def slowly(*shard):
        time.sleep(0.02)
        ahead.append(len(computed) - len(ahead))
        write(*shard)

    monkeypatch.setattr(shard_module, "write_shard", slowly)
    found = selfcond.find_experts(model, tokenizer, PETS, store=tmp_path)
    assert len(ahead) == len(PETS.sentences) and max(ahead) <= 2
    assert found.table.equals(selfcond.find_experts(model, tokenizer, PETS).table)


@pytest.mark.parametrize(
    ("room", "stored"), [(True, None), (False, None), (True, 0), (False, 0), (True, 2), (True, 6)]
)
def test_a_gpu_keeps_the_responses_that_fit(room, stored, pretend_gpu, tokenizer, tmp_path, monkeypatch):
    """`stored` sentences of each class are in the store already; with None there is no store."""
    model = tiny_model("llama", hidden_size=8, num_hidden_layers=1, num_key_value_heads=1, head_dim=2)
    settings = {"sites": "*.v_proj", "pool": "mean"}
    expected = selfcond.find_experts(model, tokenizer, PETS, **settings).table
    if stored:  # by the CPU, whose key is the same
        part = Concept("part", PETS.positives[:stored], PETS.negatives[:stored])
        selfcond.find_experts(model, tokenizer, part, store=tmp_path, **settings)
    monkeypatch.setattr("selfcond.store.source.free_memory", lambda on=None: (room or not on) << 30)
    model.to("cuda")
    with pretend_gpu.watch() as seen:
        found = selfcond.find_experts(
            model, tokenizer, PETS, store=None if stored is None else tmp_path, **settings
        ).table
    assert found["unit"].equals(expected["unit"])
    assert found["on_mean"].to_numpy() == pytest.approx(expected["on_mean"].to_numpy(), abs=1e-5)
    assert bool(seen.launches.within("stream_blocks")) == (not room or bool(stored))
    if stored is None and room:
        assert not seen.syncs.within("_compute") and not seen.syncs.within("_finish_behind")
    elif stored is not None:
        assert len(seen.syncs.within("response_key")) == 1  # for the checksums; no weight comes to the host
        assert sum(len(Shard(path).digests) for path in shards(tmp_path)) == len(PETS.sentences)


@contextmanager
def read_only(root):
    """Root may write anywhere, so it acts as another user."""
    paths, user = [root, *root.rglob("*")], os.geteuid()
    for path in paths:
        path.chmod(0o555)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        for path in paths:
            path.chmod(0o755)


def test_a_read_only_store_serves_what_it_holds(tokenizer, monkeypatch):
    model = tiny_model()
    monkeypatch.setattr("selfcond.experts.ranking.SCORES_IN_MEMORY", 0)  # these need a temporary file
    with tempfile.TemporaryDirectory() as root:  # which any user can reach
        expected = selfcond.find_experts(model, tokenizer, PETS, store=root).table
        shards(Path(root))[0].with_name("damaged.arrow").touch()
        with read_only(Path(root)), pytest.warns(SelfcondWarning, match="damaged"):
            assert selfcond.find_experts(model, tokenizer, PETS, store=root).table.equals(expected)
            with pytest.raises(SelfcondError, match=r"cannot write .*Permission denied"):
                selfcond.find_experts(model, tokenizer, OTHER, store=root)


def test_a_run_says_that_it_waits_and_a_full_one_does_not_wait(tokenizer, tmp_path, monkeypatch):
    model, messages = tiny_model(), []
    selfcond.find_experts(model, tokenizer, PETS, store=tmp_path)
    other = filelock.FileLock(Store(tmp_path).entries()[0].folder.with_suffix(".lock"))
    monkeypatch.setattr("selfcond.store.folder.QUIET_SECONDS", 0)
    monkeypatch.setattr("warnings.warn", lambda text, *_, **__: messages.append(text) or other.release())
    with other:
        selfcond.find_experts(model, tokenizer, PETS, store=tmp_path)
        assert not messages
        selfcond.find_experts(model, tokenizer, OTHER, store=tmp_path)
    assert len(messages) == 1 and "waiting for another run" in messages[0]


def find_with(barrier, root, out):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    barrier.wait(120)
    selfcond.find_experts(model, tokenizer, PETS, store=root).save(out)


def test_two_processes_share_one_store(tokenizer, tmp_path):
    context = multiprocessing.get_context("spawn")
    barrier, outs = context.Barrier(2), [tmp_path / f"{i}.parquet" for i in range(2)]
    workers = [context.Process(target=find_with, args=(barrier, tmp_path / "store", out)) for out in outs]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(180)
    first, second = (selfcond.load_experts(out).table for out in outs)
    assert first.equals(second)
    assert sum(len(pa.ipc.open_file(path).get_batch(0)) for path in shards(tmp_path / "store")) == 13


def test_responses_that_do_not_fit_in_memory_are_refused_with_both_sizes(tokenizer, monkeypatch):
    monkeypatch.setattr("selfcond.store.source.free_memory", lambda on=None: 10)
    with pytest.raises(SelfcondError, match=r"take .*B and 10 B of memory is free; .*--store"):
        selfcond.find_experts(tiny_model(), tokenizer, PETS)
