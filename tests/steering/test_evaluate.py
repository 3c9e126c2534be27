"""What `evaluate` takes from the measures that `steer` saved in a condition."""

from dataclasses import replace

import pytest

import selfcond
from selfcond import SelfcondError, SelfcondWarning
from selfcond.steering.evaluation_set import make_evaluation_set

QUICK = {"prompts": ["Hi"], "questions": [], "texts": 1, "max_new_tokens": 1}


@pytest.mark.parametrize(
    ("measures", "is_fitted"),
    [({"instruction": "Be brief."}, True), ({"way": "fit (...)"}, True), ({"way": "shift (...)"}, False)],
)
def test_a_fitted_condition_is_not_measured_on_what_it_was_fitted_to(
    measures, is_fitted, model, tokenizer, experts, monkeypatch
):
    measured = []
    monkeypatch.setattr(
        "selfcond.steering.measures.Evaluator.measure", lambda self, trials, own: measured.append(own)
    )
    condition = replace(experts.top(1), measures=measures | {"chat": True})
    for options in {"max_new_tokens": 1}, QUICK | {"prompts": ["a", "b"], "texts": 2}:
        selfcond.evaluate(model, tokenizer, condition, words=["a"], ask="", **options)
    (default, given), (fitted_to, _) = measured, make_evaluation_set(None, None, True, 0, False).halves()
    assert set(default.prompts).isdisjoint(fitted_to.prompts) == is_fitted
    assert set(default.questions).isdisjoint(fitted_to.questions) == is_fitted
    assert len(default.prompts) == 96 and default.questions and given.prompts == ["a", "b"]


def test_the_likelihood_does_not_judge_what_an_instruction_suppresses(model, tokenizer, experts):
    measures = {"instruction": "Never be rude.", "suppress": True, "chat": True, "judge_options": {}}
    with pytest.warns(SelfcondWarning, match="nothing judges it"):
        found = selfcond.evaluate(model, tokenizer, replace(experts.top(1), measures=measures), **QUICK)
    assert "presence" not in found.measures["steered"] and not found.prompt_is_better


def test_a_judge_must_be_a_function(model, tokenizer, experts):
    with pytest.raises(SelfcondError, match="give a function"):
        selfcond.evaluate(model, tokenizer, experts.top(1), judge="a/classifier", **QUICK)
