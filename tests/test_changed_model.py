"""A model whose code was changed neither poisons a store nor is served another model's responses."""

import sys
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

import selfcond
from selfcond import Concept, SelfcondWarning
from selfcond.responses.recorder import Recorder
from tests.models import FAMILIES, PETS, tiny_model

MANY = Concept(
    "many", [f"cat {i}{'s' * (i % 9)}" for i in range(40)], [*(f"{i} suns" for i in range(40)), "Q"]
)
SHARING = Concept("sharing", PETS.positives, MANY.negatives)


def mlp(model):
    return model.model.layers[0].mlp


def halved(module, x, forward=LlamaMLP.forward):
    return forward(module, x) / 2


def hook(change):
    return lambda model: mlp(model).register_forward_hook(lambda module, args, z: change(z))


def on_token(model):
    """Acts on the one sentence that holds a Q."""
    return model.model.embed_tokens.register_forward_hook(lambda _, args, z: z + (args[0] == 48)[..., None])


@contextmanager
def swapped_activation(model):
    before, mlp(model).act_fn = mlp(model).act_fn, nn.ReLU()
    yield
    mlp(model).act_fn = before


class Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return args[0].relu() if function is nn.functional.silu else function(*args, **kwargs or {})


CHANGES = {
    "forward": lambda model: mock.patch.object(mlp(model), "forward", partial(halved, mlp(model))),
    "class": lambda model: mock.patch.object(LlamaMLP, "forward", halved),
    "function": lambda model: mock.patch("torch.nn.functional.silu", nn.functional.relu),
    "attribute": lambda model: mock.patch.object(model.model.layers[0].self_attn, "scaling", 1.0),
    "activation": swapped_activation,
    "mode": lambda model: Mode(),
    "global hook": lambda model: nn.modules.module.register_module_forward_hook(
        lambda module, args, z: z * 2 if isinstance(module, LlamaMLP) else None
    ),
    "from position 4": hook(lambda z: z + (torch.arange(z.shape[1]) >= 4)[:, None]),
    "from position 13": hook(lambda z: z + (torch.arange(z.shape[1]) >= 13)[:, None]),
    "one sentence": on_token,
}


def means(model, tokenizer, concept, store=None):
    with warnings.catch_warnings(action="ignore", category=SelfcondWarning):
        table = selfcond.find_experts(model, tokenizer, concept, store=store).table
    table = table.sort_by([("layer", "ascending"), ("unit", "ascending")])
    return torch.tensor([table[name].to_pylist() for name in ("on_mean", "off_mean")])


def is_right(model, tokenizer, concept, store):
    return means(model, tokenizer, concept, store).allclose(means(model, tokenizer, concept), atol=1e-4)


def shards(root):
    return sorted(root.glob("*/*.arrow"))


@pytest.mark.parametrize("changed_first", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_each_model_gets_its_own_responses(change, changed_first, tokenizer, tmp_path):
    model = tiny_model("llama")
    clean = means(model, tokenizer, MANY, None if changed_first else tmp_path)
    with CHANGES[change](model):
        changed = means(model, tokenizer, MANY)
        assert means(model, tokenizer, MANY, tmp_path).allclose(changed, atol=1e-4)
    assert not changed.allclose(clean, atol=1e-3)
    assert is_right(model, tokenizer, SHARING, tmp_path)  # from an entry that holds only some of it
    assert means(model, tokenizer, MANY, tmp_path).allclose(clean, atol=1e-4)
    before = shards(tmp_path)
    assert means(model, tokenizer, MANY, tmp_path).allclose(clean, atol=1e-4)
    assert shards(tmp_path) == before


def test_a_clean_model_is_safe_from_a_change_that_no_sample_shows(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("selfcond.store.search.distance", lambda *_: 0)
    model = tiny_model("llama")
    with on_token(model):
        means(model, tokenizer, MANY, tmp_path)
    assert is_right(model, tokenizer, MANY, tmp_path)


def test_one_hook_at_two_strengths(tokenizer, tmp_path):
    model = tiny_model("llama")
    for strength in (1.0, 1.01, 1.0):
        with hook(lambda z, strength=strength: z * strength)(model):
            assert is_right(model, tokenizer, MANY, tmp_path)
    assert len(shards(tmp_path)) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_is_no_change_but_a_slight_hook_is(dtype, tokenizer, tmp_path):
    model = tiny_model("llama").to(dtype)
    selfcond.find_experts(model, tokenizer, MANY, store=tmp_path)
    with warnings.catch_warnings(action="error", category=SelfcondWarning), hook(lambda z: None)(model):
        selfcond.find_experts(model, tokenizer, MANY, store=tmp_path)
    with hook(lambda z: z * 1.005)(model), pytest.warns(SelfcondWarning, match="store is not used"):
        selfcond.find_experts(model, tokenizer, MANY, store=tmp_path)
    assert len(shards(tmp_path)) == 1


def test_a_full_store_costs_a_few_sentences(tokenizer, tmp_path, monkeypatch):
    model, counts, record = tiny_model("llama"), [], Recorder._record
    tracer = sys.gettrace()
    means(model, tokenizer, MANY, tmp_path)
    monkeypatch.setattr(Recorder, "_record", lambda self, *a: counts.append(len(a[0])) or record(self, *a))
    means(model, tokenizer, MANY, tmp_path)
    assert counts == [1]
    with hook(lambda z: None)(model):
        means(model, tokenizer, MANY, tmp_path)
    assert sum(counts[1:]) <= 7
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_as_it_is_loaded_runs_no_added_code(family):
    with Recorder(tiny_model(family)) as recorder:
        assert recorder.added_code == ()
