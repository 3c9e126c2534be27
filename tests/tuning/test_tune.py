import json
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import selfcond
from selfcond import SelfcondError
from selfcond.conditions.recipe import Recipe, Setting
from selfcond.io import plotting
from selfcond.steering.judges import WordJudge
from selfcond.steering.measures import Trial
from selfcond.steering.options import Limits
from selfcond.tuning.record import record_in_table
from selfcond.tuning.sweep import FRESH_TEXTS, Tuning, tune
from tests.models import PETS, snapshot, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")
# A random model is never fluent, so the limits are wide.
QUICK = ["-k", 32, "--max-new-tokens", 4, "--max-perplexity", 1e6, "--max-repetition", 1, "-q"]


@pytest.fixture
def table(experts, tmp_path):
    experts.save(tmp_path / "pets.parquet")
    return tmp_path / "pets.parquet"


@pytest.fixture
def run_tune(cli, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *more: cli("tune", "--model", tiny_folder, *QUICK, *more)


@pytest.fixture
def k_in_use(cli, tiny_folder, tmp_path):
    """The k that `generate` takes without -k, or its error."""

    def run(*more, model=tiny_folder):
        out = tmp_path / "generated.jsonl"
        arguments = ["--model", model, "--prompt", "A", "--max-new-tokens", 1, "--out", out, "-q"]
        status, _, error = cli("generate", *arguments, *more)
        return error if status else json.loads(out.read_text())["k"]

    return run


@pytest.fixture
def least_k_wins(monkeypatch):
    """Make the least k above 0 the choice, whatever the texts: for tests of what happens to a chosen k."""
    monkeypatch.setattr(Tuning, "best", property(lambda tuning: tuning.trials[1]))


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ({"limits": Limits(1e6, 1, 1)}, "by more than chance"),
        ({"limits": Limits(1)}, "no k keeps the text fluent"),
    ],
)
def test_no_k_is_chosen_without_a_fluent_effect(more, why, model, tokenizer, experts):
    tuning = tune(model, tokenizer, experts, [200], words=["zebra"], prompts=["A"], max_new_tokens=3, **more)
    assert tuning.k is None and why in tuning.why_no_k


def test_the_reason_names_every_k_that_failed_its_second_test(model, tokenizer, experts, monkeypatch):
    # Every k has an effect, but its texts repeat themselves in the second test, which has more texts.
    monkeypatch.setattr(Trial, "presence", property(lambda trial: float(bool(trial.k))))
    repetition = property(lambda trial: 0.5 * (bool(trial.k) and len(trial.samples) == FRESH_TEXTS))
    monkeypatch.setattr(Trial, "repetition", repetition)
    limits = Limits(perplexity=1e6, empty=1)
    tuning = tune(model, tokenizer, experts, [7, 40], prompts=["A"], n=4, max_new_tokens=3, limits=limits)
    assert tuning.k is None
    assert "k = 7, 40 failed a second test, on new texts of up to 3 tokens" in tuning.why_no_k
    assert "try a k below 7" in tuning.why_no_k


def test_words_match_whole_in_any_case():
    judge = WordJudge(["goal", "kick*", "world cup", "c++", "*足球*", "café"])
    present = ["GOAL!", "he kicked", "the World\nCup", "in C++.", "我踢足球了", "cafe\u0301"]
    absent = ["goalie", "sidekick", "world cups", "ccc"]
    assert judge(present + absent).tolist() == [1] * len(present) + [0] * len(absent)
    with pytest.raises(SelfcondError, match="blank"):
        WordJudge(["goal", "*"])


@pytest.mark.parametrize("chat", [False, True])
def test_a_sweep_measures_the_texts_that_generate_gives(chat, model, tokenizer, experts):
    before = snapshot(model)
    settings = {"chat": chat, "max_new_tokens": 8, "seed": 5}
    tune = partial(selfcond.tune, questions=["Why? | *e*"] * chat)
    tuning = tune(model, tokenizer, experts, [40, 7, 40], prompts=["A", "So"], n=2, words=["*e*"], **settings)
    assert snapshot(model) == before
    assert [trial.k for trial in tuning.trials] == [0, 7, 40]
    for trial in tuning.trials:
        texts = selfcond.generate(model, tokenizer, ["A", "A", "So", "So"], experts.top(trial.k), **settings)
        assert [sample.text for sample in trial.samples] == texts
        assert trial.presence == np.mean(["e" in text.lower() for text in texts])
        expected = []
        for sample in trial.samples:
            before = [] if chat else list(sample.prompt_ids)  # a reply is read alone
            ids, labels = (torch.tensor([[*own, *sample.ids]]) for own in (before, [-100] * len(before)))
            expected += [model(ids, labels=labels).loss.item()] * (len(sample.ids) - chat)
        assert trial.perplexity == pytest.approx(np.exp(np.mean(expected)), rel=1e-3)
    assert ("answers" in tuning.rows[0]) == chat


def test_the_default_grid_fits_a_cut_table(model, tokenizer, experts):
    cut = replace(experts, table=experts.table.slice(0, 25))
    tuning = tune(model, tokenizer, cut, prompts=["A"], max_new_tokens=1)
    assert [(trial.k, len(trial.samples)) for trial in tuning.trials] == [(k, 32) for k in (0, 5, 10, 20, 25)]


def test_generate_uses_the_k_that_tune_records(run_tune, k_in_use, model, tokenizer, experts, tmp_path):
    # Together, these units turn the last hidden state towards the letter Z.
    towards = 1000 * model.transformer.wte.weight[tokenizer.convert_tokens_to_ids("Z")].detach().numpy()
    units = {"layer": ["transformer.h.1.mlp.c_proj"] * 32, "unit": np.arange(32, dtype=np.int32)}
    experts = replace(experts, table=pa.table(units | {"ap": np.ones(32, np.float32), "on_mean": towards}))
    experts.save(table := tmp_path / "pets.parquet")
    assert "selfcond tune" in k_in_use("--experts", table)
    status, printed, error = run_tune("--experts", table, "-k", 1, "--words", "*z*", "--out", "texts.jsonl")
    assert status == 0, printed + error
    rows = [json.loads(line) for line in (tmp_path / "texts.jsonl").read_text().splitlines()]
    k = 32
    assert all(row["presence"] == ("z" in row["text"].lower()) for row in rows)
    assert len(rows) == 96 and f"k = {k} scored best" in printed
    saved = selfcond.load_experts(table)
    assert saved.tuned == {"completion": k} and saved.table == experts.table
    assert k_in_use("--experts", table) == k_in_use("--experts", table, "--value", "on_mean") == k
    for other in (["--chat"], ["--value", "on_p90"], ["--strength", "0.5"], ["--kind", "det0"]):
        assert f"`selfcond tune {' '.join(other)}`" in k_in_use("--experts", table, *other)
    assert (tmp_path / "pets-tune.png").read_bytes().startswith(b"\x89PNG")


def test_without_an_effect_nothing_is_recorded(run_tune, table, tmp_path):
    before = table.read_bytes()
    status, printed, error = run_tune("--experts", table, "--words", "zebra,yak", "--plot", "sweep.svg")
    assert status == 1 and "nothing was recorded" in error and "perplexity" in printed
    assert table.read_bytes() == before and not (tmp_path / "cache").exists()
    assert "<svg" in (tmp_path / "sweep.svg").read_text()


@pytest.mark.usefixtures("least_k_wins")
class TestRecording:
    def test_each_setting_has_its_own_k(self, run_tune, k_in_use, table):
        soft = ["--chat", "--strength", 0.5]
        before = table.read_bytes()
        for unrecorded in (["--no-record"], ["--kind", "random"]):
            assert run_tune("--experts", table, "--no-plot", *unrecorded)[0] == 0
        assert table.read_bytes() == before
        run_tune("--experts", table, "--no-plot", "-k", 3)
        run_tune("--experts", table, "--no-plot", *soft)
        assert (k_in_use("--experts", table), k_in_use("--experts", table, *soft)) == (3, 32)
        assert "no tuned k" in k_in_use("--experts", table, *soft, "--positions", "all")

    def test_a_concept_is_known_by_content_model_and_sites(self, run_tune, k_in_use, tokenizer, tmp_path):
        def write(name, positives):
            sentences = {"positive": positives, "negative": PETS.negatives}
            (tmp_path / name).write_text(json.dumps({"concept": "pets", "sentences": sentences}))
            return name

        assert run_tune("--concept", write("a.json", PETS.positives), "--no-plot")[0] == 0
        assert k_in_use("--concept", write("moved.json", PETS.positives)) == 32
        tiny_model(seed=1).save_pretrained(tmp_path / "other")
        tokenizer.save_pretrained(tmp_path / "other")
        assert "no tuned k" in k_in_use("--concept", "a.json", model=tmp_path / "other")
        assert "no tuned k" in k_in_use("--concept", "a.json", "--sites", "*.mlp.*")
        assert "no tuned k" in k_in_use("--concept", "a.json", "--pool", "mean")
        assert "no tuned k" in k_in_use("--concept", write("edited.json", PETS.positives[1:]))
        (record,) = (tmp_path / "cache" / "tuned").iterdir()
        record.write_text('{"version": 1, "k"')
        assert "no tuned k" in k_in_use("--concept", "a.json")

    def test_another_programs_table_is_left_alone(self, run_tune, k_in_use, experts, tmp_path):
        rows = experts.table.to_pylist()
        lines = [f"{r['layer']}:0,{r['unit']},{r['ap']},{r['on_p50']},{r['off_mean']},note" for r in rows]
        text = "\n".join(["layer,unit,ap,on_p50,off_mean,mine", *lines])
        (path := tmp_path / "expertise.csv").write_text(text)
        status, printed, _ = run_tune("--experts", path, "--no-plot")
        assert status == 0 and "your cache" in printed and path.read_text() == text
        assert k_in_use("--experts", path) == 32

    def test_a_fine_tunes_k_stays_out_of_the_base_models_table(self, run_tune, k_in_use, table):
        before = table.read_bytes()
        assert run_tune("--experts", table, "--any-model", "--no-plot", "-k", 3)[0] == 0
        assert table.read_bytes() == before and k_in_use("--experts", table, "--any-model") == 3
        run_tune("--experts", table, "--no-plot")
        assert k_in_use("--experts", table) == 32
        status, printed, error = run_tune("--experts", table, "--any-model", "--no-plot", "-k", 5)
        assert status == 0 and "k = 5 is not recorded" in error and "recorded in" not in printed
        assert k_in_use("--experts", table, "--any-model") == 32


def test_recording_keeps_what_a_user_added_to_a_parquet_table(table):
    edited = pq.read_table(table)
    edited = edited.append_column("mine", pa.array(range(len(edited))))
    pq.write_table(edited.replace_schema_metadata(edited.schema.metadata | {b"by": b"me"}), table)
    assert record_in_table(table, Setting(), 7) and record_in_table(table, Setting(chat=True), 9)
    assert pq.read_table(table) == edited and pq.read_schema(table).metadata[b"by"] == b"me"
    assert selfcond.load_experts(table).tuned == {"completion": 7, "chat": 9}


def test_recording_keeps_a_csv_as_a_spreadsheet_saved_it(experts, tmp_path):
    experts.save(path := tmp_path / "pets.csv")
    lines = path.read_text().replace('"', "").replace(",", ";").splitlines()
    path.write_bytes(before := "".join(f"{line};café\r\n" for line in lines).encode("utf-8-sig"))
    assert record_in_table(path, Setting(), 7) and record_in_table(path, Setting(), 8)
    assert path.read_bytes().replace(b"&k_completion=8", b"") == before
    assert record_in_table(path, setting := Setting(Recipe(strength=0.5), chat=True), 9)
    assert selfcond.load_experts(path).tuned == {"completion": 8, setting.key: 9}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--kind", "aura"], "no k to tune"),
        (["--kind", "det0", "--value", "on_p50"], "forces no value"),
        (["--experts", "second.parquet"], "one concept"),
        (["--plot", "sweep.bmp"], "end the name in"),
        (["--out", "pets.parquet"], "name in .jsonl"),
        (["--words", ","], "word list is empty"),
        (["--words", "words.txt"], "words.txt"),
        (["--prompt", "A", "-n", 2], "too few texts"),
        (["--temperature", 0, "-n", 2], "only one text"),
        (["-n", 99999], "past the limit"),
        (["--max-perplexity", "nan"], "limit on perplexity"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(more, message, run_tune, table):
    status, _, error = run_tune("--experts", table, *more, "--model", table.parent)
    assert status == 1 and message in error and error.count("\n") == 1


def test_only_a_plot_that_was_asked_for_needs_matplotlib(run_tune, table, monkeypatch):
    monkeypatch.setattr(plotting, "can_plot", lambda: False)
    status, _, error = run_tune("--experts", table, "--plot", "sweep.png")
    assert status == 1 and "extra `plot`" in error
    status, _, error = run_tune("--experts", table, "--no-record")
    assert status == 0 and "no plot is saved" in error
