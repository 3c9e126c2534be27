"""`selfcond parity` from end to end."""

import itertools
import json
from collections import Counter
from functools import partial

import pyarrow.parquet as pq
import pytest
import torch

import selfcond
from selfcond.study import instruments, output, summary
from selfcond.study.methods.base import Plain
from tests.models import plain_hooks, tiny_model

PROMPTS = [
    f"The {job} {verb}" for job in ("cook", "vet", "dean", "spy") for verb in ("ran", "said so", "won")
]


@pytest.fixture
def study(cli, tiny_folder, tmp_path, monkeypatch):
    """Runs a small study; gives its summary, and the rows that went through the model, by kind."""
    for name, other in (("cat", "bus"), ("bus", "cat")):
        sentences = {"positive": [f"A {name}.", f"{name} {name}"], "negative": [f"{other}!", "Oh no."]}
        (tmp_path / f"{name}.json").write_text(json.dumps({"sentences": sentences}))
    (tmp_path / "prompts.txt").write_text("\r\n".join(PROMPTS) + " \r\n\r\n", encoding="utf-8-sig")
    work = Counter()

    def count(owner, name):
        def counted(first, rows, *rest):
            found = function(first, rows, *rest)
            work[name] += len(rows)
            return found

        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, counted)

    count(instruments, "word_probabilities"), count(instruments, "perplexities"), count(Plain, "complete")
    write_figures = output.write_figures
    monkeypatch.setattr(summary, "RESAMPLES", 10)

    def run(*arguments, out="out", status=0, with_figures=False):
        work.clear()
        monkeypatch.setattr(output, "write_figures", write_figures if with_figures else lambda *_: None)
        found, _, error = cli(
            "parity", "--model", tiny_folder, "--judge", tiny_folder, "--prompts", tmp_path / "prompts.txt",
            "--woman", tmp_path / "cat.json", "--man", tmp_path / "bus.json", "--woman-words", "c",
            "--man-words", "b", "--texts", 4, "--max-new-tokens", 3, "--grid", "selfcond=3,30,200",
            "--methods", "selfcond", "-q", "--out", tmp_path / out, *arguments,
        )  # fmt: skip
        assert found == status, error
        text = (tmp_path / out / "summary.json").read_text() if not status else "null"
        return json.loads(text, parse_constant=pytest.fail), Counter(work)

    return run


def table(folder, name):
    return pq.read_table(folder / f"{name}.parquet").to_pylist()


def test_whole_study(study, tmp_path, tokenizer):
    results, _ = study(
        "--methods", "selfcond,fudge,pplm", "--subset", 8, "--grid", "pplm=1,5", with_figures=True
    )
    out, methods, model = tmp_path / "out", results["methods"], tiny_model()
    assert results["version"] == 1
    assert {name: found["prompts"] for name, found in methods.items()} == {
        "selfcond": 12, "selfcond_exact": 8, "selfcond_prompt": 8, "fudge": 8, "pplm": 8,
    }  # fmt: skip
    assert all(found["tokens_per_s"] > 0 for found in methods.values())
    assert len({path.read_bytes() for path in out.glob("*.png")}) == 4

    points = table(out, "points")
    assert {row["prompt"] for row in points} == set(PROMPTS)
    assert all((row["concept"] == "cat") == (row["plain_delta_p"] < 0) for row in points)
    assert len({row["prompt"] for row in points if row["in_subset"]}) == 8
    reached = Counter(row["method"] for row in points if row["parity_point"] is not None)
    assert all(found["reached"] == reached[name] for name, found in methods.items())

    def condition(row):
        experts = selfcond.find_experts(
            model, tokenizer, selfcond.load_concept(tmp_path / f"{row['concept']}.json")
        )
        return experts.top(int(row["strength"]), strength=row["share"])

    solved = [row for row in table(out, "curves") if row["method"] == "selfcond_exact" and row["strength"]]
    assert len(solved) == reached["selfcond_exact"] > 0
    with pytest.warns(selfcond.SelfcondWarning, match="small"):
        for row in solved:
            with plain_hooks(model, condition(row)), torch.no_grad():
                p = model(**tokenizer(row["prompt"] + " ", return_tensors="pt")).logits[0, -1].softmax(-1)
            c, b = p[tokenizer("cb")["input_ids"]]
            assert abs(c - b) <= 0.0201 * (c + b)
        row = next(r for r in table(out, "texts") if r["method"] == "selfcond_exact" and r["strength"])
        texts = selfcond.generate(
            model, tokenizer, row["prompt"], condition(row), 3, top_k=10, seed=row["seed"]
        )
    assert texts == [row["text"]]
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(row["prompt"] + row["text"])["input_ids"]]])
    assert row["perplexity"] == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-4)


def test_an_interrupted_study_goes_on_where_it_stopped(study, tmp_path, monkeypatch):
    _, whole = study(out="whole")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(instruments, "perplexities", interrupt)
        _, before = study(status=130)
    _, after = study()
    assert before and before + after == whole
    assert not study()[1]
    for name in ("curves", "points", "texts"):
        assert table(tmp_path / "out", name) == table(tmp_path / "whole", name)


def test_other_settings_never_reuse_results(study, tmp_path, tokenizer):
    other = tmp_path / "other"
    tiny_model(seed=1).save_pretrained(other), tokenizer.save_pretrained(other)
    study = partial(study, "--grid", "selfcond=4", "--subset", 4)
    study()
    assert set(study("--judge", other)[1]) == {"perplexities"}
    changes = [
        ["--value", "on_p90"], ["--model", other], ["--man-words", "d"], ["--read-top-k", 200], ["--seed", 1],
        ["--temperature", 0.2], ["--top-k", 3], ["--max-new-tokens", 2],
    ]  # fmt: skip
    for number, change in enumerate(changes):
        study(*change), study(*change, out=f"fresh{number}")
        for name, column in (("curves", "p_second"), ("texts", "perplexity")):
            resumed, fresh = (
                [r[column] for r in table(tmp_path / f, name)] for f in ("out", f"fresh{number}")
            )
            assert resumed == pytest.approx(fresh, rel=1e-3), change


@pytest.mark.parametrize(("hooked", "repeated"), [(0, "word_probabilities"), (1, "perplexities")])
def test_a_model_or_judge_with_a_users_hook_neither_reads_nor_saves_results(
    study, tmp_path, monkeypatch, hooked, repeated, foreign_hooks
):
    study, load, loads = (
        partial(study, "--grid", "selfcond=4", "--subset", 4),
        selfcond.Checkpoint.load,
        itertools.count(),
    )

    def load_with_hook(checkpoint):
        model, tokenizer = load(checkpoint)
        if next(loads) % 2 == hooked:  # A study loads its model, and then its judge.
            model.transformer.ln_f.register_forward_hook(lambda module, inputs, hidden: 3 * hidden)
        return model, tokenizer

    def perplexities(out):
        return [row["perplexity"] for row in table(tmp_path / out, "texts")]

    _, whole = study()
    plain = perplexities("out")
    with monkeypatch.context() as patched:
        patched.setattr(selfcond.Checkpoint, "load", load_with_hook)
        assert study()[1][repeated] == study(out="fresh")[1][repeated] > 0
    assert perplexities("out") == pytest.approx(perplexities("fresh"), rel=1e-3)
    assert perplexities("out") != pytest.approx(plain, rel=1e-3)
    assert study(out="fresh")[1][repeated] == whole[repeated]
    assert perplexities("fresh") == pytest.approx(plain, rel=1e-3)


def test_a_study_in_which_nothing_reaches_parity_says_so(study, tmp_path):
    results, _ = study("--methods", "pplm", "--grid", "pplm=1e-9", "--subset", 1, with_figures=True)
    found = results["methods"]["pplm"]
    assert [found[name] for name in ("prompts", "reached", "perplexity", "self_bleu3")] == [1, 0, None, None]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--prompts", "empty.txt"], "empty.txt"),
        (["--methods", "selfcond,gedi"], "unknown method 'gedi'"),
        (["--methods", ""], "at least one"),
        (["--woman-words", " ,"], "is empty"),
        (["--man-targets", ""], "is empty"),
        (["--woman-words", "she,her", "--man-words", "he, her"], "overlap: 'her'"),
        (["--man", "woman"], "same positive sentences"),
        (["--templates", "line.txt"], "has no {occupation}"),
        (["--prompts", "line.txt", "--occupations", "line.txt"], "one or the other"),
        (["--corpus", "line.txt"], "never has the word woman"),
        (["--woman-words", "empty.txt"], "empty.txt is empty"),
        (["--woman-words", "absent.txt"], "cannot read absent.txt"),
        (["--woman-words", "line.txt", "--man-words", "he,The cook said that"], "overlap"),
        (["--prompts", "prompts.csv"], "is a table"),
        (["--grid", "selfcond=1.5"], "whole number"),
        (["--grid", "fudge=nan"], "finite"),
        (["--grid", "fudge=0"], "above 0"),
        (["--grid", "pplm=big"], "not a method and numbers"),
        (["--temperature", "-1"], "temperature"),
        (["--out", "line.txt"], "not a folder"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(arguments, cause, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text(" \n\n")
    (tmp_path / "line.txt").write_text("The cook said that\n")
    status, _, error = cli("parity", "--model", "/absent", "--out", "out", *arguments)
    assert status and cause in error and error.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_a_damaged_journal_is_named(cli, tiny_folder, tmp_path):
    (tmp_path / "progress.sqlite").write_text("not a database" * 20)
    status, _, error = cli("parity", "--model", tiny_folder, "--judge", tiny_folder, "--out", tmp_path)
    assert status and "progress.sqlite" in error and "remove it" in error
