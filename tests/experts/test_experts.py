import csv
import dataclasses
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import selfcond
from selfcond import Condition, SelfcondError, SelfcondWarning
from tests.models import PETS, tiny_model


@pytest.fixture(scope="module")
def experts(tokenizer):
    return selfcond.find_experts(tiny_model(), tokenizer, PETS)


def entries(condition):
    return {(row["layer"], row["unit"]): (row["scale"], row["shift"]) for row in condition.table.to_pylist()}


def force(model, condition):
    with selfcond.conditioned(model, condition):
        return model(torch.tensor([[1, 2, 3]])).logits


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_a_table_comes_back_whole(suffix, experts, tmp_path):
    saved = dataclasses.replace(experts, concept="=SUM(1, 2)", group="'x", tuned={"chat": 7})
    saved.save(tmp_path / f"t{suffix}")
    loaded = selfcond.load_experts(tmp_path / f"t{suffix}")
    assert vars(loaded) == vars(saved)
    assert [path.name for path in tmp_path.iterdir()] == [f"t{suffix}"]


def test_the_csv_is_plain_and_holds_no_formula(experts, tmp_path):
    dataclasses.replace(experts, concept="=1+1").save(tmp_path / "t.csv")
    with open(tmp_path / "t.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {"ap", "off_mean", "on_p50", "on_p90", "layer", "unit", "concept", "group"} <= rows[0].keys()
    assert (len(rows), rows[0]["concept"]) == (len(experts), "'=1+1")


def test_a_csv_resaved_by_a_spreadsheet_loads_the_same(experts, tmp_path):
    experts.save(tmp_path / "t.csv")
    with open(tmp_path / "t.csv", newline="") as file:
        header, *rows = csv.reader(file)
    rows = [[cell.replace(".", ",") if 2 <= i < 8 else cell for i, cell in enumerate(row)] for row in rows]
    with open(tmp_path / "t.csv", "w", newline="", encoding="utf-16") as file:
        csv.writer(file, delimiter=";").writerows([["Experts"], [], [h.upper() for h in header], *rows, []])
    assert vars(selfcond.load_experts(tmp_path / "t.csv")) == vars(experts)


def test_ml_selfconds_csv_loads_and_forces_its_median(tmp_path):
    (tmp_path / "expertise.csv").write_text(
        "ap,off_mean,on_p50,on_p90,layer,unit,uuid,concept,group\n"
        "0.5,0.1,1.5,2,transformer.h.0.mlp.c_fc:0,3,0,cat-1_05_00__,sense\n"
        "0.9,0.2,2.5,3,transformer.h.1.mlp.c_fc:0,100,1,cat-1_05_00__,sense\n"
    )
    with pytest.warns(SelfcondWarning, match="does not record its model"):
        loaded = selfcond.load_experts(tmp_path / "expertise.csv")
    assert loaded.concept == "cat-1_05_00__"
    assert entries(loaded.top(1)) == {("transformer.h.1.mlp.c_fc", 100): (0, 2.5)}
    with pytest.raises(SelfcondError, match="no column on_mean"):
        loaded.top(1, "on_mean")
    with pytest.raises(SelfcondError, match="unit 100, past the end"):
        force(tiny_model(hidden_size=16), loaded.top(1))
    with pytest.raises(SelfcondError, match="unknown site"):
        force(tiny_model("llama"), loaded.top(1))


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
@pytest.mark.parametrize("kept", [0, 30, 5000, -9])
def test_an_empty_or_cut_file_is_refused(suffix, kept, experts, tmp_path):
    experts.save(path := tmp_path / f"t{suffix}")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(SelfcondError, match=f"t{suffix}"):
        selfcond.load_experts(path)


def test_a_csv_that_lost_rows_says_so_and_counts_as_cut(experts, tmp_path):
    experts.save(path := tmp_path / "t.csv")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:11]))
    with pytest.warns(SelfcondWarning, match="576 rows and holds 10"):
        assert not selfcond.load_experts(path).is_complete


def test_a_newer_format_and_the_wrong_kind_are_refused(experts, tmp_path):
    header = json.dumps({"kind": "experts", "version": 3})
    pq.write_table(experts.table.replace_schema_metadata({"selfcond": header}), tmp_path / "new.parquet")
    with pytest.raises(SelfcondError, match="format version 3"):
        selfcond.load_experts(tmp_path / "new.parquet")
    experts.top(3).save(tmp_path / "condition.parquet")
    with pytest.raises(SelfcondError, match="kind 'condition'"):
        selfcond.load_experts(tmp_path / "condition.parquet")


def rounded(model, levels):
    for weight in model.parameters():
        step = weight.data.abs().max() / levels + 1e-9
        weight.data = (weight.data / step).round() * step
    return model


@pytest.mark.parametrize("change", [torch.nn.Module.half, torch.nn.Module.bfloat16, lambda m: rounded(m, 7)])
def test_a_table_follows_its_model_to_another_dtype_or_quantisation(change, experts):
    assert force(change(tiny_model()), experts.top(5)).isfinite().all()


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_a_table_is_refused_on_another_model_unless_overridden(suffix, experts, tokenizer, tmp_path):
    experts.save(tmp_path / f"t{suffix}")
    loaded, other = selfcond.load_experts(tmp_path / f"t{suffix}"), tiny_model(seed=1)
    with pytest.raises(SelfcondError, match="other weights"):
        force(other, loaded.top(5))
    with pytest.raises(SelfcondError, match="other weights"):
        selfcond.generate(other, tokenizer, ["A"], loaded.top(5))
    assert not force(other, loaded.any_model().top(5)).equal(force(other, None))
    with pytest.raises(SelfcondError, match="other names or shapes"):
        force(tiny_model(num_hidden_layers=3), loaded.any_model().top(5))


def test_each_kind_of_condition_has_its_formula(experts):
    rows = experts.table.to_pylist()

    def expect(chosen, scale, shift):
        return {(r["layer"], r["unit"]): pytest.approx((scale(r), shift(r)), abs=1e-6) for r in chosen}

    assert entries(experts.top(5)) == expect(rows[:5], lambda r: 0, lambda r: r["on_mean"])
    assert entries(experts.top(5, "on_p90", strength=0.25)) == expect(
        rows[:5], lambda r: 0.75, lambda r: r["on_p90"] / 4
    )
    assert entries(experts.bottom(5)) == expect(rows[-5:], lambda r: 0, lambda r: r["on_mean"])
    by_auroc = sorted(rows, key=lambda r: -r["auroc"])
    assert entries(experts.det0(9)) == expect(by_auroc[:9], lambda r: 0, lambda r: 0)
    above = [r for r in rows if r["auroc"] > 0.5]
    assert entries(experts.aura()) == expect(above, lambda r: 1 - 2 * (r["auroc"] - 0.5), lambda r: 0)
    assert (
        entries(experts.random(9, seed=1)) == entries(experts.random(9, seed=1)) != entries(experts.random(9))
    )
    assert len(experts.top(0)) == len(experts.bottom(0)) == len(experts.top(5, strength=0)) == 0


@pytest.mark.parametrize("kind", ["bottom", "random", "det0", "aura"])
def test_a_cut_table_refuses_what_needs_every_unit(kind, experts):
    cut = dataclasses.replace(experts, table=experts.table.slice(0, 50))
    with pytest.raises(SelfcondError, match="needs every unit"):
        cut.condition(kind, None if kind == "aura" else 3)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"k": 577}, "holds 576 units"),
        ({"k": -1}, "k is -1"),
        ({"k": 2.5}, "whole number"),
        ({"k": 3, "value": "ap"}, "unknown value"),
        ({"k": 3, "strength": float("nan")}, "strength"),
        ({"k": 3, "positions": "last"}, "unknown positions"),
    ],
)
def test_bad_conditions_are_named(settings, cause, experts):
    with pytest.raises(SelfcondError, match=cause):
        experts.top(**settings)


def test_combining_takes_the_mean_where_units_are_shared():
    first = Condition.from_entries(["a", "b"], [1, 2], [0, 0], [4, 5], name="x")
    second = Condition.from_entries(["b", "b"], [3, 2], [0, 0.5], [7, 1], name="y", positions="reply")
    both = selfcond.combine(first, second)
    assert entries(both) == {("a", 1): (0, 4), ("b", 2): (0.25, 3), ("b", 3): (0, 7)}
    assert entries(both) == entries(selfcond.combine(second, first))
    assert (both.name, both.positions) == ("x+y", "reply")


def test_combining_adds_shifts_and_transport_in_full(tmp_path):
    def one(scale, shift, **facts):
        return Condition.from_entries(["a"], [1], [scale], [shift], **facts)

    one(1.5, 1, is_additive=True).save(tmp_path / "transport.parquet")
    transport = selfcond.load_condition(tmp_path / "transport.parquet")
    for parts, expected in [
        ([one(1, 2), one(1, 3)], (1, 5)),
        ([one(1, 2), one(0, 4), one(0, 6), one(1, 3)], (0, 10)),
        ([transport, one(1, 2), transport.with_strength(2)], (2.5, 5)),
        ([transport, one(0, 4)], (0, 7)),
        ([one(0.5, 2), one(0.5, 4)], (0.5, 3)),
    ]:
        assert entries(selfcond.combine(*parts)) == {("a", 1): expected}


def on_unit(scale, shift, unit=1, **facts):
    return Condition.from_entries(["a"], [unit], [scale], [shift], **facts)


@pytest.mark.parametrize(
    ("inner", "outer", "expected"),
    [
        ([on_unit(0, 4), on_unit(1, 2)], on_unit(0, 8), (0, (4 + 8) / 2 + 2)),
        ([on_unit(0, 3), on_unit(0, 6)], on_unit(0, 12), (0, (3 + 6 + 12) / 3)),
        ([on_unit(0, 4), on_unit(1.5, 1, is_additive=True)], on_unit(0, 8), (0, 1.5 * (4 + 8) / 2 + 1)),
        ([on_unit(0, 4, unit=2), on_unit(1.5, 1, is_additive=True)], on_unit(0, 8), (0, 1.5 * 8 + 1)),
    ],
)
def test_a_combination_can_be_combined_again(inner, outer, expected, tmp_path):
    both = selfcond.combine(*inner)
    both.save(tmp_path / "both.parquet")
    saved = selfcond.load_condition(tmp_path / "both.parquet")
    assert entries(saved) == entries(both) and not saved.parts
    for own in (both, saved, both.with_strength(0.5).with_strength(2), saved.with_positions("reply")):
        assert entries(selfcond.combine(own, outer))["a", 1] == expected
        assert entries(selfcond.combine(outer, own))["a", 1] == expected


def test_combining_sums_averages_their_overwrites_and_adds_their_shifts(tmp_path):
    first, second = on_unit(0.5, 2) + on_unit(1, 10), on_unit(0.5, 4) + on_unit(1, 15) + on_unit(1, 5)
    assert (entries(first), entries(second)) == ({("a", 1): (0.5, 12)}, {("a", 1): (0.5, 24)})
    first.with_positions("reply").save(tmp_path / "first.parquet")
    for own in (first, selfcond.load_condition(tmp_path / "first.parquet")):
        assert entries(selfcond.combine(own, second)) == {("a", 1): (0.5, (2 + 4) / 2 + 10 + 20)}
    # A sum still adds the changes of its two sides, whatever those are made of.
    assert entries(first + second) == {("a", 1): (0, 36)}
    assert entries(selfcond.combine(on_unit(0.5, 2), on_unit(0.5, 4)) + first) == {("a", 1): (0, 3 + 12)}
    assert entries(on_unit(0, 4) + on_unit(1.5, 1, is_additive=True)) == {("a", 1): (0.5, 5)}


def test_conditions_for_different_models_do_not_combine(experts, tokenizer):
    other = selfcond.find_experts(tiny_model(seed=1), tokenizer, PETS)
    with pytest.raises(SelfcondError, match="different model"):
        selfcond.combine(experts.top(3), other.top(3))


@pytest.mark.parametrize("k", [0, 40])
def test_a_condition_comes_back_whole(k, experts, tmp_path):
    saved = experts.top(k, strength=0.5, positions="reply")
    saved.save(tmp_path / "c.parquet")
    np.testing.assert_equal(vars(selfcond.load_condition(tmp_path / "c.parquet")), vars(saved))


def test_average_precision_is_public():
    scores, labels = torch.tensor([[0.9, 1.0], [0.8, 1.0], [0.1, 1.0]]), torch.tensor([1, 0, 1])
    assert selfcond.average_precision(scores, labels).tolist() == pytest.approx([5 / 6, 2 / 3])
    with pytest.raises(SelfcondError):
        selfcond.average_precision(scores, torch.ones(3))
