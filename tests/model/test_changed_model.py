"""No cached finding about a model, and no stored response, outlives a change to the model."""

import sys
import warnings
from contextlib import contextmanager
from functools import partial, wraps
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from transformers import cache_utils
from transformers.integrations import sdpa_attention
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaMLP

import selfcond
from selfcond import Concept, SelfcondWarning
from selfcond.engine import runner
from selfcond.model import findings as model_findings
from selfcond.model.findings import findings
from selfcond.responses.recorder import Recorder
from selfcond.store.shard import Origin
from tests.models import FAMILIES, PETS, plain_greedy, plain_responses, tiny_model
from tests.responses.test_responses import record

pytestmark = pytest.mark.usefixtures("foreign_hooks")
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


@contextmanager
def accelerate_hook(model):
    hooks = pytest.importorskip("accelerate.hooks")

    class Mine(hooks.ModelHook):
        pass

    hooks.add_hook_to_module(mlp(model), hooks.SequentialHook(hooks.ModelHook(), Mine()))
    yield


class Dispatch(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def passing_through(owner, name):
    function = getattr(owner, name)
    return mock.patch.object(owner, name, wraps(function)(lambda *args, **kwargs: function(*args, **kwargs)))


# Each of these leaves the model's results alone, as a hook of strength 0 does.
FOREIGN = {
    "hook": hook(lambda z: None),
    "hook on the head": lambda model: model.lm_head.register_forward_pre_hook(lambda *_: None),
    "global hook": lambda model: nn.modules.module.register_module_forward_pre_hook(lambda *_: None),
    "forward": lambda model: passing_through(mlp(model), "forward"),
    "class": lambda model: passing_through(LlamaMLP, "forward"),
    "base class": lambda model: passing_through(nn.Module, "__call__"),
    "the model's file": lambda model: passing_through(modeling_llama, "rotate_half"),
    "attention": lambda model: passing_through(sdpa_attention, "repeat_kv"),
    "torch": lambda model: passing_through(torch, "rsqrt"),
    "cache": lambda model: passing_through(cache_utils.DynamicCache, "update"),
    "cache layer": lambda model: passing_through(cache_utils.DynamicLayer, "update"),
    "property": lambda model: mock.patch.object(LlamaMLP, "unused", property(lambda _: 0), create=True),
    "dispatch mode": lambda model: Dispatch(),
    "accelerate": accelerate_hook,
}


@pytest.mark.parametrize("code", FOREIGN)
def test_foreign_code_keeps_no_finding_and_neither_reads_nor_writes_a_store(code, tokenizer, tmp_path):
    model = tiny_model("llama")
    assert findings(model) is findings(model)
    with FOREIGN[code](model):
        assert findings(model) is not findings(model)
        with pytest.warns(SelfcondWarning, match="store is not used"):
            selfcond.find_experts(model, tokenizer, PETS, store=tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_a_patch_deep_in_a_library_is_found_by_running_it(tokenizer, tmp_path):
    model = tiny_model("llama")
    with (
        passing_through(nn.Module, "__getattr__"),
        mock.patch.object(model_findings, "find_foreign", lambda _: ""),
    ):
        means(model, tokenizer, PETS, tmp_path)
    assert not shards(tmp_path)


def test_a_change_that_no_sample_shows_is_not_missed(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("selfcond.store.lookup.distance", lambda *_: 0)
    model = tiny_model("llama")
    clean = means(model, tokenizer, MANY, tmp_path)
    with on_token(model):
        assert not means(model, tokenizer, MANY, tmp_path).allclose(clean, atol=1e-3)
    for scaling in np.float32(0.1), np.float32(2), 1, 2:
        model.model.layers[0].self_attn.scaling = scaling
        assert is_right(model, tokenizer, PETS, tmp_path)


def test_shards_that_an_earlier_release_wrote_under_a_hook_are_not_read():
    ours = Origin("this run", (), "settings")
    assert ours.may_read(Origin("earlier")) and not ours.may_read(Origin("earlier", ("hook:0a1b2c3d",)))


PROMPTS = ["A cat naps on the mat", "Hi there", "Hi folks", "Prices rose in"]


def generated(model, tokenizer):
    with warnings.catch_warnings(action="ignore", category=SelfcondWarning):
        found = selfcond.generate(model, tokenizer, PROMPTS, None, 5, 0, stop_tokens=[], details=True)
    return [list(completion.tokens) for completion in found]


def alone(model, tokenizer):
    prompts = [torch.tensor([tokenizer.encode(prompt)]) for prompt in PROMPTS]
    settings = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None}
    return [model.generate(ids, **settings)[0, ids.shape[1] :].tolist() for ids in prompts]


@pytest.mark.parametrize("position", [-1, 2])
def test_a_hook_that_is_idle_in_every_trial_applies_to_every_row(position, tokenizer):
    model, strength = tiny_model("llama"), 0

    def add(module, args, hidden):
        if hidden.shape[1] > 7 and hidden.shape[1] != 10:  # No trial has such a length.
            hidden[:, position] += strength * torch.arange(hidden.shape[-1]).cos()

    model.model.layers[0].register_forward_hook(add)
    plain = generated(model, tokenizer)
    strength = 30
    assert generated(model, tokenizer) == alone(model, tokenizer) != plain
    found, layers = record(model, tokenizer, PROMPTS)
    torch.testing.assert_close(
        found, plain_responses(model, tokenizer, PROMPTS, layers), atol=2e-4, rtol=1e-4
    )


def test_a_patch_of_the_cache_or_a_new_property_is_followed(tokenizer, monkeypatch):
    model, update = tiny_model("llama"), cache_utils.DynamicLayer.update
    plain = generated(model, tokenizer)
    with monkeypatch.context() as patches:
        patches.setattr(
            cache_utils.DynamicLayer, "update", lambda s, k, v, *a, **kw: update(s, k, -9 * v, *a, **kw)
        )
        assert generated(model, tokenizer) == alone(model, tokenizer) != plain
    assert generated(model, tokenizer) == plain
    epsilon = property(lambda _: 3.0, lambda *_: None)
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "variance_epsilon", epsilon, raising=False)
    assert generated(model, tokenizer) == alone(model, tokenizer) != plain


@pytest.mark.parametrize("kind", [np.float64, np.float32, torch.tensor])
def test_a_swept_setting_is_followed(kind, tokenizer):
    model, texts = tiny_model("llama"), []
    for value in 0.01, 3.0:
        for layer in model.model.layers:
            layer.self_attn.scaling = kind(value)
        texts.append(generated(model, tokenizer))
        assert texts[-1] == [plain_greedy(model, tokenizer.encode(prompt), 5) for prompt in PROMPTS]
    assert texts[0] != texts[1]


@pytest.mark.parametrize("holder", ["module", "config"])
@pytest.mark.parametrize("value", [[1.0], {0: 1.0}, np.ones(5000), torch.ones(1), torch.ones(5000)], ids=type)
def test_a_change_in_place_ends_the_findings(holder, value):
    model = tiny_model("llama")
    (mlp(model) if holder == "module" else model.config).setting = value
    before = findings(model)
    assert findings(model) is before
    value[len(value) // 2] += 1e-6
    assert findings(model) is not before


def test_a_full_store_costs_one_sentence_and_no_planning(tokenizer, tmp_path, lean_recording, monkeypatch):
    counts, record, tracer = [], Recorder._record, sys.gettrace()
    means(tiny_model("llama"), tokenizer, MANY, tmp_path)
    monkeypatch.setattr(Recorder, "_record", lambda self, *a: counts.append(len(a[0])) or record(self, *a))
    monkeypatch.delattr(runner, "plan_blocks")
    means(tiny_model("llama"), tokenizer, MANY, tmp_path)
    assert counts == [1] and sys.gettrace() is tracer


def test_a_model_is_tried_once_whatever_we_do_with_it(tokenizer):
    model = tiny_model("llama").train()
    before = findings(model)
    condition = selfcond.find_experts(model, tokenizer, PETS).top(3)
    generated(model, tokenizer)
    with selfcond.conditioned(model, condition):
        means(model, tokenizer, PETS)
    assert findings(model) is before


def offloaded(model, folder):
    accelerate = pytest.importorskip("accelerate")
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    return accelerate.dispatch_model(model, places | {"model.layers": "disk"}, offload_dir=folder)


def with_lora(model, folder):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


def with_output_hooks(model, folder):
    model(torch.tensor([[1, 2]]), output_hidden_states=True)
    return model


def compiled(model, folder):
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    return torch.compile(model, backend="eager")


@pytest.mark.parametrize("load", [offloaded, with_lora, with_output_hooks, compiled])
def test_an_ordinary_load_keeps_its_store(load, tokenizer, tmp_path):
    for copy in "ab":
        model = load(tiny_model("llama"), tmp_path / copy)
        with warnings.catch_warnings(action="error", category=SelfcondWarning):
            selfcond.find_experts(model, tokenizer, PETS, store=tmp_path / "store")
        assert len(shards(tmp_path / "store")) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_as_it_is_loaded_runs_no_foreign_code(family):
    with Recorder(tiny_model(family)) as recorder:
        assert not recorder.runner.foreign_code
