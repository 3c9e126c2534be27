"""`steer` with an instruction or with examples, on a tiny random model."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch

import selfcond
from selfcond import SelfcondError
from selfcond.generation.samples import Sample
from selfcond.steering import rejection_sampling
from selfcond.steering.examples import read_examples
from selfcond.steering.instruction import EMPTY_ORDER, NEUTRAL, LikelihoodJudge, with_instruction
from selfcond.steering.measures import Trial
from selfcond.steering.search import Rule
from tests.models import EOS, snapshot, tiny_model

WIDE = selfcond.Limits(perplexity=1e6, repetition=1)  # A random model is never fluent.
QUICK = {"prompts": ["So", "If", "We", "Az"], "questions": [], "max_new_tokens": 3, "limits": WIDE}
QUICK |= {"sampling": selfcond.Sampling(top_k=10)}
PAIRS = [(f"Hi {i}", "z" * (3 + i)) for i in range(10)]


@pytest.fixture(scope="module")
def model():
    model = tiny_model(initializer_range=0.02)
    model.transformer.wte.weight.data *= 5
    return model


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(rejection_sampling, "MAX_ROUNDS", 4)
    monkeypatch.setattr(rejection_sampling, "LEARNING_RATE", 0.5)  # A random model needs large shifts.


def share(model, tokenizer, condition, letters):
    """The share of replies to a new message that have any of the letters."""
    replies = selfcond.generate(model, tokenizer, ["Oh"] * 64, condition, 3, chat=True, top_k=10)
    return np.mean([bool(set(reply) & set(letters)) for reply in replies])


def test_an_instruction_becomes_a_condition_that_evaluate_measures_alike(model, tokenizer, tmp_path):
    before = snapshot(model)
    condition = selfcond.steer(model, tokenizer, instruction="Use digits.", pattern="[0-9]", **QUICK)
    assert snapshot(model) == before
    condition.save(tmp_path / "digits.parquet")
    saved = selfcond.load_condition(tmp_path / "digits.parquet")
    assert (saved.name, saved.positions, saved.is_for_chat) == ("use_digits", "reply", True)
    assert share(model, tokenizer, saved, "0123456789") > share(model, tokenizer, None, "0123456789") + 0.25

    evaluation = selfcond.evaluate(
        model, tokenizer, saved, None, prompts=["Oh"], questions=[], texts=2, max_new_tokens=3
    )
    assert evaluation.settings["judge"] == "the pattern [0-9]"
    assert "system: Use digits." in tokenizer.decode(evaluation.trials["prompted"].samples[0].prompt_ids)
    assert "system" not in tokenizer.decode(evaluation.trials["steered"].samples[0].prompt_ids)
    with pytest.raises(SelfcondError, match="carries no detector"):
        selfcond.score(model, tokenizer, saved, ["12"])


def test_a_word_is_avoided_at_every_position_if_the_condition_must_fold(model, tokenizer):
    options = QUICK | {
        "words": ["*:*"],
        "suppress": True,
        "foldable": True,
    }  # The model repeats "assistant:".
    condition = selfcond.steer(model, tokenizer, instruction="No colons.", **options)
    assert condition.is_everywhere
    assert share(model, tokenizer, condition, ":") < share(model, tokenizer, None, ":") - 0.25


def test_the_likelihood_judge_agrees_with_plain_forward_passes(model, tokenizer):
    def log_probability(system, reply):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "So"}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(1)[range(len(reply)), reply].sum().item()

    samples = [Sample("So", "x", [5], [70, 71], is_cut) for is_cut in (True, False)]
    expected = [
        log_probability("Be odd.", r) - log_probability(NEUTRAL, r) for r in ([70, 71], [70, 71, EOS])
    ]
    assert LikelihoodJudge(model, tokenizer, "Be odd.").log_odds(samples, None) == pytest.approx(
        expected, abs=1e-4
    )


def test_with_no_judge_the_result_says_that_obedience_was_not_checked(model, tokenizer, monkeypatch):
    def log_odds(self, samples, engine, control):
        """No instruction moves a random model, so digits stand for the replies that it favours."""
        return np.array([9.0 * any(c.isdigit() for c in sample.text) for sample in samples])

    monkeypatch.setattr(LikelihoodJudge, "log_odds", log_odds)
    monkeypatch.setattr(rejection_sampling, "MIN_AFFECTED", 0.02)
    found = selfcond.find_steering(model, tokenizer, instruction="Be odd.", **QUICK)
    again = selfcond.evaluate(
        model, tokenizer, found.condition, prompts=["Oh"], questions=[], texts=2, max_new_tokens=3
    )
    assert all("Nothing checked that the replies obey" in repr(own) for own in (found.evaluation, again))

    # Replies that are gibberish under the system prompt are no goal to reproduce.
    monkeypatch.setattr(Trial, "perplexity", property(lambda self: 1e8 if self.label == "prompted" else 10.0))
    monkeypatch.setattr(
        rejection_sampling.Fitter, "fit", lambda *args, **options: pytest.fail("it was fitted")
    )
    with pytest.raises(SelfcondError, match="may be gibberish"):
        selfcond.steer(model, tokenizer, instruction="Be odd.", **QUICK)


def test_with_no_judge_an_instruction_must_do_more_than_an_empty_order(model, tokenizer, monkeypatch):
    def log_odds(self, samples, engine, control):
        return np.full(len(samples), 0.0 if control == EMPTY_ORDER else 9.0)

    monkeypatch.setattr(LikelihoodJudge, "log_odds", log_odds)
    with pytest.raises(SelfcondError, match=r"barely changes .* 0 of 40 prompts"):
        selfcond.steer(model, tokenizer, instruction="Be odd.", **QUICK)


@pytest.mark.parametrize(
    ("judge", "cause"), [(["--pattern", "zebra"], "does not follow"), ([], "barely changes")]
)
def test_an_instruction_that_cannot_work_fails_before_any_fit(
    cli, model, tokenizer, tmp_path, monkeypatch, judge, cause
):
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr(
        rejection_sampling.Fitter, "fit", lambda *args, **options: pytest.fail("it was fitted")
    )
    status, printed, error = cli(
        *(
            "steer",
            "--instruction",
            "Say zebra.",
            "--model",
            tmp_path,
            "--out",
            tmp_path / "z.parquet",
            *judge,
        ),
        *("--prompt", "So", "--max-new-tokens", 3, "-q"),
    )
    assert status == 1 and cause in error and "Prompt: So\n  Reply: " in printed
    assert not (tmp_path / "z.parquet").exists()


def test_examples_become_a_condition_that_carries_their_probe(cli, model, tokenizer, tmp_path):
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "z.csv").write_text("prompt,reply\n" + "".join(f"{p},{r}\n" for p, r in PAIRS))
    (tmp_path / "questions.txt").write_text("Why? | zebra\nHow? | zebra\n")
    status, printed, error = cli(
        *("steer", "--examples", tmp_path / "z.csv", "--model", tmp_path, "--out", tmp_path / "z.parquet"),
        *("--prompt", "So", "--max-new-tokens", 5, "--top-k", 3, "--questions", tmp_path / "questions.txt"),
        *("--max-perplexity", 1e6, "--max-repetition", 1),
    )
    assert status == 0, printed
    assert "examples as earlier turns" in printed and "fitting" in error
    saved = selfcond.load_condition(tmp_path / "z.parquet")
    assert share(model, tokenizer, saved, "z") > 0.5 > share(model, tokenizer, None, "z")
    like, unlike = selfcond.score(model, tokenizer, saved, ["zzzzz", "a:b:c"])
    assert like > unlike


def test_every_layout_gives_the_same_examples(tmp_path):
    chats = [[{"role": "user", "content": p}, {"role": "assistant", "content": r}] for p, r in PAIRS]
    files = {
        "a.csv": "Reply;Prompt\r\n" + "".join(f"{r} ;{p}\r\n" for p, r in PAIRS),
        "b.jsonl": "\n".join(json.dumps({"prompt": p, "completion": r}) for p, r in PAIRS),
        "c.jsonl": "\n".join(json.dumps({"messages": chat}) for chat in chats),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for given in PAIRS, chats, *(tmp_path / name for name in files):
        assert read_examples(given) == [(chat[:1], chat[1]["content"]) for chat in chats]
    (tmp_path / "d.csv").write_text("prompt,answers\na,b\n")
    with pytest.raises(SelfcondError, match="reply"):
        read_examples(tmp_path / "d.csv")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one"),
        ({"instruction": "a", "concept": "football"}, "exactly one"),
        ({"instruction": " "}, "say in words"),
        ({"instruction": "a", "ways": ["shift"]}, "only be fitted"),
        ({"instruction": "a", "suppress": True}, "what to suppress"),
        ({"examples": PAIRS[:3]}, "too few"),
        ({"examples": [*PAIRS, ("a", " ")]}, "example 11: the reply is blank"),
        ({"examples": [[{"role": "user", "content": "a"}]]}, "then the assistant's"),
        ({"examples": [[{"role": "human", "content": "a"}]]}, "a role is 'human'"),
        ({"examples": [[{"role": "User", "content": None}]]}, "user's message is blank"),
    ],
)
def test_bad_input_is_refused(model, tokenizer, options, message):
    with pytest.raises(SelfcondError, match=message):
        selfcond.steer(model, tokenizer, **options)


def test_a_model_needs_a_chat_template_and_gradients_but_no_system_role(model, tokenizer):
    other = deepcopy(tokenizer)
    other.chat_template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    assert with_instruction(other, "Be odd.")("So") == "Be odd.\n\nSo"
    other.chat_template = None
    with pytest.raises(SelfcondError, match="no chat template"):
        selfcond.steer(model, other, instruction="a")
    with torch.inference_mode():
        frozen = tiny_model()
    with pytest.raises(SelfcondError, match="no gradients"):
        selfcond.steer(frozen, tokenizer, instruction="a", pattern=".", **QUICK)


def test_rewarding_a_forbidden_word_gives_a_warning(model, tokenizer):
    with pytest.warns(selfcond.SelfcondWarning, match="add --suppress"), pytest.raises(SelfcondError):
        selfcond.steer(model, tokenizer, instruction="Never say zebra.", words=["zebra"], **QUICK)


def test_perplexity_can_be_a_limit_that_takes_no_part_in_the_score():
    def trial(presence, perplexity):
        sample = Sample("p", "x", [0], [1, 2])
        return Trial("", samples=[sample], presences=[presence], losses=[(np.log(perplexity), 1)])

    usual, undiscounted = (Rule(trial(0, 10), selfcond.Limits(), False, 0, own) for own in (True, False))
    assert (usual.score(trial(0.9, 18)), undiscounted.score(trial(0.9, 18))) == pytest.approx((0.5, 0.9))
    assert undiscounted.exceeded_limits(trial(0.9, 21)) == ["perplexity"]


def test_no_limit_is_claimed_that_was_not_in_force():
    def trial(tokens, correct):
        sample = Sample("p", "x", [0], [1])
        return Trial("", samples=[sample], presences=[correct], losses=[(tokens, tokens)], correct=[correct])

    # A reply of one token has no perplexity, and the plain model has no right answer to lose.
    rule, one_word = Rule(trial(3, False), selfcond.Limits(), False), trial(0, True)
    assert rule.in_force(one_word) == {"repetition", "empty"}
    assert not rule.exceeded_limits(one_word) and rule.score(one_word) == 1
    rule = Rule(trial(3, True), selfcond.Limits(fluent_below=50), False)
    assert rule.in_force(trial(3, True)) == {"fluent_below", "repetition", "empty", "answers"}


def test_thinking_is_turned_off_in_every_prompt(model, tokenizer):
    thinker = deepcopy(tokenizer)
    thinker.chat_template += "{% if enable_thinking is false %}~{% endif %}"
    found = selfcond.find_steering(model, thinker, instruction="Use digits.", pattern="[0-9]", **QUICK)
    again = selfcond.evaluate(
        model, thinker, found.condition, prompts=["Oh"], questions=[], texts=1, max_new_tokens=1
    )
    for evaluation in found.evaluation, again:
        assert evaluation.settings["thinking_off"]
        assert all(thinker.decode(t.samples[0].prompt_ids).endswith("~") for t in evaluation.trials.values())
    assert "~" not in thinker.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)


def test_replies_are_begun_with_a_mark_that_the_pattern_asks_for(model, tokenizer, monkeypatch):
    def fit(self, examples, *args, **options):
        raise SelfcondError(f"starts: {sorted({tokenizer.decode(e.reply[:2]) for e in examples})}")

    monkeypatch.setattr(rejection_sampling.Fitter, "fit", fit)
    with pytest.raises(SelfcondError, match=r"starts: \['1\.'\]"):
        selfcond.steer(model, tokenizer, instruction="Use a list.", pattern=r"^1\.", **QUICK)
