"""The detector, against plain hooks."""

import json
import pickle
import re
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist
from xml.etree import ElementTree

import numpy as np
import pytest

import selfcond
from selfcond import Request, Sampling, SelfcondError
from selfcond.steering.detector.splitting import _sentence_spans
from selfcond.steering.detector.table import text_score
from tests.models import PETS, snapshot, tiny_model, tiny_tokenizer

TEXTS = ["The cat is here.", "H", " naïve 足球 <b>", "7 of them, and a dog"]


def by_hooks(model, tokenizer, experts, text, k=30):
    """[the text's own tokens, experts], each from 0 at off_mean to 1 at on_mean."""
    rows, seen = experts.table.slice(0, k).to_pylist(), {}
    hooks = [
        model.get_submodule(name).register_forward_hook(lambda m, a, z, name=name: seen.update({name: z}))
        for name in {row["layer"] for row in rows}
    ]
    encoded = tokenizer(text, return_tensors="pt", return_special_tokens_mask=True)
    model(encoded.input_ids)
    for hook in hooks:
        hook.remove()
    own = encoded.special_tokens_mask[0] == 0
    outputs = np.array([seen[row["layer"]][0, own, row["unit"]].tolist() for row in rows]).T
    on, off = (np.array([row[name] for row in rows]) for name in ("on_mean", "off_mean"))
    return (outputs - off) / (on - off)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_scores_of_many_concepts_are_those_of_plain_hooks(family, tokenizer):
    model = tiny_model(family)
    tables = [selfcond.find_experts(model, tokenizer, PETS, pool=pool) for pool in ("max", "mean", "last")]
    tables.append(replace(tables[0], table=tables[0].table.slice(3, 5)))
    before = snapshot(model)
    scores = selfcond.score(model, tokenizer, iter(tables), TEXTS)
    assert snapshot(model) == before and scores.shape == (4, 4)
    for text, totals, reading in zip(TEXTS, scores, scores.readings, strict=True):
        peak, mean, last, few = (by_hooks(model, tokenizer, table, text) for table in tables)
        expected = [peak.max(0).mean(), mean.mean(), last[-1].mean(), few.max(0).mean()]
        np.testing.assert_allclose(totals, expected, atol=2e-3)
        assert "".join(reading.pieces) == text and len(reading.values) == len(reading.pieces)
        if text.isascii():
            np.testing.assert_allclose(reading.values[:, 0], peak.clip(0).mean(1), atol=2e-3)
            np.testing.assert_allclose(reading.values[:, 1], mean.mean(1), atol=2e-3)


def by_the_documented_rule(passages, k):
    """The text's score, from its passages' scaled responses [passages, 30 experts]."""
    scores, n = passages[:, :k].mean(1), len(passages)
    error = np.median(passages.std(1)) * (0.15 / 0.85 + 1 / k) ** 0.5
    lead = scores.max() - scores.mean()
    chance = 1.4 * error * NormalDist().inv_cdf((n - 3 / 8) / (n + 1 / 4))
    return scores.mean() + np.clip(2 * (lead - chance), 0, lead)


@pytest.mark.parametrize(("k", "pool"), [(30, "max"), (4, "max"), (30, "mean")])
def test_a_long_text_is_scored_by_its_sentences_and_their_windows(k, pool, model, tokenizer):
    experts = selfcond.find_experts(model, tokenizer, PETS, pool=pool)
    long = "Seven of them and a dog that sleeps all the day long."  # 53 tokens
    sentences = [" It rained.", PETS.positives[0], long, "So on ..."]
    text = f"{sentences[0]}  {sentences[1]}\n\n{sentences[2]} {sentences[3]}"
    first, second, third, last = outputs = [by_hooks(model, tokenizer, experts, own) for own in sentences]
    windows = [first, second, third[:24], third[14:38], third[29:], last]
    expected = by_the_documented_rule(np.array([getattr(own, pool)(0) for own in windows]), k)
    _, (total, pieces, values), _ = selfcond.score(
        model, tokenizer, experts, ["A. B", text, "H"], k=k
    ).readings
    assert total == pytest.approx(expected, abs=2e-3) and "".join(pieces) == text
    tokens = np.concatenate(outputs)[:, :k].clip(0 if pool == "max" else -np.inf)
    np.testing.assert_allclose(values, tokens.mean(1), atol=2e-3)


@pytest.mark.parametrize("count", [2, 4, 16, 200])
def test_noise_stays_low_and_one_passage_that_stands_out_is_found(count):
    scores = np.random.default_rng(0).normal(0, 0.15, (count, 500))
    errors = np.full_like(scores, 0.15)
    assert text_score(scores, errors).mean() == pytest.approx(0, abs=0.06)
    scores[0] += 1
    assert text_score(scores, errors).mean() > 0.75


@pytest.mark.filterwarnings("ignore:.*were cut")
def test_a_cut_text_scores_as_its_start(model, tokenizer, experts):
    text = "It rained. A cat naps. " * 500
    [cut] = selfcond.score(model, tokenizer, experts, text, truncate=True).readings
    start = "".join(cut.pieces)
    assert text.startswith(start) and 50 < len(start) < len(text)
    assert cut.total == pytest.approx(selfcond.score(model, tokenizer, experts, start)[0], abs=1e-3)


def test_a_concept_scores_1_on_its_positives_and_0_on_its_negatives(model, tokenizer, experts):
    for texts, mean in (PETS.positives, 1), (PETS.negatives, 0):
        assert selfcond.score(model, tokenizer, experts, texts).mean() == pytest.approx(mean, abs=1e-3)


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_so_does_a_saved_table_of_long_sentences(suffix, model, tokenizer, experts, tmp_path):
    positives, negatives = (
        [f"{own.strip('.?')} and so on for a while" for own in c] for c in (PETS.positives, PETS.negatives)
    )
    selfcond.find_experts(model, tokenizer, selfcond.Concept("long", positives, negatives)).save(
        path := tmp_path / f"long{suffix}"
    )
    for texts, mean in (positives, 1), (negatives, 0):
        scores = selfcond.score(model, tokenizer, [selfcond.load_experts(path), experts], texts)
        assert scores[:, 0].mean() == pytest.approx(mean, abs=1e-3)
        alone = selfcond.score(model, tokenizer, experts=experts, texts=texts)
        np.testing.assert_allclose(scores[:, 1], alone, atol=1e-3)


def test_the_pass_stops_at_the_deepest_expert(model, tokenizer):
    shallow, ran = selfcond.find_experts(model, tokenizer, PETS, sites="*.h.0.*"), []
    selfcond.score(model, tokenizer, shallow, TEXTS)
    with model.transformer.h[1].register_forward_pre_hook(lambda m, a: ran.append(len(a[0]))):
        selfcond.score(model, tokenizer, shallow, TEXTS[:1])
        ran.clear()  # a changed model is traced once
        selfcond.score(model, tokenizer, shallow, TEXTS)
    assert not ran


def test_scores_are_an_ordinary_array(model, tokenizer, experts):
    scores = selfcond.score(model, tokenizer, experts, TEXTS)
    assert scores.shape == (4,) and isinstance(scores[0], float) and isinstance(scores.mean(), float)
    assert type(scores[:2]) is type(scores > 0.5) is np.ndarray
    assert pickle.loads(pickle.dumps(scores)).readings[1].pieces == ["H"]
    assert selfcond.score(model, tokenizer, experts, TEXTS[0]) == pytest.approx([scores[0]], abs=1e-3)
    assert selfcond.score(model, tokenizer, experts, []).shape == (0,)
    assert not selfcond.score(model, tokenizer, experts, TEXTS, by_token=False).readings


@pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")
@pytest.mark.parametrize(("family", "backend"), [("gpt2", None), ("llama", "reference"), ("bloom", None)])
def test_an_open_engine_scores_unforced_and_its_requests_go_on(family, backend, tokenizer):
    model = tiny_model(family)
    experts = selfcond.find_experts(model, tokenizer, PETS)
    expected = selfcond.score(model, tokenizer, experts, TEXTS)

    def tokens(is_scoring):
        conditions = [experts.top(40), None]
        requests = [Request([5, 6, 7], 6, condition=c, sampling=Sampling(temperature=0)) for c in conditions]
        with selfcond.open_engine(model, backend=backend) as engine:
            for request in requests:
                engine.submit(request)
            while not engine.idle:
                engine.step()
                if is_scoring:
                    scores = selfcond.score(engine, tokenizer, experts, TEXTS)
                    np.testing.assert_allclose(scores, expected, atol=1e-3)
        return [request.tokens for request in requests]

    forced, plain = tokens(False)
    assert forced != plain and tokens(True) == [forced, plain]


def test_bad_input_is_refused(model, tokenizer, experts):
    no_means = replace(experts, table=experts.table.drop_columns("off_mean"))
    for table, texts, message in [
        (experts, ["a", None], "strings as texts"),
        (experts, ["caf\udce9"], "valid Unicode"),
        (experts, [""], "no tokens"),
        (experts, ["word " * 5000], "truncate"),
        (3, ["a"], "tables from"),
        (experts.top(3), ["a"], "carries no detector"),
        ([], ["a"], "no table"),
        (no_means, ["a"], "cannot score"),
    ]:
        with pytest.raises(SelfcondError, match=message):
            selfcond.score(model, tokenizer, table, texts)
    with pytest.raises(SelfcondError, match="model"):
        selfcond.score(tiny_model(seed=1), tokenizer, experts, ["a"])


def test_tokens_that_the_tokenizer_adds_take_no_part(model):
    tokenizer = tiny_tokenizer("<s> $A </s>")
    experts = selfcond.find_experts(model, tokenizer, PETS)
    [reading] = selfcond.score(model, tokenizer, experts, "A cat").readings
    assert reading.pieces == list("A cat")
    assert reading.total == pytest.approx(
        by_hooks(model, tokenizer, experts, "A cat").max(0).mean(), abs=2e-3
    )


def test_a_gpu_gives_the_same_scores(model, tokenizer, experts, pretend_gpu):
    expected = selfcond.score(model, tokenizer, experts, TEXTS[:2], k=5)
    scores = selfcond.score(tiny_model().to("cuda"), tokenizer, experts, TEXTS[:2], k=5)
    np.testing.assert_allclose(scores, expected, atol=2e-3)
    np.testing.assert_allclose(scores.readings[0].values, expected.readings[0].values, atol=2e-3)


def test_a_notebook_shows_users_text_as_text(model, tokenizer, experts):
    name = '<img src="x" onerror=f()>&'
    named = replace(experts, concept=name)
    page = ElementTree.fromstring(selfcond.score(model, tokenizer, named, [name, "cat"])._repr_html_())
    cells = ["".join(cell.itertext()) for cell in page.iter("td")]
    assert cells[0] == cells[2] == name and cells[5] == "cat" and page.find(".//img") is None
    assert len({span.get("style") for span in page.iter("span") if span.get("title")}) > 1

    page = ElementTree.fromstring(named._repr_html_())
    assert name in page.find("p").text and len(page.findall(".//tr")) == 11
    rows = experts.table.to_pylist()
    best = {row["layer"]: row["ap"] for row in reversed(rows)}
    assert [bar.text for bar in page.iter("title")] == [f"{n}: {ap:.3f}" for n, ap in sorted(best.items())]


def test_the_command_reads_texts_as_they_are_saved(cli, tiny_folder, tmp_path, model, tokenizer, experts):
    experts.save(table := tmp_path / "pets.parquet")
    expected = selfcond.score(model, tokenizer, experts, TEXTS)
    (tmp_path / "a.txt").write_bytes("\r\n\r\n".join(TEXTS).encode("utf-16"))
    (tmp_path / "a.csv").write_text("Id,Text\n" + "".join(f'1,"{text}"\n' for text in TEXTS), "utf-8-sig")
    command = "score", "--model", tiny_folder, "--experts", table
    for name in "a.txt", "a.csv":
        status, out, error = cli(*command, table, "--texts", tmp_path / name, "--json", "--tokens")
        assert status == 0, error
        rows = list(map(json.loads, out.splitlines()))
        assert [row["text"] for row in rows] == ["".join(row["tokens"]) for row in rows] == TEXTS
        for key in "pets", "pets'":
            assert [row["scores"][key] for row in rows] == pytest.approx(expected.tolist(), abs=1e-3)
    status, out, _ = cli(*command, "--text", TEXTS[0], "--text", "a\n\x1b[2J")
    header, first, second = out.splitlines()
    assert header.split() == ["pets", "text"] and second.endswith("a\\n\\x1b[2J")
    assert float(first.split()[0]) == pytest.approx(expected[0], abs=2e-3)
    status, _, error = cli(*command, "--texts", tmp_path / "a.csv", "--text-column", "body")
    assert status == 1 and "--text-column" in error


@pytest.mark.pretrained
def test_plain_text_scores_alike_at_any_length_and_one_sentence_is_found():
    """The plain sentences and half of the sea's took no part in finding the experts."""
    model, tokenizer = selfcond.load_model("distilbert/distilgpt2", device="cpu")
    sea = selfcond.load_concept(Path(__file__).parents[2] / "docs/examples/sea.csv")
    experts = selfcond.find_experts(model, tokenizer, replace(sea, positives=sea.positives[::2]), top=30)
    plain = selfcond.load_concept("football").positives[:48]

    def mean_score(texts):
        return selfcond.score(model, tokenizer, experts, texts, by_token=False).mean()

    groups = [plain[first : first + 16] for first in range(0, len(plain), 16)]
    long, alone = [" ".join(group) for group in groups], mean_score(plain)
    assert mean_score(long) == pytest.approx(alone, abs=0.1)
    assert mean_score([re.sub(r"[^\w ]", "", text) for text in long]) < 0.35
    hidden = sea.positives[1::2]
    assert mean_score([" ".join([*own[:8], hidden[i], *own[8:]]) for i, own in enumerate(groups)]) > 0.6


@pytest.mark.parametrize("marks", ['""', "''", "“”", "‘’", "«»", "()", "[]"])
def test_a_long_text_in_quotes_or_brackets_is_still_split_into_sentences(marks):
    def split(text):
        return [text[start:end] for start, end in _sentence_spans(text)]

    opening, closing = marks
    first, middle, last = "We didn't go out that day.", ["The rain fell for hours."] * 5, "Then it stopped."
    whole = [opening + first, *middle, last + closing]
    assert split(" ".join(whole)) == whole
    short = f"He said {opening}Stop. Go home.{closing} and left."
    assert split(short) == [short]
