from contextlib import ExitStack

import numpy as np
import pytest
import torch

import selfcond
from selfcond import SelfcondError
from selfcond.engine.runner import Runner
from selfcond.experts.contrast import find_contrast
from selfcond.model.probing import PROBE
from tests.models import PETS, snapshot, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")


def blocks_of(model):
    return next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))


@torch.no_grad()
def outputs(model, ids, modules):
    """[modules, tokens, width] by ordinary hooks."""
    seen = []
    with ExitStack() as stack:
        for module in modules:
            keep = lambda m, a, z: seen.append((z[0] if isinstance(z, tuple) else z).reshape(len(ids), -1))  # noqa: E731
            stack.enter_context(module.register_forward_hook(keep))
        model(torch.tensor([ids]))
    return torch.stack(seen)


def means(model, tokenizer, texts, modules):
    return np.stack([outputs(model, tokenizer.encode(text), modules)[:, 1:].mean(1) for text in texts])


@pytest.mark.parametrize(
    ("family", "settings", "template"),
    [
        ("gpt2", {}, "$A"),
        ("llama", {}, "<s> $A"),
        ("gpt_neox", {}, "$A"),
        ("granite", {"residual_multiplier": 0.25}, "$A"),
        ("mixtral", {}, "$A"),
    ],
)
def test_a_shift_adds_the_difference_of_class_means_to_a_blocks_output(family, settings, template):
    model, tokenizer = tiny_model(family, **settings), tiny_tokenizer(template)
    contrast, blocks = find_contrast(model, tokenizer, PETS), blocks_of(model)
    difference = np.subtract(
        *(means(model, tokenizer, c, blocks).mean(0) for c in (PETS.positives, PETS.negatives))
    )
    for number in range(2):
        plain = outputs(model, [4, 9, 70], blocks)[number]
        with selfcond.conditioned(model, contrast.shift(number, -1.5)):
            change = outputs(model, [4, 9, 70], blocks)[number] - plain
        np.testing.assert_allclose(change, np.tile(-1.5 * difference[number], (3, 1)), atol=1e-3)


def test_the_experts_are_those_of_find_experts_and_the_model_is_left_alone(tokenizer):
    model = tiny_model()
    experts = selfcond.find_experts(model, tokenizer, PETS, sites="*.0.attn.*")
    before = snapshot(model)
    assert find_contrast(model, tokenizer, PETS, sites="*.0.attn.*").experts.table == experts.table
    assert snapshot(model) == before


def test_transport_maps_one_class_onto_the_other_and_serves_where_a_norm_bars_a_shift(tokenizer):
    model = tiny_model("gemma2")
    contrast = find_contrast(model, tokenizer, PETS)
    with pytest.raises(SelfcondError, match="use transport"):
        contrast.shift(0)
    projection = [model.get_submodule(contrast.projections[1])]
    on, off = (means(model, tokenizer, texts, projection)[:, 0] for texts in (PETS.positives, PETS.negatives))
    for suppress, source, target in [(False, off, on), (True, on, off)]:
        condition = contrast.transport([1], suppress=suppress)
        np.testing.assert_allclose(
            condition.scale * source.mean(0) + condition.shift, target.mean(0), atol=1e-4
        )
        shares = np.linspace(0.02, 0.98, 50)
        slope = np.polyfit(np.quantile(source[:, 3], shares), np.quantile(target[:, 3], shares), 1)[0]
        assert condition.scale[3] == pytest.approx(slope, rel=0.05)


def test_one_pass_serves_both_and_the_store_keeps_both(tokenizer, tmp_path, monkeypatch):
    model, rows = tiny_model(), []
    watch = Runner.watch
    monkeypatch.setattr(
        Runner,
        "watch",
        lambda self, ids, *a, **k: (
            ids.tolist() != PROBE and rows.append(len(ids)),
            watch(self, ids, *a, **k),
        ),
    )
    first = find_contrast(model, tokenizer, PETS, store=tmp_path)
    assert sum(rows) == len(PETS.sentences)
    again = find_contrast(model, tokenizer, PETS, store=tmp_path)
    selfcond.find_experts(model, tokenizer, PETS, store=tmp_path)
    assert sum(rows) < 1.5 * len(PETS.sentences)  # a few are computed again, to test the store
    np.testing.assert_array_equal(first.stream, again.stream)
    assert sorted(listing.pool for listing in selfcond.Store(tmp_path).contents()) == ["max", "stream"]


def test_a_sum_overwrites_and_shifts_a_shared_unit_and_folds(tokenizer):
    model = tiny_model()
    contrast = find_contrast(model, tokenizer, PETS)
    overwrite = selfcond.Condition.from_entries([contrast.projections[0]], [5], [0.0], [2.0], name="pets")
    both = overwrite + contrast.shift(0)
    assert (both.name, both.scale[5], both.scale[4]) == ("pets", 0, 1)
    assert both.shift[5] == pytest.approx(2 + contrast.difference(0)[5])
    both, ids = both + contrast.transport([1]), torch.tensor([[4, 9, 70]])
    with selfcond.conditioned(model, both):
        expected = model(ids).logits
    with selfcond.folded(model, both):
        torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)
