"""Files that earlier releases wrote must open for ever."""

import json
import shutil
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import selfcond
from selfcond import Concept, SelfcondWarning, Store
from selfcond.experts.contrast import find_contrast
from selfcond.responses.recorder import Recorder
from selfcond.store import source
from tests.models import plain_greedy

RELEASED = Path(__file__).parent / "released" / "e88a884"
with warnings.catch_warnings(action="ignore"):  # that it is small
    PETS = selfcond.load_concept(RELEASED / "pets.json")


def load(name):
    return selfcond.load_model(str(RELEASED / name), device="cpu")


def assert_same(found, expected):
    found, expected = (
        experts.table.sort_by([("layer", "ascending"), ("unit", "ascending")])
        for experts in (found, expected)
    )
    assert found.select(["layer", "unit"]).equals(expected.select(["layer", "unit"]))
    for name in ("on_mean", "on_p50", "on_p90", "off_mean"):  # AP moves where rounding splits a tie
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4)


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(RELEASED / "store", tmp_path / "store")


def test_the_store_is_used_and_its_key_is_computed_once(store, monkeypatch):
    model, tokenizer = load("llama")
    expected = selfcond.load_experts(RELEASED / "llama-experts.parquet")
    before = {path: path.read_bytes() for path in store.glob("*/*")}
    monkeypatch.delattr(Recorder, "batches")
    for _ in range(2):
        assert selfcond.find_experts(model, tokenizer, PETS, store=store).table.equals(expected.table)
        monkeypatch.setattr(source, "v1_key", None)
    assert {path: path.read_bytes() for path in store.glob("*/*")} == before
    assert [(entry.model, entry.units) for entry in Store(store).contents()] == [("llama", 448)]


def test_only_new_sentences_are_added_to_it(store):
    model, tokenizer = load("llama")
    dogs = Concept("dogs", ["A dog barks.", "Dogs run."], PETS.negatives)
    with mock.patch.object(Recorder, "batches", autospec=True, side_effect=Recorder.batches) as batches:
        found = selfcond.find_experts(model, tokenizer, dogs, store=store)
    assert [len(call.args[1]) for call in batches.call_args_list] == [2]
    assert_same(found, selfcond.find_experts(model, tokenizer, dogs))


def test_other_weights_do_not_find_it_and_other_settings_do_not_look(store, monkeypatch):
    model, tokenizer = load("llama")
    selfcond.find_experts(model, tokenizer, PETS, store=store)
    model.lm_head.weight.data[3, 4] += 1  # no response shows this
    selfcond.find_experts(model, tokenizer, PETS, store=store)
    monkeypatch.setattr(source, "v1_key", None)
    selfcond.find_experts(model, tokenizer, PETS, store=store, pool="mean")
    assert len(list(store.glob("*/*.arrow"))) == 3


def test_a_store_that_other_code_wrote_is_passed_over_and_kept(store):
    model, tokenizer = load("llama")
    with mock.patch("torch.nn.functional.silu", torch.nn.functional.relu):  # as if silu were the poison
        expected = selfcond.find_experts(model, tokenizer, PETS)
        with pytest.warns(SelfcondWarning, match="not what this model gives"):
            assert_same(selfcond.find_experts(model, tokenizer, PETS, store=store), expected)
        assert_same(selfcond.find_experts(model, tokenizer, PETS, store=store), expected)
    assert len(list(store.glob("*/*.arrow"))) == 2


@pytest.mark.parametrize("file", ["llama-experts.parquet", "llama-experts.csv", "mixtral-experts.parquet"])
def test_a_table_gives_the_recorded_text_at_its_tuned_k(file):
    name = file.partition("-")[0]
    experts = selfcond.load_experts(RELEASED / file)
    assert (experts.concept, experts.is_complete, experts.tuned_k()) == ("pets", True, 12)
    condition = experts.top(experts.tuned_k())
    texts = selfcond.generate(*load(name), ["Once"], condition, temperature=0, max_new_tokens=10)
    assert texts == [json.loads((RELEASED / "greedy-at-k12.json").read_text())[name]]


def test_the_condition_is_the_one_that_was_saved():
    model, tokenizer = load("llama")
    condition = selfcond.load_condition(RELEASED / "llama-condition.parquet")
    again = selfcond.load_experts(RELEASED / "llama-experts.parquet").top(20, strength=0.5)
    assert condition.positions == "reply"
    for saved, made in zip(condition.by_site(), again.by_site(), strict=True):
        assert saved[0] == made[0] and np.allclose(saved[1:], made[1:])
    ids = tokenizer.encode("Once")
    expected = tokenizer.decode(plain_greedy(model, ids, 10, again, first_position=len(ids) - 1))
    assert selfcond.generate(model, tokenizer, ["Once"], condition, temperature=0, max_new_tokens=10) == [
        expected
    ]


SECOND = RELEASED.with_name("f581b33")


def test_the_second_releases_store_gives_its_table_and_its_means(tmp_path, monkeypatch):
    model, tokenizer = load("llama")
    with warnings.catch_warnings(action="ignore"):  # The concept is small.
        pets = selfcond.load_concept(SECOND / "pets.json")
    store = shutil.copytree(SECOND / "store", tmp_path / "store")
    before = {path: path.read_bytes() for path in store.glob("*/*.arrow")}
    expected, fresh = selfcond.load_experts(SECOND / "experts.parquet"), find_contrast(model, tokenizer, pets)
    assert_same(fresh.experts, expected)
    monkeypatch.delattr(Recorder, "batches")  # No sentence can be computed for the store now.
    stored = find_contrast(model, tokenizer, pets, store=store)
    assert stored.experts.table.equals(expected.table)
    np.testing.assert_allclose(stored.shift(1).table["shift"], fresh.shift(1).table["shift"], atol=1e-4)
    assert {path: path.read_bytes() for path in store.glob("*/*.arrow")} == before


@pytest.mark.parametrize("name", ["measured", "limited", "transport"])
def test_the_second_releases_conditions_keep_their_values_and_texts(name):
    condition, saved = (read(SECOND / f"{name}.parquet") for read in (selfcond.load_condition, pq.read_table))
    assert condition.table.to_pylist() == saved.to_pylist()
    facts = json.loads(saved.schema.metadata[b"selfcond"])
    for fact in "name", "positions", "forced_tokens", "skip_first", "measures":
        assert fact not in facts or getattr(condition, fact) == facts[fact]
    texts = selfcond.generate(*load("llama"), ["Once"], condition, temperature=0, max_new_tokens=10)
    assert texts == [json.loads((SECOND / "greedy.json").read_text())[name]]


def test_the_second_releases_condition_scores_with_the_experts_that_it_carries():
    condition = selfcond.load_condition(SECOND / "measured.parquet")
    experts, texts = selfcond.load_experts(SECOND / "experts.parquet"), ["A cat naps.", "It rained."]
    found, expected = (selfcond.score(*load("llama"), own, texts) for own in (condition, experts))
    np.testing.assert_allclose(found, expected, atol=1e-3)
