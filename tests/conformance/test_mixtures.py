"""The sites of a mixture of experts."""

import pytest
import torch

import selfcond
from selfcond import Condition, SelfcondError, SelfcondWarning
from tests.conformance import plain
from tests.conformance.families import build
from tests.models import PETS, snapshot

IDS = [5, 80, 33, 7, 190, 41]
BLOCK = "model.layers.1.mlp"


def force(layer, unit, value):
    return Condition.from_entries([layer], [unit], [0.0], [value])


@pytest.mark.parametrize(("name", "router"), [("Mixtral", "gate"), ("gpt-oss", "router")])
def test_forcing_a_routers_logit_changes_the_routing_of_its_row(name, router):
    model, chosen = build(name), []
    model.get_submodule(f"{BLOCK}.experts").register_forward_pre_hook(lambda _, args: chosen.append(args[1]))
    conditions = [force(f"{BLOCK}.{router}", 2, 50.0), force(f"{BLOCK}.{router}", 2, -50.0), None]
    with selfcond.conditioned(model, conditions), torch.no_grad():
        model(torch.arange(0, 250, 3).expand(3, -1))
    always, never, free = (chosen[-1] == 2).any(1).view(3, -1)
    assert always.all() and not never.any() and free.any() and not free.all()


def test_experts_found_under_a_condition_see_the_forced_logits(tokenizer):
    model = build("Mixtral")
    with selfcond.conditioned(model, force(f"{BLOCK}.gate", 2, 7.0)), pytest.warns(SelfcondWarning):
        table = selfcond.find_experts(model, tokenizer, PETS, sites=f"{BLOCK}.gate").table
    assert [row["on_mean"] for row in table.to_pylist() if row["unit"] == 2] == [7.0]


@pytest.mark.parametrize("sites", [None, "*.q_proj"])
def test_the_warning_gives_the_share_of_weights(sites, tokenizer):
    model = build("Mixtral")
    sizes = {name: weight.numel() for name, weight in model.model.layers.named_parameters()}
    share = sum(size for name, size in sizes.items() if ".experts." in name) / sum(sizes.values())
    with pytest.warns(SelfcondWarning, match=f"2 layers with {share:.0%} of the blocks' weights"):
        selfcond.find_experts(model, tokenizer, PETS, sites=sites)


def test_a_value_folds_where_the_experts_have_a_bias():
    model = build("gpt-oss")
    condition = selfcond.combine(force(BLOCK, 3, 2.5), force(f"{BLOCK}.router", 1, 4.0))
    expected, before = plain.logits(model, IDS, condition), snapshot(model)
    with selfcond.folded(model, condition):
        torch.testing.assert_close(plain.logits(model, IDS), expected, atol=1e-4, rtol=1e-4)
    assert snapshot(model) == before


@pytest.mark.parametrize(("layer", "glob"), [(BLOCK, r"\*\.mlp,"), (f"{BLOCK}.gate", r"\*\.mlp\.gate,")])
def test_a_value_is_refused_by_name_where_they_have_none(layer, glob):
    with pytest.raises(SelfcondError, match=f"cannot hold a bias at {glob}"):
        selfcond.fold(build("Mixtral"), force(layer, 1, 2.0))


def test_a_block_that_does_more_than_add_its_experts_is_refused_and_left_as_it_was():
    model = build("Mixtral")
    model.get_submodule(f"{BLOCK}.experts").register_forward_hook(lambda module, args, z: z.flip(-1))
    before = snapshot(model)
    with pytest.raises(SelfcondError, match=f"forces {BLOCK}, a whole routed block"):
        selfcond.fold(model, selfcond.combine(force(BLOCK, 1, 0.0), force("model.layers.0.mlp", 1, 0.0)))
    assert snapshot(model) == before
