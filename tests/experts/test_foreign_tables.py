"""Tables that name no model, and models whose weights lie partly in an adapter."""

import pytest
import torch

import selfcond
from selfcond import SelfcondError
from selfcond.conditions.checker import ConditionChecker
from selfcond.model.identity import Identity
from selfcond.model.sites import find_sites
from tests.models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*does not record its model")
BLOCK = 9 * 32  # units


@pytest.fixture
def table(tmp_path):
    def write(model, keep=slice(None)):
        """As ml-selfcond writes it: in the model's order. The first rows are the best."""
        units = [(site.name, u) for site in find_sites(model).sites.values() for u in range(site.width)]
        rows = [f"{1 / (i + 1)},1.5,{layer}:0,{unit}" for i, (layer, unit) in enumerate(units)]
        (path := tmp_path / "expertise.csv").write_text("\n".join(["ap,on_p50,layer,unit", *rows[keep]]))
        return selfcond.load_experts(path)

    return write


@pytest.mark.parametrize(
    ("made_on", "keep", "cause"),
    [
        ({"hidden_size": 16}, slice(None), "48 units, not 96"),
        ({"hidden_size": 16}, slice(200), "48 units, not 96"),
        ({"hidden_size": 24}, slice(None, None, 2), "last tenth"),
        ({"n_inner": 64}, slice(None), "64 units, not 128"),
        ({"hidden_size": 64}, slice(None), "past the end"),
        ({"num_hidden_layers": 3}, slice(None), "unknown site"),
        ({"num_hidden_layers": 1}, slice(None), "fewer blocks"),
    ],
)
def test_all_rows_are_checked_wherever_the_condition_goes(made_on, keep, cause, table, tmp_path):
    best, checker = table(tiny_model(**made_on), keep).top(1), ConditionChecker(tiny_model())
    best.save(tmp_path / "c.parquet")
    other = selfcond.Condition.from_entries(best.layers, [5], [0], [0])
    saved = selfcond.load_condition(tmp_path / "c.parquet")
    for condition in (best, saved, selfcond.combine(other, saved), best.with_strength(0.5).any_model()):
        with pytest.raises(SelfcondError, match=cause):
            checker.check(condition)


@pytest.mark.parametrize("rows", [2 * BLOCK, BLOCK + 96, BLOCK + 50, 2 * BLOCK // 3, 96, 40])
def test_a_table_is_complete_only_with_every_unit_of_the_model(rows, table):
    model = tiny_model()
    experts, checker = table(model, slice(rows)), ConditionChecker(model)
    assert len(checker.check(experts.top(3))) == 1
    if rows == 2 * BLOCK:
        assert experts.is_complete and len(checker.check(experts.bottom(3))) == 1
    else:
        assert not experts.is_complete
        with pytest.raises(SelfcondError, match="needs every unit"):
            checker.check(experts.bottom(3))


def test_a_table_cut_at_a_blocks_end_is_found_out_by_the_model(table):
    model = tiny_model(num_hidden_layers=3)
    with pytest.raises(SelfcondError, match=f"has {2 * BLOCK} of the {3 * BLOCK}"):
        ConditionChecker(model).check(table(model, slice(2 * BLOCK)).random(3))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("family", "targets"), [("gpt2", ["c_attn", "wte"]), ("llama", "all-linear")])
@torch.no_grad()
def test_an_adapter_counts_as_it_would_when_merged(family, targets):
    peft = pytest.importorskip("peft")

    def identity():
        return Identity.of(base, find_sites(base))

    base = tiny_model(family)
    plain = identity()
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    unmerged = identity()
    with model.disable_adapter():
        assert identity() == plain != unmerged
    model.merge_adapter()
    assert identity() == unmerged
    model.unload()
    assert identity() == unmerged
