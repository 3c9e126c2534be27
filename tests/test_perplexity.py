import numpy as np
import pytest
import torch

import selfcond
from selfcond import perplexity
from selfcond.perplexity import perplexities
from tests.models import PETS, plain_hooks, snapshot, tiny_model


def texts(count=9, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(0, 256, random.integers(4, 30)).tolist() for _ in range(count)]


def reference(model, ids, first):
    with torch.no_grad():
        log_p = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    return np.exp(-np.mean([log_p[i - 1, ids[i]].item() for i in range(first, len(ids))]))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt2", {}), ("openai-gpt", {}), ("llama", {}), ("gemma2", {"final_logit_softcapping": 1.0})],
)
@pytest.mark.parametrize("most_rows", [7, 10_000])
def test_batches_equal_each_text_alone(family, settings, most_rows, monkeypatch):
    monkeypatch.setattr(perplexity, "MAX_LOGITS", most_rows * 258)
    model, given = tiny_model(family, **settings), texts()
    firsts = [1 + i % 3 for i in range(len(given))]
    expected = [reference(model, ids, first) for ids, first in zip(given, firsts, strict=True)]
    held = []
    model.get_output_embeddings().register_forward_hook(lambda m, a, out: held.append(out.numel() // 258))
    before = snapshot(model.train())
    np.testing.assert_allclose(perplexities(model, given, first_scored=firsts), expected, rtol=1e-4)
    assert max(held) <= most_rows
    assert sum(held) == sum(map(len, given)) - sum(firsts)
    assert snapshot(model) == before


@pytest.mark.parametrize(("positions", "first_forced"), [(None, 0), ("reply", 2)])
def test_condition_equals_plain_hooks(tokenizer, positions, first_forced, monkeypatch):
    monkeypatch.setattr(perplexity, "MAX_LOGITS", 50 * 258)
    model, given = tiny_model(), texts()
    condition = selfcond.find_experts(model, tokenizer, PETS).top(40, positions=positions)
    with plain_hooks(model, condition, first_forced):
        expected = [reference(model, ids, 3) for ids in given]
    np.testing.assert_allclose(
        perplexities(model, given, first_scored=3, condition=condition), expected, 1e-4
    )
    assert not np.allclose(perplexities(model, given, first_scored=3), expected, 1e-2)


def test_a_condition_on_the_prompt_needs_to_know_where_the_prompt_ends(tokenizer):
    model, given = tiny_model(), texts(3)
    condition = selfcond.find_experts(model, tokenizer, PETS).top(40, positions="prompt")
    with pytest.raises(selfcond.SelfcondError, match="first_scored"):
        perplexities(model, given, condition=condition)
    with plain_hooks(model, condition, 0, 3):
        expected = [reference(model, ids, 3) for ids in given]
    np.testing.assert_allclose(
        perplexities(model, given, first_scored=3, condition=condition), expected, 1e-4
    )


def test_a_text_with_nothing_to_score_is_nan():
    model = tiny_model()
    assert np.isnan(perplexities(model, [[], [5], [5, 6]])).tolist() == [True, True, False]
    assert perplexities(model, []).shape == (0,)


@pytest.mark.parametrize(
    ("given", "first", "message"),
    [
        ([[1, 2]], 0, "first_scored is 0"),
        ([[1, 2]], [1, 1], "one for each"),
        ([[1, 999]], 1, "vocabulary"),
        ([[1] * 300], 1, "context length"),
        (["some text"], 1, "token ids"),
    ],
)
def test_bad_input(given, first, message):
    with pytest.raises(selfcond.SelfcondError, match=message):
        perplexities(tiny_model(), given, first_scored=first)
