"""The linear probe, against scikit-learn and plain hooks."""

import json
import pickle
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge

import selfcond
from selfcond import SelfcondError, SelfcondWarning
from selfcond.steering.detector import probe as probing
from selfcond.steering.detector.probe import find_probe, fit_probe
from tests.models import PETS, snapshot, tiny_model, tiny_tokenizer


def words(letters, count, seed):
    random = np.random.default_rng(seed)
    return ["".join(random.choice(list(letters), random.integers(8, 16))) + "!" for _ in range(count)]


ON, OFF = "abcdef", "efwxyz"
LETTERS = selfcond.Concept("letters", words(ON, 40, 0), words(OFF, 60, 1))
TEXTS = [*words(ON, 2, 2), *words(OFF, 2, 3), "a", " naïve 足球", "Abba! Xyz! Fez!"]


@pytest.fixture(scope="module")
def contrast():
    return selfcond.find_contrast(tiny_model(), tiny_tokenizer(), LETTERS)


@pytest.fixture(scope="module")
def probe(contrast):
    return fit_probe(contrast)


def test_the_regression_and_its_held_out_predictions_are_scikit_learns(monkeypatch):
    random, labels = np.random.default_rng(0), np.arange(12) < 6
    features = random.normal(size=(12, 20)) + labels[:, None]
    monkeypatch.setattr(probing, "PENALTIES", (2.0,))
    weights, intercept, held_out = probing._ridge(features, labels)
    reference = Ridge(2.0).fit(features, labels)
    np.testing.assert_allclose([*weights, intercept], [*reference.coef_, reference.intercept_], atol=1e-3)
    # Each of the six folds holds one sentence of each class.
    for i in range(6):
        rests = (np.delete(np.arange(12), [i, other]) for other in range(6, 12))
        fits = [Ridge(2.0).fit(features[rest], labels[rest]).predict(features[[i]])[0] for rest in rests]
        assert np.abs(fits - held_out[i]).min() < 1e-3


def test_calibration_is_a_logistic_regression_with_equal_classes():
    labels = np.arange(4000) < 1000
    predictions = np.random.default_rng(0).normal(labels * 0.5, 0.3)
    reference = LogisticRegression(C=1e6, class_weight="balanced").fit(predictions[:, None], labels)
    expected = reference.coef_[0, 0], reference.intercept_[0]
    assert probing._calibrate(predictions, labels) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("family", "template"), [("gpt2", ()), ("llama", ("<s> $A </s>",))])
def test_a_concept_scores_as_its_probe_on_plain_hooks(family, template):
    model, tokenizer = tiny_model(family), tiny_tokenizer(*template)
    before = snapshot(model)
    scores = selfcond.score(model, tokenizer, LETTERS, TEXTS)
    [probe] = scores.probes
    assert snapshot(model) == before and probe.held_out_ap > 0.95 and probe.chance_ap == 0.4
    assert min(scores[:2]) > 0.5 > max(scores[2:4]) and ((scores > 0) & (scores < 1)).all()
    assert ["".join(reading.pieces) for reading in scores.readings] == TEXTS
    assert pickle.loads(pickle.dumps(scores)).probes[0].bias == probe.bias
    for i in 0, 2, 6:  # The last text has three sentences, but is short enough to be read whole.
        seen = []
        hooks = [
            model.get_submodule(name).register_forward_hook(lambda m, a, z, seen=seen: seen.append(z[0]))
            for name in probe.blocks
        ]
        model(tokenizer(TEXTS[i], return_tensors="pt").input_ids)
        for hook in hooks:
            hook.remove()
        means = torch.stack(seen)[:, 1 : len(TEXTS[i]) + len(template)].mean(1).detach().numpy()
        assert np.log(scores[i] / (1 - scores[i])) == pytest.approx(
            (means * probe.weights).sum() + probe.bias, abs=0.02
        )


@pytest.mark.parametrize(("text", "trust"), [("a", 0.5), ("xa!", 0.75**0.5), ("aaaaaa", 1)])
def test_a_text_of_few_tokens_is_read_whole_after_an_opening(text, trust, model, tokenizer, probe):
    """In trained models, a first token and the copies right after it have huge outputs that say nothing."""
    seen = []
    with ExitStack() as stack, torch.no_grad():
        for block in map(model.get_submodule, probe.blocks):
            stack.enter_context(block.register_forward_hook(lambda m, a, z: seen.append(z)))
        model(tokenizer(".\n" + text, return_tensors="pt").input_ids)
    logit = (torch.cat(seen)[:, 2:].mean(1).numpy() * probe.weights).sum() + probe.bias
    [found] = selfcond.score(model, tokenizer, probe, text)
    assert probe.shortest // 2 == 4  # A text of fewer tokens is drawn toward the negatives.
    expected = trust * logit + (1 - trust) * probe.off_mean
    assert np.log(found / (1 - found)) == pytest.approx(expected, abs=0.02)
    assert selfcond.score(model, tokenizer, probe, text[0] * model.config.n_positions).shape == (1,)


def test_length_adds_nothing_and_one_sentence_is_found_and_shaded(model, tokenizer, probe):
    plain, [hidden] = words(OFF, 8, 4), words("abcd", 1, 5)
    texts = [
        "\n\n".join(plain),
        "".join(plain).replace("!", ""),
        "\n\n".join([*plain[:4], hidden, *plain[4:]]),
    ]
    scores = selfcond.score(model, tokenizer, probe, texts)
    assert max(scores[:2]) < 0.2 and scores[2] > 0.8
    _, pieces, values = scores.readings[2]
    assert pieces[values.argmax()] in "abcd"


def test_shuffled_labels_are_seen_even_if_sentences_repeat(model, tokenizer, contrast, probe):
    random = np.random.default_rng(0)
    shuffled = [replace(contrast, labels=random.permutation(contrast.labels)) for _ in range(20)]
    probes = [fit_probe(own, np.tile(np.arange(100), 2)) for own in shuffled]
    assert probe.beats_chance and not any(own.beats_chance for own in probes)
    assert np.mean([own.held_out_ap for own in probes]) == pytest.approx(0.4, abs=0.06)
    noise = selfcond.Concept("noise", words(ON, 30, 6), words(ON, 30, 7))
    with pytest.warns(SelfcondWarning, match="no better than chance"):
        assert np.abs(selfcond.score(model, tokenizer, noise, words(ON, 9, 8)) - 0.5).mean() < 0.15
    with pytest.raises(SelfcondError, match="two or more"):
        fit_probe(contrast, np.arange(41))


def test_a_probe_reads_the_stored_means_of_a_contrast(model, tokenizer, probe, tmp_path):
    selfcond.find_contrast(model, tokenizer, LETTERS, store=tmp_path / "store")
    files = sorted((tmp_path / "store").rglob("*.arrow"))
    found = find_probe(model, tokenizer, LETTERS, store=tmp_path / "store")
    assert files and sorted((tmp_path / "store").rglob("*.arrow")) == files
    np.testing.assert_allclose(found.weights, probe.weights, rtol=0.01, atol=0.01)


def test_a_saved_condition_scores_on_its_own_model_only(model, tokenizer, contrast, probe, tmp_path):
    replace(contrast.shift(1), measures={"probe": probe.to_json()}).save(path := tmp_path / "c.parquet")
    assert json.loads(pq.read_schema(path).metadata[b"selfcond"])["version"] == 4
    condition, expected = selfcond.load_condition(path), selfcond.score(model, tokenizer, probe, TEXTS)
    np.testing.assert_allclose(selfcond.score(model, tokenizer, condition, TEXTS), expected, atol=1e-4)
    rounded = selfcond.score(tiny_model().bfloat16(), tokenizer, condition, TEXTS)
    np.testing.assert_allclose(rounded, expected, atol=0.05)
    with pytest.raises(SelfcondError, match="different model"):
        selfcond.score(tiny_model(seed=1), tokenizer, condition, TEXTS)
    for given in condition, probe:
        assert selfcond.score(tiny_model(seed=1), tokenizer, given.any_model(), TEXTS).shape == (7,)
    with pytest.raises(SelfcondError, match="damaged"):
        selfcond.score(model, tokenizer, replace(condition, measures={"probe": {"bias": 1}}), TEXTS)


def test_probes_and_tables_mix_also_on_an_open_engine(model, tokenizer, experts, probe):
    given = [probe, experts, find_probe(model, tokenizer, PETS)]
    alone = [selfcond.score(model, tokenizer, own, TEXTS) for own in given]
    with selfcond.open_engine(model) as engine:
        scores = selfcond.score(engine, tokenizer, given, TEXTS)
        with pytest.raises(SelfcondError, match="find_probe"):
            selfcond.score(engine, tokenizer, PETS, TEXTS)
    assert scores.concepts == ["letters", "pets", "pets"] and scores.probes[1] is None
    for i, own in enumerate(alone):
        np.testing.assert_allclose(scores[:, i], own, atol=2e-3)
        np.testing.assert_allclose(scores.readings[6].values[:, i], own.readings[6].values, atol=2e-3)


def test_the_command_takes_a_concept_or_a_condition(
    cli, tiny_folder, tmp_path, model, tokenizer, contrast, probe
):
    rows = (
        f"{text},{'yes' if label else 'no'}"
        for text, label in zip(LETTERS.sentences, LETTERS.labels, strict=True)
    )
    (tmp_path / "letters.csv").write_text("\n".join(["body,label", *rows]))
    replace(contrast.shift(1), measures={"probe": probe.to_json()}).save(tmp_path / "c.parquet")
    contrast.shift(1).save(tmp_path / "bare.parquet")
    command = "score", "--model", tiny_folder, "--text", TEXTS[0]
    [expected] = selfcond.score(model, tokenizer, probe, TEXTS[0])
    status, out, error = cli(*command, "--concept", tmp_path / "letters.csv", "--concept-column", "body")
    assert status == 0, error
    assert float(out.splitlines()[1].split()[0]) == pytest.approx(expected, abs=2e-3)
    assert "held-out AP" in out and f"{probe.held_out_ap:.3f}" in out.splitlines()[-1]
    row = json.loads(cli(*command, "--condition", tmp_path / "c.parquet", "--json")[1])
    assert row["scores"] == {"letters": pytest.approx(expected, abs=1e-3)}
    assert row["held_out_ap"] == {"letters": pytest.approx(probe.held_out_ap)}
    status, _, error = cli(*command, "--condition", tmp_path / "bare.parquet")
    assert status == 1 and "carries no detector" in error
    contrast.experts.save(tmp_path / "table.parquet")
    for name, option in ("c", "--condition"), ("table", "--experts"):
        assert f"as {option}" in cli(*command, "--concept", tmp_path / f"{name}.parquet")[2]
    for mistake in [], ["--text-column", "body"]:
        assert "--concept-column" in cli(*command, "--concept", tmp_path / "letters.csv", *mistake)[2]


def test_a_gpu_gives_the_same_probabilities(model, tokenizer, probe, pretend_gpu):
    expected = selfcond.score(model, tokenizer, probe, TEXTS[:2])
    scores = selfcond.score(tiny_model().to("cuda"), tokenizer, probe, TEXTS[:2])
    np.testing.assert_allclose(scores, expected, atol=2e-3)
