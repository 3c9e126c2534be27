"""One recipe and one tuned k, however a condition is asked for."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

import selfcond
from selfcond import Recipe, SelfcondError
from selfcond.catalog.catalog import Catalog
from selfcond.catalog.parsing import ConditionError, UnknownConcept, UnreadableFolder, parse_condition
from selfcond.catalog.resolving import Entry, resolve
from selfcond.catalog.tuned import CachedK, TunedK
from selfcond.conditions.checker import ConditionChecker
from selfcond.conditions.recipe import Setting
from selfcond.tuning.record import record_in_table
from tests.models import PETS, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")


@pytest.fixture
def run(cli, tiny_folder, tmp_path, monkeypatch, experts):
    """A command, in a folder with a table and two saved conditions."""
    monkeypatch.chdir(tmp_path)
    replace(experts, tuned={"completion": 12}).save("pets.parquet")
    experts.top(20).save("top.parquet")
    experts.det0(200).with_positions("reply").save("reply.parquet")
    own = {
        "generate": [
            "--prompt",
            "The cat",
            "--temperature",
            0,
            "--max-new-tokens",
            8,
            "--out",
            "texts.jsonl",
        ],
        "export": ["--out", "folded", "--plain-completion"],
        "tune": [],
    }
    return lambda command, *more: cli(command, "--model", tiny_folder, "-q", *own[command], *more)


@pytest.fixture
def rows(run, tmp_path):
    def generate(*more):
        status, _, error = run("generate", *more)
        assert status == 0, error
        return [json.loads(line) for line in (tmp_path / "texts.jsonl").read_text().splitlines()]

    return generate


def test_generate_export_and_a_catalog_use_the_tables_k_whatever_is_cached(
    run, rows, model, experts, tmp_path
):
    k = 12
    for chat in (False, True):
        CachedK.of_table(experts.identity, experts).keep(Setting(chat=chat), 33)
    assert rows("--experts", "pets.parquet")[0]["k"] == k
    assert f" {k} units in" in run("export", "--experts", "pets.parquet")[1]
    catalog = Catalog(tmp_path, ConditionChecker(model))
    assert len(catalog.condition(parse_condition("pets"), chat=False)) == k
    assert catalog.summaries()[0]["tuned"] == {"completion": k}
    # The table has no k for chat. A command may take the cached one, but a server may not.
    assert rows("--experts", "pets.parquet", "--chat")[0]["k"] == 33
    with pytest.raises(ConditionError, match="no tuned k"):
        catalog.condition(parse_condition("pets"), chat=True)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("245cd2ddca76c94153edc9fbba788d72", "--experts llama-experts.csv"),
        ("fb0cb13042a3eafe398983782fcd3139", "--concept pets.json --strength 0.5"),
    ],
)
def test_a_k_that_the_first_release_cached_is_found(name, source, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(Path(__file__).parents[1] / "released" / "e88a884", tmp_path / "released")
    )
    replace(selfcond.load_experts("llama-experts.csv"), tuned={}).save(
        "llama-experts.csv"
    )  # or its k would win
    (folder := tmp_path / "cache" / "tuned").mkdir(parents=True)
    (folder / f"{name}.json").write_text('{"version": 1, "k": 17}')
    assert "k = 17 units" in cli("generate", "--model", "llama", "--prompt", "A", "-q", *source.split())[1]


def test_a_catalog_needs_no_model_and_sees_a_new_k_at_once(experts, tmp_path):
    experts.save(tmp_path / "pets.parquet")
    target = SimpleNamespace(check=lambda condition: None)
    catalog = Catalog(tmp_path, target)
    with pytest.raises(ConditionError, match="selfcond tune --chat"):
        catalog.condition([Recipe("pets")], chat=True)
    record_in_table(tmp_path / "pets.parquet", Setting(chat=True), 9)
    with pytest.raises(ConditionError, match="only one for chat"):
        catalog.condition([Recipe("pets")], chat=False)
    assert len(catalog.condition([Recipe("pets")], chat=True)) == 9
    with pytest.raises(UnknownConcept):
        catalog.condition([Recipe("dogs")], chat=True)
    with pytest.raises(UnreadableFolder):
        Catalog(tmp_path / "gone", target).summaries()


def test_generate_forces_saved_conditions(rows, model, tokenizer, experts):
    top, reply = experts.top(20), experts.det0(200).with_positions("reply")
    both = ["--condition", "top.parquet", "--condition", "reply.parquet"]
    for more, conditions in [
        (both, [top, reply]),
        ([*both, "--strength", 0.5], [top.with_strength(0.5), reply.with_strength(0.5)]),
        ([*both, "--combine", "--positions", "all"], [selfcond.combine(top, experts.det0(200))]),
    ]:
        texts = selfcond.generate(model, tokenizer, ["The cat"] * len(conditions), conditions, 8, 0)
        assert [(row["text"], row["k"]) for row in rows(*more)] == [
            *zip(texts, map(len, conditions), strict=True)
        ]


def test_a_saved_condition_that_was_measured_on_chat_stays_on_the_reply(run, rows, model, tokenizer, experts):
    replace(experts.top(20), measures={"chat": True}).save("chat.parquet")  # it names no positions
    loaded = selfcond.load_condition("chat.parquet")
    assert loaded.positions == loaded.with_strength(0.5).positions == "reply"
    assert "cannot be folded" in run("export", "--condition", "chat.parquet")[2]
    assert "add --chat" in run("generate", "--condition", "chat.parquet")[2]
    texts = selfcond.generate(model, tokenizer, "The cat", experts.top(20), 8, 0, chat=True)
    assert [row["text"] for row in rows("--condition", "chat.parquet", "--chat")] == texts
    loaded.with_strength(0.5).save("weaker.parquet")
    assert "add --chat" in run("generate", "--condition", "weaker.parquet")[2]
    for condition in (
        loaded,
        loaded.with_strength(0.5),
        selfcond.load_condition("weaker.parquet").with_strength(2),
        loaded.with_positions("reply", forced_tokens=3),
        selfcond.combine(experts.top(5), loaded),
        loaded + loaded,
    ):
        with pytest.warns(selfcond.SelfcondWarning, match="chat=True"):
            selfcond.generate(model, tokenizer, "The cat", condition, 1)
    assert not loaded.with_strength(0.5).with_positions("all").is_for_chat


def test_another_models_condition_needs_any_model(run, rows, tokenizer):
    selfcond.find_experts(tiny_model(seed=1), tokenizer, PETS).top(5).save("other.parquet")
    assert "--any-model" in run("generate", "--condition", "other.parquet")[2]
    assert rows("--condition", "other.parquet", "--any-model")[0]["k"] == 5


def test_export_folds_a_saved_condition(run, model, experts):
    assert run("export", "--condition", "reply.parquet", "--positions", "all", "--strength", 0.5)[0] == 0
    ids = torch.arange(5, 12)[None]
    with selfcond.conditioned(model, experts.det0(200).with_strength(0.5)):
        expected = model(ids).logits
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("folded")(ids).logits, expected)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("generate --condition top.parquet -k 5", "leave k out"),
        ("generate --condition top.parquet --kind det0", "leave kind out"),
        ("export --condition top.parquet --value on_p50", "leave value out"),
        ("generate --condition top.parquet --sites mlp", "--sites"),
        ("generate --condition top.parquet --pool mean", "--pool"),
        ("generate --condition top.parquet --method pplm", "--condition"),
        ("generate --condition top.parquet --text-column words", "--concept"),
        ("generate --condition pets.parquet", "--experts"),
        ("generate --condition absent.parquet", "absent.parquet"),
        ("export --experts top.parquet", "--condition"),
        ("tune --experts top.parquet", "saved condition"),
        ("export --condition reply.parquet", "--positions all"),
        ("export --experts pets.parquet --positions reply", "--positions all"),
    ],
)
def test_what_does_not_apply_is_refused_before_the_model_loads(arguments, says, run, monkeypatch):
    monkeypatch.setattr(selfcond.Checkpoint, "load", None)
    status, _, error = run(*arguments.split())
    assert status == 1 and says in error and error.count("\n") == 1


def test_no_output_replaces_a_file_of_another_kind(run, experts, tmp_path, monkeypatch):
    monkeypatch.setattr(selfcond.Checkpoint, "load", None)
    mine = dict.fromkeys(("a.jsonl", "a.png", "a.csv"), b'{"text": "mine", "label": 1}\n')
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    for arguments in ("generate --out a.jsonl", "tune --out a.jsonl", "tune --plot a.png"):
        assert "not overwritten" in run(*arguments.split(), "--experts", "pets.parquet")[2]
    for name in ("a.csv", "top.parquet"):
        with pytest.raises(SelfcondError, match="not overwritten"):
            experts.save(name)
    assert all((tmp_path / name).read_bytes() == content for name, content in mine.items())


def test_a_concept_is_read_by_the_columns_given(rows, model, tokenizer, experts, tmp_path):
    labelled = [(s, "pet") for s in PETS.positives] + [(s, "other") for s in PETS.negatives]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"s": s, "topic": t}) for s, t in labelled))
    columns = ["--text-column", "s", "--label-column", "topic", "--positive-label", "pet"]
    (row,) = rows("--concept", "a.jsonl", "-k", 20, *columns)
    assert [row["text"]] == selfcond.generate(model, tokenizer, "The cat", experts.top(20), 8, 0)


@pytest.mark.parametrize(
    ("given", "where"),
    [
        (7, "condition.0"),
        ([["a"]], "condition.0"),
        (["a"] * 17, "condition"),
        (["a", {"k": 3}], "condition.1.concept"),
        ({"concept": ["a"]}, "condition.0.concept"),
        ({"concept": "a", "k": True}, "condition.0.k"),
        ({"concept": "a", "k": 3, "kind": "aura"}, "condition.0.k"),
        ({"concept": "a", "kind": {}}, "condition.0.kind"),
        ({"concept": "a", "kind": "det0", "value": "on_p50"}, "condition.0.value"),
        ({"concept": "a", "strength": float("nan")}, "condition.0.strength"),
        ({"concept": "a", "strength": 10**400}, "condition.0.strength"),
        ({"concept": "a", "kind": "random", "seed": -1}, "condition.0.seed"),
    ],
)
def test_a_bad_json_condition_names_its_field(given, where):
    with pytest.raises(ConditionError) as refused:
        parse_condition(given)
    assert refused.value.where == where


def test_json_conditions_are_names_objects_or_lists():
    assert parse_condition(None) == parse_condition([]) == ()
    assert parse_condition(["a", {"concept": "b", "k": 3, "value": None}]) == (Recipe("a"), Recipe("b", k=3))


def test_every_k_is_checked_before_any_entry_is_loaded():
    def entry(name, tuned):
        return Entry(name, lambda: pytest.fail(f"{name} was loaded"), TunedK(name, tuned), units=10)

    good = [(entry("good", {"completion": 5}), Recipe())]
    with pytest.raises(SelfcondError, match="late has no tuned k"):
        resolve([good, [(entry("late", {}), Recipe())]], chat=False)
    with pytest.raises(SelfcondError, match="has 10 units"):
        resolve([good, [(entry("late", {"completion": 11}), Recipe())]], chat=False)
