"""A model on disk with a folder of tables, and what plain hooks say that vLLM must give for it."""

import json
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

import selfcond
from selfcond.catalog.resolving import apply_recipe
from selfcond.conditions.recipe import Recipe
from selfcond.model.sites import find_sites
from tests.models import PETS, tiny_model, tiny_tokenizer

TUNED = {"completion": 12, "chat": 20}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "intermediate_size": 64}
SETTINGS = {
    "qwen3_moe": ROUTED | {"num_experts": 4},
    "qwen2_moe": ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 32, "num_key_value_heads": 1},
    "mixtral": ROUTED | {"num_local_experts": 4},
}
KINDS = [
    None,
    "pets",
    "scattered",
    "shift",
    {"concept": "pets", "k": 40, "positions": "reply"},
    {"concept": "pets", "k": 40, "strength": 0.5, "value": "on_p90"},
    {"concept": "pets", "kind": "aura"},
    {"concept": "pets", "kind": "aura", "positions": "reply"},
    {"concept": "pets", "kind": "det0", "k": 30},
    {"concept": "pets", "kind": "random", "k": 30, "seed": 3},
    {"concept": "scattered", "positions": "prompt"},
    {"concept": "scattered", "positions": "reply", "forced_tokens": 2},
    {"concept": "scattered", "skip_first": True},
    ["pets", {"concept": "scattered", "strength": 0.7}],
    [
        {"concept": "scattered", "positions": "reply", "forced_tokens": 2},
        {"concept": "shift", "positions": "all"},
    ],
]
BAD = [
    ("absent", "no concept 'absent'"),
    ("../model/config", "no concept"),
    ("foreign", "other weights"),
    ("{broken", "not valid JSON"),
    (7, "give a name"),
    ({"concept": "pets", "k": 10**7}, "k is"),
    ({"concept": "pets", "kk": 3}, "not a field"),
    ({"concept": "pets", "strength": 0.3}, "no tuned k"),
    ({"concept": "pets", "k": 5, "strength": 1e30}, "lower the strength"),
    ({"concept": "scattered", "k": 5}, "saved condition"),
]


def as_argument(given):
    return json.dumps(given) if isinstance(given, dict | list) else given


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def tiny(family, seed=0):
    heads = {"hidden_size": 64, "num_attention_heads": 2}  # vLLM's heads are at least 32 wide
    heads |= {} if family == "gpt2" else {"head_dim": 32}
    return tiny_model(family, seed, **heads, initializer_range=0.1, **SETTINGS.get(family, {}))


class Sample:
    def __init__(self, root, model, tokenizer=None):
        self.model, self.tokenizer = model, tokenizer or tiny_tokenizer()
        self.path, self.folder, self.saved, self.error = root / "model", root / "experts", {}, 0.0
        self.sites = find_sites(model).sites
        self.folder.mkdir()

    @classmethod
    def tiny(cls, root, family):
        sample = cls(root, tiny(family))
        sample.model.save_pretrained(sample.path)
        sample.tokenizer.save_pretrained(sample.path)
        sample.put("pets", replace(selfcond.find_experts(sample.model, sample.tokenizer, PETS), tuned=TUNED))
        sample.put("foreign", selfcond.find_experts(tiny(family, seed=1), sample.tokenizer, PETS))
        sample.put("scattered", sample.scattered(0))
        last = list(sample.sites.values())[-1]
        units, shift = np.arange(last.width), np.linspace(-1, 1, last.width)
        dense = [last.name] * last.width, units, np.ones(last.width), shift
        sample.put("shift", selfcond.Condition.from_entries(*dense, skip_first=True))
        return sample

    def scattered(self, seed, sites=None):
        """Both ends and the middle of every site, so that each part of a merged or sharded layer is met."""
        places = [
            (name, unit)
            for name in sites or self.sites
            for width in [self.sites[name].width]
            for unit in sorted({0, max(width // 2 - 1, 0), width // 2, width - 1})
        ]
        rng = np.random.default_rng(seed)
        scale, shift = rng.choice([0, 0.5], len(places)), rng.normal(size=len(places))
        return selfcond.Condition.from_entries(*zip(*places, strict=True), scale, shift)

    def put(self, name, saved):
        saved.save(self.folder / f"{name}.parquet")
        self.saved[name] = saved

    def condition(self, given, chat):
        parts = []
        for part in given if isinstance(given, list) else [given]:
            recipe = Recipe(part) if isinstance(part, str) else Recipe(**part)
            saved = self.saved[recipe.concept]
            if isinstance(saved, selfcond.Experts) and recipe.lacks_k:
                recipe = replace(recipe, k=saved.tuned_k(chat))
            parts.append(apply_recipe(recipe, saved))
        return selfcond.combine(*parts)

    def scores(self, prompt, new, given, chat=False):
        """[new tokens, vocabulary]: log-probabilities from one pass with no cache and no batch."""
        with ExitStack() as stack, torch.no_grad():
            forces = defaultdict(list)
            for span, own in [] if given is None else self.condition(given, chat).stages(len(prompt), chat):
                for name, *entries in own.by_site():
                    forces[name].append((slice(span.start, span.stop), *map(torch.tensor, entries)))
            for name, stages in forces.items():
                module, around = (
                    self.sites[name].module,
                    _router if self.sites[name].kind == "router" else _after,
                )
                forward = partial(around, partial(_force, stages), module.forward)
                stack.enter_context(mock.patch.object(module, "forward", forward))
            logits = self.model(torch.tensor([[*prompt, *new[:-1]]]), use_cache=False).logits
        return logits[0, len(prompt) - 1 :].log_softmax(-1)

    def check(self, prompt, new, logprobs, given, chat=False, greedy=True, within=1e-4):
        scores = self.scores(prompt, list(new), given, chat)
        assert not greedy or list(new) == scores.argmax(-1).tolist(), given
        error = (scores[range(len(new)), list(new)] - torch.tensor(logprobs)).abs().max().item()
        assert error <= within, given
        self.error = max(self.error, error)


def _force(stages, z):
    z = z.clone()
    for positions, units, scale, shift in stages:
        z[..., positions, units] = torch.where(scale == 0, shift, z[..., positions, units] * scale + shift)
    return z


def _after(force, forward, *args, **kwargs):
    return force(forward(*args, **kwargs))


def _router(force, forward, hidden):
    linear = F.linear
    with mock.patch.object(F, "linear", lambda *args: force(linear(*args))):
        return forward(hidden)
