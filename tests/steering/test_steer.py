"""`steer`, `evaluate`, and the search and measures that they share with `tune`."""

import json
import random
import re
from copy import deepcopy
from dataclasses import replace
from types import MappingProxyType

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

import selfcond
from selfcond import Concept, Limits, SelfcondError
from selfcond.engine.loop import DecodeLoop
from selfcond.generation.samples import Sample
from selfcond.steering.candidates import steering_sweeps, suppression_sweeps
from selfcond.steering.detector.probe import find_probe
from selfcond.steering.evaluate import Evaluation
from selfcond.steering.evaluation_set import FRESH_SEEDS, EvaluationSet, make_evaluation_set
from selfcond.steering.judges import DetectorJudge, given_judge
from selfcond.steering.measures import Trial, bootstrap, wilson_interval
from selfcond.steering.options import METHODS, SUPPRESSING_METHODS
from selfcond.steering.search import Rule, search
from selfcond.steering.steer import SEARCH_SEEDS, find_steering
from tests.models import snapshot, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")
PROMPTS = ["Az", "So z", "If", "We z"]
WIDE = Limits(perplexity=1e6, repetition=1, ordinary=1e6)  # a random model is never fluent
TOP_10 = selfcond.Sampling(top_k=10)  # with no top-k, a random model writes every token about as often
QUICK = {"words": ["*z*"], "prompts": PROMPTS, "max_new_tokens": 3}


def sentences(letters, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(letters, k=10)) for _ in range(20)]


# With tied embeddings, a shift towards these sentences makes a random model write z.
ZEDS = Concept("zeds", sentences("zzzzzzab", 0), sentences("abcdefghijklm", 1))


@pytest.fixture(scope="module")
def model():
    model = tiny_model(initializer_range=0.02)
    model.transformer.wte.weight.data *= 5
    return model


@pytest.fixture(scope="module")
def sharp_model(model):
    """It has sharper logits, so that steering can fill a text with z, even with no top-k."""
    model = deepcopy(model)
    model.transformer.ln_f.weight.data *= 3
    return model


@pytest.fixture(scope="module")
def folder(sharp_model, tokenizer, tmp_path_factory):
    sharp_model.save_pretrained(folder := tmp_path_factory.mktemp("zeds"))
    tokenizer.save_pretrained(folder)
    classes = {"positive": ZEDS.positives, "negative": ZEDS.negatives}
    (folder / "zeds.json").write_text(json.dumps({"concept": "zeds", "sentences": classes}))
    return folder


class Scripted:
    """An evaluator that is told label -> (presence, perplexity, answers), for each evaluation set."""

    def __init__(self, first, fresh=None):
        self.results = [{"plain": (0, 10, 1)} | first, {"plain": (0, 10, 1)} | first | (fresh or {})]

    def measure(self, trials, eval_set, count=None):
        for trial in trials:
            presence, perplexity, answers = self.results[eval_set.seed][trial.label]
            for i in range(len(trial.samples), count or 40):
                trial.samples.append(Sample("p", "x", [0], [1, 2, 3]))
                trial.presences.append(float(i % 10 < 10 * presence))
                trial.losses.append((3 * np.log(perplexity), 3))
                trial.correct.append(i % 10 < 10 * answers)


def run_search(first, fresh=None, min_gain=0.0):
    eval_sets, sweeps = (EvaluationSet([], seed=0), EvaluationSet([], seed=1)), [list(map(Trial, first))]
    return search(Scripted(first, fresh), sweeps, eval_sets, ((9, 10), (2, 40)), Limits(), False, min_gain)


def faults(found):
    trial, rule, _ = found.closest[0]
    return rule.faults(trial)


def test_the_most_effect_for_its_cost_wins_and_losers_get_few_texts():
    found = run_search(
        {"faint": (0.3, 10, 1), "good": (0.8, 12, 1), "loud": (1, 18, 1), "deaf": (1, 10, 0.5)}
    )
    assert found.best.label == "good"
    assert [len(trial.samples) for trial in found.trials] == [10, 40, 40, 10]
    assert [found.rule.exceeded_limits(trial) for trial in found.trials] == [[], [], [], ["answers"]]


def test_a_winner_must_hold_on_the_fresh_set():
    first = {"weak": (0.5, 10, 1), "lucky": (0.9, 10, 1), "other": (0.8, 10, 1)}
    assert run_search(first, {"lucky": (0, 10, 1)}).best.label == "other"
    assert run_search(first, {"lucky": (0.9, 10, 0.5)}).best.label == "weak"
    assert run_search(first, dict.fromkeys(first, (0, 10, 1))).best is None
    sweep = {"faint": (0.5, 10, 1), "firm": (0.6, 15, 1), "rival": (0.5, 11, 1)}
    assert run_search(sweep, {"faint": (0, 10, 1)}).best.label == "firm"
    assert faults(run_search({"garbled": (1, 21, 1)})) == [
        "the perplexity is 2.10 times the plain model's (--max-perplexity is 2)"
    ]


@pytest.mark.parametrize(
    ("costly", "option"), [((1, 25, 1), "--max-perplexity"), ((1, 10, 0.8), "--min-answers")]
)
def test_one_set_of_texts_does_not_make_up_for_the_other(costly, option):
    for one, other in [(costly, (1, 10, 1)), ((1, 10, 1), costly)]:
        found = run_search({"only": one}, {"only": other})
        assert found.best is None and option in faults(found)[0]


def test_an_effect_beyond_chance_may_still_be_too_small():
    assert run_search({"faint": (0.2, 10, 1)}).best
    assert faults(run_search({"faint": (0.2, 10, 1)}, min_gain=0.25)) == [
        "the presence went from 0.00 to 0.20, and had to be above 0.25"
    ]


def test_the_judges_by_pattern_and_by_length():
    samples = [
        Sample("p", text, [0], [1], is_cut)
        for text, is_cut in [(" A b.", False), ("a\nb c", False), ("A", True)]
    ]
    assert given_judge(pattern=r"^A\b").rate(samples, None).tolist() == [1, 0, 1]
    assert given_judge(max_words=2).rate(samples, None).tolist() == [1, 0, 0]
    with pytest.raises(SelfcondError, match="both words and max_words"):
        given_judge(["a"], max_words=2)


def test_loops_and_blanks_exceed_limits_and_a_low_perplexity_earns_nothing():
    def trial(ids, presence, loss):
        return Trial("", None, 0, [Sample("p", "x" * len(ids), [0], ids)] * 8, [presence] * 8, [loss] * 8)

    rule = Rule(trial([1, 2, 3], 0.5, (6, 3)), Limits(), False)
    looping, blank = trial([1] * 5, 1, (0.5, 5)), trial([], 0, (0, 0))
    assert (rule.exceeded_limits(looping), rule.exceeded_limits(blank)) == (
        ["repetition"],
        ["perplexity", "empty"],
    )
    assert rule.score(looping) == pytest.approx(0.5 * 0.25)
    assert replace(rule, suppresses=True).score(trial([1, 2, 3], 0.1, (6, 3))) == pytest.approx(0.4)
    assert replace(rule, suppresses=True).score(blank) == 0


def test_perplexity_and_the_cost_on_ordinary_text_lower_the_score():
    def trial(presence, perplexity, ordinary):
        made = Trial("", None, 0, [Sample("p", "x", [0], [1, 2])], [presence], [(np.log(perplexity), 1)])
        made.ordinary_losses = [(np.log(ordinary), 1)]
        return made

    rule = Rule(trial(0.1, 10, 20), Limits(), False)
    assert rule.score(trial(0.9, 20, 20)) == pytest.approx(0.8 / 2)
    assert rule.score(trial(0.9, 10, 25)) == pytest.approx(0.8 * 20 / 25)


def test_intervals():
    assert wilson_interval(np.arange(10) < 8) == pytest.approx(
        (0.8, 0.4902, 0.9433), abs=1e-4
    )  # Wilson's, as tabulated
    assert wilson_interval(np.zeros(96)).high == pytest.approx(0.0385, abs=1e-4)
    values = np.random.default_rng(1).normal(size=400)
    assert bootstrap(np.asarray, values)[1:] == pytest.approx(
        values.mean() + np.array([-0.098, 0.098]), abs=0.02
    )
    assert bootstrap(np.subtract, values + 1, values) == pytest.approx((1, 1, 1))  # pairs stay together


@pytest.mark.parametrize("chat", [False, True])
def test_the_fresh_set_shares_nothing_with_the_search(chat):
    first, fresh = make_evaluation_set(None, None, chat, 0, True).halves()
    for part in ("prompts", "questions", "ordinary"):
        assert not set(getattr(first, part)) & set(getattr(fresh, part))
    assert (len(set(fresh.prompts)), len(fresh.questions)) == (96 if chat else 48, 32 * chat)


def test_evaluate_measures_the_texts_that_generate_gives(model, tokenizer, tmp_path):
    condition, rater = selfcond.find_contrast(model, tokenizer, ZEDS).shift(1, 3), tiny_model(seed=1)
    asked = {
        "questions": ["Why? | *z*", "How? | *nothing*"],
        "ask": "z: {prompt}",
        "rater": (rater, tokenizer),
    }
    found = selfcond.evaluate(model, tokenizer, condition, texts=8, seed=3, **QUICK, **asked)
    for name, forced, start in [("plain", None, ""), ("steered", condition, ""), ("prompted", None, "z: ")]:
        texts = selfcond.generate(model, tokenizer, [start + p for p in PROMPTS * 2], forced, 3, seed=3)
        assert [sample.text for sample in found.trials[name].samples] == texts
        assert found.measures[name]["presence"].value == np.mean(["z" in text.lower() for text in texts])
        losses = []
        for prompt, text in zip(PROMPTS * 2, texts, strict=True):
            ids = torch.tensor(tokenizer.encode(prompt + text) if text.strip() else [0])
            each = torch.nn.functional.cross_entropy(
                rater(ids[None]).logits[0, :-1], ids[1:], reduction="none"
            )
            losses += each[len(prompt) - 1 :].tolist()
        assert found.measures[name]["perplexity"].value == pytest.approx(np.exp(np.mean(losses)), rel=1e-3)
    assert found.trials["steered"].correct == [True, False]
    assert (
        found.measures["steered"]["ordinary_ratio"].low > 1 == found.measures["plain"]["ordinary_ratio"].value
    )
    found.save(tmp_path / "found.json")
    saved = json.loads((tmp_path / "found.json").read_text())
    assert saved["steered"]["presence"] == found.measures["steered"]["presence"]._asdict()


def test_steer_confirms_a_condition_that_works_and_suppress_removes_the_concept(model, tokenizer, tmp_path):
    def present(condition, prompt, tokens=3):
        texts = selfcond.generate(model, tokenizer, [prompt] * 40, condition, tokens, top_k=10, seed=9)
        return np.mean(["z" in text for text in texts])

    before = snapshot(model)
    plain = QUICK | {"prompts": ["So", "If", "We", "A"], "sampling": TOP_10}
    condition = selfcond.steer(model, tokenizer, ZEDS, limits=WIDE, **plain)
    assert snapshot(model) == before
    assert present(condition, "Oh", 8) > present(None, "Oh", 8) + 0.3
    condition.save(tmp_path / "zeds.parquet")
    assert selfcond.load_condition(tmp_path / "zeds.parquet").measures == condition.measures
    assert condition.with_strength(0.5).measures is None
    found = find_steering(model, tokenizer, ZEDS, False, True, limits=WIDE, **plain | {"prompts": None})
    assert present(found.condition, "zzazz") < present(None, "zzazz") / 2


@pytest.mark.parametrize("suppress", [False, True])
def test_a_search_keeps_one_engine_and_gets_the_same_result_without_it(
    suppress, sharp_model, tokenizer, monkeypatch
):
    model = sharp_model

    def own_judge(texts):  # it needs the model, so no engine can be kept open
        return DetectorJudge(model, tokenizer, probe)(texts)

    opened, start = [], DecodeLoop.__init__
    monkeypatch.setattr(DecodeLoop, "__init__", lambda *arguments: opened.append(start(*arguments)))
    probe = find_probe(model, tokenizer, ZEDS)
    options = {
        "limits": WIDE,
        "ways": ["shift"],
        "foldable": True,
        "sampling": TOP_10,
        "max_new_tokens": 8,
        "prompts": ["zzz" if suppress else "So"],
    }
    kept = find_steering(
        model, tokenizer, ZEDS, False, suppress, judge=DetectorJudge(model, tokenizer, probe), **options
    )
    assert len(opened) == 1
    apart = find_steering(model, tokenizer, ZEDS, False, suppress, judge=own_judge, **options)
    assert len(opened) > 2
    for name, estimate in kept.evaluation.measures["steered"].items():
        assert apart.evaluation.measures["steered"][name] == pytest.approx(estimate, rel=1e-3)


def test_by_default_a_winner_is_confirmed_on_longer_texts_as_generate_samples_them(sharp_model, tokenizer):
    model = sharp_model
    options = {"words": ["*z*"], "prompts": ["So", "If"], "limits": WIDE}
    found = find_steering(model, tokenizer, ZEDS, ways=["shift"], foldable=True, **options)
    samples, seed = found.evaluation.trials["steered"].samples, SEARCH_SEEDS + FRESH_SEEDS
    assert found.condition.measures["max_new_tokens"] == 64
    assert max(len(sample.ids) for sample in found.search.best.samples) == 32
    texts = selfcond.generate(model, tokenizer, ["If"] * 4, found.condition, 64, seed=seed)
    assert [sample.text for sample in samples[:4]] == texts
    nearly_full = "x" * (model.config.n_positions - 5)
    evaluation = selfcond.evaluate(model, tokenizer, found.condition, prompts=[nearly_full], texts=1, ask="")
    assert evaluation.settings["max_new_tokens"] == 5


def test_every_field_of_the_sampling_is_followed_and_saved(model, tokenizer, tmp_path):
    bias = MappingProxyType({np.int64(tokenizer.convert_tokens_to_ids("q")): np.float32(2)})
    fields = {"temperature": np.float32(0.5), "top_k": np.int64(0), "top_p": 0.9, "min_p": 0.01}
    fields |= {
        "logit_bias": bias,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.1,
        "frequency_penalty": 0.1,
    }
    sampling = selfcond.Sampling(**fields, logprobs=True, top_logprobs=2, echo=True)
    options = QUICK | {"prompts": ["So"], "sampling": sampling}
    selfcond.steer(model, tokenizer, ZEDS, ways=["shift"], limits=WIDE, **options).save(
        tmp_path / "c.parquet"
    )
    condition = selfcond.load_condition(tmp_path / "c.parquet")
    found = selfcond.evaluate(model, tokenizer, condition, texts=8, **options)
    found.save(tmp_path / "found.json")
    texts = selfcond.generate(model, tokenizer, ["So"] * 8, condition, 3, **fields)
    assert [sample.text for sample in found.trials["steered"].samples] == texts
    assert condition.measures["sampling"] == json.loads((tmp_path / "found.json").read_text())["sampling"]
    assert list(condition.measures["sampling"]["logit_bias"].values()) == [2]
    with pytest.raises(SelfcondError, match=r"give a selfcond\.Sampling"):
        selfcond.evaluate(model, tokenizer, condition, sampling={"top_k": 10})


def test_shifts_are_fitted_unless_the_model_gives_no_gradients(sharp_model, tokenizer, monkeypatch):
    monkeypatch.setattr("selfcond.steering.candidates.FIT_STEPS", 50)  # A random model needs a large shift.
    model = sharp_model
    options = QUICK | {"prompts": ["So", "If"], "sampling": TOP_10, "limits": WIDE, "max_new_tokens": 8}
    found = find_steering(model, tokenizer, ZEDS, ways=["fit"], **options)
    texts = selfcond.generate(model, tokenizer, ["So", "If"] * 10, found.condition, 8, top_k=10)
    plain = selfcond.generate(model, tokenizer, ["So", "If"] * 10, None, 8, top_k=10)
    assert "".join(texts).count("z") > "".join(plain).count("z") + 10
    settings = found.condition.measures
    assert settings["way"].startswith("fit (") and settings["limits"]["perplexity"] == WIDE.perplexity
    assert "words" in settings["judge"] and "probe" in settings["search_judge"]
    with torch.inference_mode():
        frozen = deepcopy(model)
    with pytest.warns(selfcond.SelfcondWarning, match=r"fit was left out: .* no gradients"):
        labels = [trial.label for trial in find_steering(frozen, tokenizer, ZEDS, **options).search.trials]
    assert {label.split()[0] for label in labels} == {"shift", "overwrite", "sum", "transport"}
    with pytest.raises(SelfcondError, match="gives no gradients"):
        find_steering(frozen, tokenizer, ZEDS, ways=["fit"], **options)


@pytest.mark.parametrize(("suppress", "is_better"), [(False, True), (True, False)])
def test_an_evaluation_says_when_the_prompt_is_better(suppress, is_better):
    shares = {"plain": 0.5, "steered": 0.2, "prompted": 0.8}
    trials = {name: Trial(name, presences=[share]) for name, share in shares.items()}
    evaluation = Evaluation("zeds", trials, {"suppress": suppress})
    assert evaluation.summary()["prompt_is_better"] == ("prompt did better" in repr(evaluation)) == is_better


def test_a_bundled_concept_does_not_judge_another_of_its_name(model, tokenizer):
    condition = selfcond.find_experts(model, tokenizer, replace(ZEDS, name="football")).top(5)
    with pytest.warns(selfcond.SelfcondWarning, match="give --concept"):
        found = selfcond.evaluate(model, tokenizer, condition, texts=2, max_new_tokens=2, ask="")
    assert "presence" not in found.measures["steered"]


@pytest.mark.parametrize(("foldable", "positions"), [(False, "reply"), (True, "all")])
def test_candidates_for_chat_state_their_positions(foldable, positions, model, tokenizer):
    contrast = selfcond.find_contrast(model, tokenizer, ZEDS)
    found = steering_sweeps(contrast, METHODS, True, foldable)
    found += suppression_sweeps(contrast, SUPPRESSING_METHODS, True, foldable, lambda condition: False)
    assert {trial.condition.positions for trials in found for trial in trials} == {positions}


def test_a_candidates_label_tells_how_to_make_it(tokenizer):
    contrast = selfcond.find_contrast(tiny_model(num_hidden_layers=3), tokenizer, ZEDS)
    trials = [trial for sweep in steering_sweeps(contrast, ["shift"], False, True) for trial in sweep]
    trial = next(trial for trial in trials if "at blocks 1, 2," in trial.label)
    first, second = map(float, re.findall(r"\d+\.\d+", trial.label))
    assert trial.condition.table == (contrast.shift(1, first) + contrast.shift(2, second)).table


def test_a_candidate_names_its_method_only_if_it_uses_it_as_published(model, tokenizer):
    contrast = selfcond.find_contrast(model, tokenizer, ZEDS)
    trials = [trial for sweep in steering_sweeps(contrast, METHODS, False, False) for trial in sweep]
    assert {trial.single_method for trial in trials} == {None, "shift", "overwrite", "transport"}
    for trial in trials:
        assert (trial.single_method is None) == bool(re.search(r"^sum|blocks", trial.label))


def test_labels_that_mean_nothing_give_no_condition(model, tokenizer):
    noise = Concept("noise", sentences("abcdefgh", 2), sentences("abcdefgh", 3))
    with pytest.raises(SelfcondError, match="does not tell its positives"):
        selfcond.steer(model, tokenizer, noise)


def test_the_commands(cli, folder, tmp_path):
    out = tmp_path / "zeds.parquet"
    shared = [
        "--model",
        folder,
        "--max-new-tokens",
        8,
        "--prompt",
        "So",
        "--prompt",
        "If",
        "-q",
        "--top-k",
        10,
    ]
    steer = ["steer", folder / "zeds.json", *shared, "--out", out, "--ways", "shift", "--foldable"]
    status, printed, error = cli(*steer, "--pattern", "zebra")
    assert (
        "the presence went from 0.00 to 0.00" in printed and "prompted" in printed and "Prompt: So" in printed
    )
    assert status == 1 and "no condition was found for zeds" in error and not out.exists()
    status, printed, error = cli(*steer, "--max-perplexity", 1e6, "--max-repetition", 1)
    assert status == 0 and "the method shift (" in printed, error
    assert "mean difference is added" in printed and "\n  presence  " in printed and "gradient" not in printed
    assert "prompted" in printed and "--max-perplexity 1e+06, --max-repetition 1, --max-empty 0.1." in printed
    assert selfcond.load_condition(out).is_everywhere
    status, printed, error = cli(
        "evaluate", *shared, "--condition", out, "--texts", 20, "--out", tmp_path / "e.json"
    )
    saved = json.loads((tmp_path / "e.json").read_text())
    assert status == 0 and "prompted" in printed, error
    assert saved["steered"]["presence"]["value"] > saved["plain"]["presence"]["value"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["football", "--out", "x.csv"], "end its name in .parquet"),
        (["football", "--ways", "aura"], "unknown method"),
        (["football", "--writer", "other"], "either a concept"),
        (["football", "--questions", "questions.txt"], "not a question with its answer"),
        (["football", "--min-answers", 2], "share of answers"),
        (["--about", "cooking", "--out", "questions.parquet"], "not a concept"),
        (["football", "--pattern", "(a"], "not a regular expression"),
        (["missing.json"], "missing.json"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(more, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("questions.txt", "questions.json"):
        (tmp_path / name).write_text("Where is Rome?\n")
    status, _, error = cli("steer", "--model", tmp_path, "--out", "x.parquet", *more)
    assert status == 1 and message in error and error.count("\n") == 1


def test_a_classifier_judges_by_its_label(tokenizer, folder, tmp_path):
    config = AutoConfig.from_pretrained(folder, id2label={0: "NO", 1: "YES"})
    torch.manual_seed(0)
    classifier = AutoModelForSequenceClassification.from_config(config).eval()
    classifier.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    texts = [text[: 2 + i] for i, text in enumerate(ZEDS.negatives)]
    expected = [classifier(torch.tensor([tokenizer.encode(text)])).logits.argmax().item() for text in texts]
    assert (
        selfcond.ClassifierJudge(str(tmp_path), "yes")(texts).tolist() == expected and len(set(expected)) == 2
    )
    with pytest.raises(SelfcondError, match="use one of no, yes"):
        selfcond.ClassifierJudge(str(tmp_path), "maybe")
    with pytest.raises(SelfcondError, match="not a trained classifier"):
        selfcond.ClassifierJudge(str(folder), "yes")


def test_a_chat_concept_is_fitted_in_rounds(tokenizer, monkeypatch):
    monkeypatch.setattr("selfcond.steering.rejection_sampling.MAX_ROUNDS", 3)
    monkeypatch.setattr("selfcond.steering.rejection_sampling.LEARNING_RATE", 0.5)
    model = tiny_model(initializer_range=0.02)
    model.transformer.wte.weight.data *= 5
    options = {
        "prompts": ["So", "If"],
        "questions": [],
        "sampling": TOP_10,
        "limits": WIDE,
        "max_new_tokens": 3,
    }
    found = find_steering(model, tokenizer, ZEDS, True, ways=["fit"], pattern="z", **options)
    texts = selfcond.generate(
        model, tokenizer, ["Oh"] * 40, [None, found.condition] * 20, 3, top_k=10, chat=True
    )
    assert "".join(texts[1::2]).count("z") > "".join(texts[::2]).count("z") + 10
    assert found.condition.positions == "reply"
