"""The manual's way to run lm-evaluation-harness under a condition."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import selfcond
from tests.models import PETS, tiny_model

ITEMS = [{"text": "A cat", "choices": ["naps", "is late"]}, {"text": "Is it", "choices": ["on", "a dog"]}]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("positions", "tokens"), [("all", None), ("reply", None), ("all", 2)])
def test_the_harness_scores_and_generates_under_the_condition(positions, tokens, tokenizer, monkeypatch):
    pytest.importorskip("lm_eval", reason="`make test` installs lm-eval, which the extra `dev` cannot hold")
    from datasets import Dataset, DatasetDict
    from lm_eval import evaluator

    # The harness would index its thousands of bundled tasks and list the installed packages, which is slow.
    monkeypatch.setattr(evaluator, "TaskManager", partial(evaluator.TaskManager, include_defaults=False))
    monkeypatch.setattr(evaluator, "add_env_info", lambda results: None)

    model = tiny_model()
    condition = (
        selfcond.find_experts(model, tokenizer, PETS).top(60).with_positions(positions, forced_tokens=tokens)
    )
    task = {"custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(ITEMS)), "test_split": "test"}
    task |= {"doc_to_text": "text", "metric_list": [{"metric": "acc"}]}
    choose = {
        "task": "choose",
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
    }
    write = {"task": "write", "output_type": "generate_until", "doc_to_target": "text"}
    write |= {
        "generation_kwargs": {"max_gen_toks": 5, "until": ["§"]},
        "metric_list": [{"metric": "exact_match"}],
    }
    manual = (Path(__file__).parents[1] / "docs" / "generation.md").read_text(encoding="utf-8")
    names = {"selfcond": selfcond, "model": model, "tokenizer": tokenizer, "condition": condition}
    names["tasks"] = [task | choose, task | write]
    code = re.search(r"```python\n(from lm_eval.*?)```", manual, re.S).group(1)
    exec(code.replace('["hellaswag"]', "tasks"), names)
    samples = names["results"]["samples"]
    for item, chosen, written in zip(ITEMS, samples["choose"], samples["write"], strict=True):
        texts, first = [tokenizer.encode(f"{item['text']} {c}") for c in item["choices"]], len(item["text"])
        found = selfcond.perplexities(model, texts, first_scored=first, condition=condition)
        expected = -np.log(found) * [len(ids) - first for ids in texts]
        np.testing.assert_allclose([score for score, _ in chosen["filtered_resps"]], expected, atol=1e-3)
        assert written["filtered_resps"] == selfcond.generate(model, tokenizer, item["text"], condition, 5, 0)
