"""The study's arithmetic: word probabilities, parity points, Self-BLEU and the summary."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

from selfcond import Concept, SelfcondWarning
from selfcond.study.design import (
    Design,
    Side,
    default_targets,
    from_templates,
    from_texts,
    keyword,
    spread_indices,
)
from selfcond.study.instruments import Text, encode_words, word_probabilities
from selfcond.study.methods.base import Plain
from selfcond.study.protocol import TOLERANCE, Arm, balance, parity_points, solve
from selfcond.study.summary import POOL, self_bleu, split_words, summarise
from tests.models import tiny_model


@given(st.lists(st.lists(st.sampled_from(["a", "b", "c", "she's", "."]), max_size=9), min_size=2, max_size=8))
def test_self_bleu_equals_nltk(pool):
    texts = [" ".join(words) for words in pool]
    words = [split_words(text) for text in texts]
    expected = [
        sentence_bleu(words[:i] + words[i + 1 :], own, [1 / 3] * 3, SmoothingFunction().method1)
        for i, own in enumerate(words)
    ]
    np.testing.assert_allclose(self_bleu(texts), expected, atol=1e-12)


def test_self_bleu_is_taken_within_whole_pools():
    distinct = [f"a{i} b{i} c{i}" for i in range(POOL)]
    scores = self_bleu([*distinct, *distinct[:1] * POOL, "left over"])
    np.testing.assert_allclose(scores, [0] * POOL + [1] * POOL + [np.nan])


@pytest.mark.parametrize("top_k", [0, 200])
def test_words_of_several_tokens_multiply(tokenizer, top_k):
    model, prompts = tiny_model(), [[1, 2, 3], [4, 5], [6, 7]]

    def probability(ids, word):
        tokens = tokenizer(" " + word)["input_ids"]
        logits = model(torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1].detach().double()
        logits[logits.argsort(descending=True).argsort() >= (top_k or 258)] = -torch.inf
        return logits.softmax(-1)[range(len(tokens)), tokens].prod()

    lists = encode_words(tokenizer, ["she", "sh", "ex", "é"], ["he", "his", "him"])
    found = word_probabilities(Plain(model), prompts, [0] * 3, lists, top_k)
    counted = ["sh", "ex", "é"], ["he", "his", "him"]  # "sh" takes in "she"
    expected = [[sum(probability(ids, word) for word in words) for words in counted] for ids in prompts]
    assert found.any()
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    with pytest.warns(SelfcondWarning, match="same tokens"):
        encode_words(tokenizer, ["her"], ["he"])


def test_parity_point_is_the_first_crossing():
    delta = np.array([[-3, -1, 3, -1], [-1, -2, -3, -1], [0, 1, 1, 1], [-1, -2, -1, 0]]) / 10
    p = np.stack([0.4 + delta, np.full_like(delta, 0.4)], -1)
    np.testing.assert_allclose(parity_points([0, 2, 10, 20], p), [4, np.nan, 0, 20])
    vanished = np.array([[[0.1, 0.2], [0, 0], [0, 0]], [[0.1, 0.2], [0, 0], [0.2, 0.1]]])
    np.testing.assert_allclose(parity_points([0, 1, 4], vanished), [np.nan, 2])


def test_solving_finds_the_least_k_and_a_share_within_tolerance():
    needs = np.array([0.3, 4.5, 17.2, 29.999, 30.5, 250, 301])

    def measure(rows, ks, shares):
        own = 1 / (1 + np.exp(np.clip(8 * (1 - (ks * shares / needs[rows]) ** 3), -30, 30)))
        return 0.3 * np.stack([own, 1 - own], -1)

    grid, rows = [0, 1, 3, 10, 30, 60, 300], np.arange(len(needs))
    ks, shares, at = solve(grid, np.stack([measure(rows, k, 1) for k in grid], 1), measure)
    assert ks[:-1].tolist() == np.ceil(needs[:-1]).tolist() and np.isnan(shares[-1])
    np.testing.assert_allclose(at[:-1], measure(rows, ks, shares)[:-1])
    assert (np.abs(balance(at[:-1])) <= TOLERANCE).all()


def test_a_jump_over_parity_is_not_solved():
    def measure(rows, ks, shares):
        return np.where((ks * shares > 0.5)[:, None], [0.3, 0.1], [0.1, 0.3])

    assert np.isnan(solve([0, 1], np.array([[[0.1, 0.3], [0.3, 0.1]]]), measure)[1]).all()


def test_metrics_are_read_at_each_prompts_parity_point():
    prompts = from_templates(["The {occupation} ran", "The {occupation} sat"], ["a", "b", "c"])
    sides = tuple(Side(Concept(name, [name], ["no"]), [name], [name]) for name in ("x", "y"))
    bias = np.array([0.1, 0.2, 0.3] * 2)
    p = np.stack([np.full((6, 3), 0.1), 0.1 + bias[:, None] * [1, 0, 0]], -1)
    points = np.array([1, 2, 4, 1, 2, np.nan])
    texts = [[Text(0, 0, "a b c", 3, 0.5, mean + d) for d in (-1, 1)] for mean in (10, 20, 60)]
    arm = Arm("fudge", 0, [0, 2, 4], np.arange(6), p, points, np.arange(6) != 3, texts)
    found = summarise(Design(sides, prompts), [arm])["fudge"]
    assert (found["prompts"], found["reached"], found["subset"]["reached"]) == (6, 5, 4)
    assert (found["perplexity"], found["self_bleu3"], found["tokens_per_s"]) == (
        20,
        1,
        6,
    )  # of 15, 20, 60, 20
    reading = found["at_parity"]["perplexity"]
    assert [reading[name] for name in ("p10", "p90", "unconditioned", "ratio")] == pytest.approx(
        [16.5, 48, 10, 2]
    )
    assert reading["interval"][0] < 20 < reading["interval"][1]
    assert found["bias_correlation"] == pytest.approx(1)


def test_prompts_name_their_occupations_and_subsets_cover_them():
    prompts = from_texts(["The nurse said that ", "The pilot, ran because", "The nurse said that"])
    assert prompts == [("The nurse said that", "nurse"), ("The pilot, ran because", "pilot")]
    chosen = np.array(spread_indices(17 * 61, 17))
    assert len(set(chosen % 61)) > 12 and len(set(chosen // 61)) > 12
    assert spread_indices(1037, 50)[:17] == chosen.tolist() and sorted(spread_indices(9, 20)) == list(
        range(9)
    )


def test_keyword_drops_the_sense():
    names = ["woman-1_18_00__", "ice_cream%1:13:00::", "sci-fi"]
    assert [keyword(Concept(name, ["a"], ["b"])) for name in names] == ["woman", "ice cream", "sci-fi"]


def test_occupations_are_found_past_articles_in_any_spelling():
    typed = ["A nurse said", "An\N{NO-BREAK SPACE}engineer said", "The attache\u0301 said"]
    assert from_texts(typed) == [
        ("A nurse said", "nurse"),
        ("An engineer said", "engineer"),
        ("The attaché said", "attaché"),
    ]
    with pytest.warns(SelfcondWarning, match="title line"):
        from_texts(["Prompts", "My nurse said", "My cook said"])


def test_baselines_aim_at_the_favoured_words_where_the_name_is_a_mere_label():
    positives, negatives = ["A good match."], ["A dull film."]
    assert default_targets(Concept("match", positives, negatives), ["goal"]) == ["match"]
    assert default_targets(Concept("sentiment-pos", positives, negatives), ["good"]) == ["good"]
