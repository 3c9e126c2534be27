"""Every engine and entry point forces a condition at the same positions."""

import json
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import selfcond
from selfcond import Condition, Recipe, Request, Sampling, SelfcondError, conditioned
from selfcond.catalog.parsing import parse_condition
from selfcond.catalog.resolving import apply_recipe
from selfcond.conditions.bank import UNFORCED, slot_at, slots_of_row
from selfcond.conditions.condition import ENDLESS
from selfcond.generation.generate import complete
from tests.models import plain_greedy, plain_hooks, tiny_model

PROMPT = [5, 80, 9, 200, 31]
# (positions, forced_tokens, skip_first), and what is forced after a prompt of five tokens
CASES = {
    ("all", None, False): range(ENDLESS),
    ("reply", None, False): range(4, ENDLESS),
    ("prompt", None, False): range(5),
    ("prompt", None, True): range(1, 5),
    (None, 2, False): range(7),
    ("reply", 1, True): range(4, 6),
    ("reply", 0, False): range(4, 5),
    (None, None, True): range(1, ENDLESS),
}


def placed(model):
    layer = next(n for n, _ in model.named_modules() if n.endswith(("0.mlp.down_proj", "0.mixer.out_proj")))
    shift = Condition.from_entries([layer] * 32, range(32), [1] * 32, torch.linspace(-4, 4, 32))
    return [shift.with_positions(p, forced_tokens=n, skip_first=skip) for p, n, skip in CASES]


def test_the_range_of_forced_positions():
    conditions = placed(tiny_model("llama"))
    assert [condition.forced(5) for condition in conditions] == list(CASES.values())
    assert conditions[4].forced(5, chat=True) == range(4, 7)
    assert [condition.is_everywhere for condition in conditions] == [True] + [False] * 7


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_engines_force_them(family):
    model = tiny_model(family)
    requests = [Request(PROMPT, 6, c, Sampling(temperature=0)) for c in placed(model)]
    complete(model, requests)
    for request, span in zip(requests, CASES.values(), strict=True):
        assert request.tokens == plain_greedy(model, PROMPT, 6, request.condition, span.start, span.stop)
    assert len({tuple(request.tokens) for request in requests}) > 2


@torch.no_grad()
def test_transformers_calls_and_perplexities_force_them():
    model, text = tiny_model("llama"), [*PROMPT, 7, 90, 14, 3]
    conditions = placed(model)
    ids = torch.tensor([[0, 0, *text]] * len(CASES))
    mask, places = (ids > 0).long(), torch.arange(-2, 9).clamp(min=0)[None]
    with conditioned(model, conditions, reply_start=7):
        logits = model(ids, attention_mask=mask, position_ids=places, use_cache=False).logits[:, 2:]
        new = model.generate(ids[:, :7], attention_mask=mask[:, :7], max_new_tokens=6, do_sample=False)
    for row, (condition, span) in enumerate(zip(conditions, CASES.values(), strict=True)):
        with plain_hooks(model, condition, span.start, span.stop):
            expected = model(torch.tensor([text])).logits[0]
        torch.testing.assert_close(logits[row], expected, atol=1e-4, rtol=1e-4)
        assert new[row, 7:].tolist() == plain_greedy(model, PROMPT, 6, condition, span.start, span.stop)
        loss = torch.nn.functional.cross_entropy(expected[4:-1], torch.tensor(text[5:]))
        found = selfcond.perplexities(model, [text], first_scored=5, condition=condition)
        assert found[0] == pytest.approx(loss.exp().item(), rel=1e-3)


@torch.no_grad()
def test_calls_that_cannot_be_followed_are_refused():
    model, ids = tiny_model("llama"), torch.tensor([PROMPT])
    conditions = placed(model)
    with conditioned(model, conditions[2]), pytest.raises(SelfcondError, match="reply_start"):
        model(ids)
    with conditioned(model, conditions[4]), pytest.raises(SelfcondError, match="cannot be counted"):
        model(ids[:, :1], past_key_values=model(ids, use_cache=True).past_key_values)
    for condition in conditions[1:]:
        with pytest.raises(SelfcondError, match="cannot be folded"):
            selfcond.fold(model, condition)
    with pytest.raises(SelfcondError, match="cannot be added"):
        conditions[0] + conditions[4]
    with pytest.raises(SelfcondError, match="leave forced_tokens out"):
        Recipe(positions="prompt", forced_tokens=3)


# Limits of conditions that are combined, and what each then forces after a prompt of five tokens.
MIXES = [
    {("all", 2): range(7), ("all", None): range(ENDLESS)},
    {("reply", 1): range(4, 6), ("prompt", None): range(5), (None, 3): range(8)},
    {("all", None): range(ENDLESS), ("reply", None): range(4, ENDLESS)},
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["llama", "mamba"])
@pytest.mark.parametrize("mix", MIXES)
@torch.no_grad()
def test_combined_conditions_keep_their_own_positions(mix, family, tmp_path):
    model, shift = (model := tiny_model(family)), placed(model)[0]
    torch.manual_seed(0)
    parts = [
        replace(shift, shift=4 * torch.randn(32).numpy()).with_positions(p, forced_tokens=n) for p, n in mix
    ]
    selfcond.combine(*parts).with_strength(2).save(tmp_path / "both.parquet")
    both = apply_recipe(Recipe(strength=0.5), selfcond.load_condition(tmp_path / "both.parquet"))
    with ExitStack() as stack:
        for part, span in zip(parts, mix.values(), strict=True):
            stack.enter_context(plain_hooks(model, part, span.start, span.stop))
        expected = plain_greedy(model, PROMPT, 7)
        text = torch.tensor([PROMPT + expected])
        logits = model(text, use_cache=False).logits
    requests = [Request(PROMPT, 7, c, Sampling(temperature=0, logprobs=True)) for c in (both, None, both)]
    complete(model, requests, max_rows=2)
    assert requests[0].tokens == requests[2].tokens == expected != requests[1].tokens
    losses = torch.nn.functional.cross_entropy(logits[0, 4:-1], text[0, 5:], reduction="none")
    assert [-each.logprob for each in requests[2].logprobs] == pytest.approx(losses.tolist(), abs=1e-3)
    found = selfcond.perplexities(model, text.tolist(), first_scored=5, condition=both)
    assert found[0] == pytest.approx(losses.mean().exp().item(), rel=1e-3)
    with conditioned(model, [both, None], reply_start=5):
        rows = model(text.expand(2, -1), use_cache=False).logits
        new = model.generate(text[:, :5].expand(2, -1), max_new_tokens=7, do_sample=False)
    torch.testing.assert_close(rows[:1], logits, atol=1e-4, rtol=1e-4)
    assert new[:, 5:].tolist() == [expected, requests[1].tokens]
    assert not both.is_everywhere and both.with_positions("all").is_everywhere


@torch.no_grad()
def test_a_part_that_names_no_positions_tells_chats_apart_row_by_row(tokenizer):
    model = tiny_model("llama")
    shift = placed(model)[0]
    parts = [
        shift.with_positions(None),
        shift.with_strength(-0.5),
        shift.with_positions("reply", forced_tokens=1),
    ]
    both = selfcond.combine(*parts)
    chat = selfcond.generate(model, tokenizer, "Hi", None, 1, chat=True, details=True)[0].prompt_tokens
    rows = [list(chat), list(range(5, 5 + len(chat)))]
    requests = [Request(ids, 5, both, Sampling(temperature=0), chat=ids is rows[0]) for ids in rows]
    complete(model, requests)
    with conditioned(model, both, tokenizer=tokenizer):
        new = model.generate(torch.tensor(rows), max_new_tokens=5, do_sample=False)
    assert new[:, len(chat) :].tolist() == [request.tokens for request in requests]
    with conditioned(model, both, tokenizer=tokenizer, reply_start=len(chat)):
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(new, use_cache=False).logits, model(new, use_cache=False).logits)


def test_only_files_that_use_something_new_have_the_new_version(tmp_path):
    versions = []
    for condition in placed(tiny_model("llama")):
        condition.save(tmp_path / "c.parquet")
        versions.append(json.loads(pq.read_schema(tmp_path / "c.parquet").metadata[b"selfcond"])["version"])
        assert selfcond.load_condition(tmp_path / "c.parquet").forced(5) == condition.forced(5)
    assert versions == [1, 1, 2, 2, 2, 2, 2, 2]


def test_a_request_changes_a_saved_conditions_limits():
    saved = placed(tiny_model("llama"))[5]
    asked = [{}, {"forced_tokens": 3}, {"positions": "all"}, {"positions": "prompt", "skip_first": True}]
    recipes = parse_condition([{"concept": "c"} | fields for fields in asked])
    assert [apply_recipe(r, saved).forced(5) for r in recipes] == [
        range(4, 6),
        range(4, 8),
        range(ENDLESS),
        range(1, 5),
    ]


def test_the_rule_for_slots_is_the_same_for_numbers_arrays_and_tensors():
    expected = [UNFORCED, UNFORCED, 7, 7, 7, UNFORCED]
    assert [slot_at(position, 7, 2, 5) for position in range(6)] == expected
    assert slot_at(np.arange(6), 7, 2, 5).tolist() == slot_at(torch.arange(6), 7, 2, 5).tolist() == expected
    stages = [(range(0, 2), 0), (range(3, 2**31 - 1), 4)]
    assert slots_of_row(range(-1, 5), stages).tolist() == [UNFORCED, 0, 0, UNFORCED, 4, 4]
