"""A set of concepts in one run, against each of them alone."""

import json

import numpy as np
import pytest
import torch

import selfcond
from selfcond import Concept, SelfcondWarning
from selfcond.experts import ranking
from selfcond.experts.finding import find_all_experts
from selfcond.experts.ranking import Labelled, Ranker, score_blocks
from selfcond.responses.blocks import BLOCK
from selfcond.responses.recorder import Recorder
from selfcond.store.lookup import StoredResponses
from selfcond.store.shard import Origin, Shard, write_shard
from selfcond_kernels import scoring
from tests.models import tiny_model

POOL = [
    f"{who} {what}."
    for who in ("A cat", "We", "Rain", "My bus", "Oh")
    for what in ["ate", "ran", "fell", "is", "naps"]
]


def draw_concepts(count, size):
    """Each repeats its first positive."""
    random = np.random.default_rng(0)
    sampled = [random.choice(POOL, size, replace=False).tolist() for _ in range(count)]
    return [Concept(f"c{i}", [own[0], *own[:4]], own[4:]) for i, own in enumerate(sampled)]


@pytest.fixture
def computed(monkeypatch):
    """The sentences that go through the model, but for the store's sample."""
    sentences, batches = [], Recorder.batches
    monkeypatch.setattr(
        Recorder, "batches", lambda self, own, place: sentences.extend(own) or batches(self, own, place)
    )
    return sentences


@pytest.fixture
def shared_sorts(monkeypatch):
    """What the cost model has answered."""
    answers, shares = [], scoring.Concepts.shares
    monkeypatch.setattr(
        scoring.Concepts, "shares", lambda *args: answers.append(shares(*args)) or answers[-1]
    )
    return answers


@pytest.mark.parametrize("top", [None, 7])
@pytest.mark.parametrize(("count", "size", "shares"), [(32, 25, True), (3, 8, False)])
def test_each_table_equals_the_one_it_gets_alone(
    count, size, shares, top, tokenizer, tmp_path, shared_sorts, monkeypatch
):
    monkeypatch.setattr(ranking, "SCORES_PER_BLOCK", 64 * count)  # several blocks
    model, concepts = tiny_model(), draw_concepts(count, size)
    found = list(find_all_experts(model, tokenizer, concepts, store=tmp_path, top=top))
    assert set(shared_sorts) == {shares}
    assert [experts.concept for experts in found] == [concept.name for concept in concepts]
    for experts, concept in list(zip(found, concepts, strict=True))[:: 1 + count // 8]:
        alone = selfcond.find_experts(model, tokenizer, concept, store=tmp_path)
        assert experts.table.equals(alone.table.slice(0, top))


def test_a_sentence_is_computed_once_and_a_new_concept_adds_only_its_own(tokenizer, tmp_path, computed):
    model, concepts = tiny_model(), draw_concepts(5, 12)
    distinct = len({sentence for concept in concepts for sentence in concept.sentences})
    list(find_all_experts(model, tokenizer, concepts))
    assert len(computed) == distinct
    before = list(find_all_experts(model, tokenizer, concepts, store=tmp_path))
    assert len(computed) == 2 * distinct
    new = Concept("new", ["A dog barks.", "Dogs run."], concepts[0].negatives)
    _, *after = find_all_experts(model, tokenizer, [new, *concepts], store=tmp_path)
    assert len(computed) == 2 * distinct + 2
    assert all(a.table.equals(b.table) for a, b in zip(after, before, strict=True))


def test_a_sentence_that_overflows_spoils_only_the_concepts_that_hold_it(tokenizer, monkeypatch):
    batches = Recorder.batches

    def overflow(self, sentences, place):
        for rows, responses in batches(self, sentences, place):
            responses[torch.tensor([len(sentences[row].ids) > 20 for row in rows]), :3] = torch.inf
            yield rows, responses

    monkeypatch.setattr(Recorder, "batches", overflow)
    concepts = [Concept("spoiled", ["The one long sentence of them all."], POOL), *draw_concepts(31, 25)]
    with pytest.warns(SelfcondWarning, match="3 of .* to spoiled"):
        found = list(find_all_experts(tiny_model(), tokenizer, concepts))
    assert [experts.non_finite for experts in found] == [3] + [0] * 31


def test_the_command_reports_bad_concepts_and_saves_the_rest(cli, tiny_folder, tmp_path):
    folder, good = tmp_path / "set", draw_concepts(3, 12)
    folder.mkdir()
    for concept in [*good, Concept("long", ["far too long " * 40], POOL)]:
        sentences = {"positive": concept.positives, "negative": concept.negatives}
        (folder / f"{concept.name}.json").write_text(
            json.dumps({"concept": concept.name, "sentences": sentences})
        )
    (folder / "cut.json").write_text('{"concept": "cut", "sente')
    status, out, err = cli("experts", folder, "--model", tiny_folder, "--out", tmp_path / "all", "--top", 20)
    assert status != 0
    assert "cut.json" in err and "skipping long" in err and "2 of 5 concepts failed" in err
    assert sorted(path.stem for path in (tmp_path / "all").iterdir()) == ["c0", "c1", "c2"]
    assert all(concept.name in out for concept in good)
    alone = tmp_path / "alone.parquet"
    assert cli("experts", folder / "c1.json", "--model", tiny_folder, "--out", alone, "--top", 20)[0] == 0
    assert selfcond.load_experts(tmp_path / "all" / "c1.parquet").table.equals(
        selfcond.load_experts(alone).table
    )


@pytest.mark.parametrize("backend", ["automatic", "numba"])
def test_some_rows_of_several_shards_are_scored_a_block_at_a_time(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    if backend == "numba":  # through a copy, as without the extension
        monkeypatch.setattr(scoring, "default_backend", lambda device: backend)
    values, digests = torch.randn(30, 2 * BLOCK + 5).bfloat16(), [bytes([i]) * 16 for i in range(30)]
    paths = [
        write_shard(tmp_path, digests[a:b], [values[a:b]], Origin()) for a, b in [(0, 10), (10, 12), (12, 30)]
    ]
    wanted = np.array([29, 3, 12, 9, 20, 0])  # none from the second shard
    responses = StoredResponses(
        map(Shard, paths), [digests[i] for i in wanted], values.shape[1], values.dtype
    )
    concepts = [Labelled(np.array(own), np.arange(4) < 2) for own in ([0, 1, 2, 3], [5, 5, 4, 0])]
    reads, block = [], Shard.block
    monkeypatch.setattr(Shard, "block", lambda self, index: reads.append(index) or block(self, index))
    firsts, scores = zip(
        *score_blocks(responses, concepts, torch.device("cpu"), range(BLOCK, values.shape[1])), strict=True
    )
    assert list(firsts) == np.cumsum([BLOCK, *(part.shape[-1] for part in scores[:-1])]).tolist()
    assert sorted(reads) == [1, 1, 2, 2]
    for own, concept in zip(torch.cat(scores, -1), concepts, strict=True):
        expected = scoring.score_units(
            values[wanted[concept.sentences], BLOCK:], torch.from_numpy(concept.labels)
        )
        assert torch.equal(own, expected)


@pytest.mark.parametrize(("top", "in_memory"), [(None, True), (None, False), (60, False), (5, True)])
def test_a_ranker_sorts_by_ap_then_unit_wherever_it_keeps_the_scores(top, in_memory, tmp_path, monkeypatch):
    scores = (
        torch.randint(1, 9, (3, len(scoring.COLUMNS), 100), generator=torch.Generator().manual_seed(0)) / 8
    )
    scores[1, :, 2:] = torch.nan
    files, memmap = [], np.memmap
    monkeypatch.setattr(
        np, "memmap", lambda *args, **kwargs: files.append(args[0]) or memmap(*args, **kwargs)
    )
    if not in_memory:
        monkeypatch.setattr(ranking, "SCORES_IN_MEMORY", 0)
    monkeypatch.setattr(ranking, "SCORES_PER_BURST", 150)  # one burst, and blocks left waiting
    ranker = Ranker(3, 100, top, tmp_path)
    for first in (64, 0, 96, 32):
        ranker.add(first, scores[:, :, first : first + 32])
    for own, ranked in zip(scores.numpy(), ranker.rankings(), strict=True):
        finite = np.flatnonzero(~np.isnan(own[0]))
        expected = finite[np.argsort(-own[0, finite], kind="stable")][:top]
        assert (ranked.units.tolist(), ranked.non_finite) == (expected.tolist(), 100 - len(finite))
        assert np.array_equal(ranked.scores, own[:, expected])
    assert len(files) == (not in_memory)
    assert not list(tmp_path.iterdir())
