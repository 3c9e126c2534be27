"""Which sites run once on every token of a text, learnt from one tiny forward pass."""

import threading
from collections import OrderedDict, defaultdict
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from transformers import PreTrainedModel

from selfcond.model.findings import findings
from selfcond.model.patching import claim_of, patch
from selfcond.model.runner import Runner
from selfcond.model.sites import Layout, Site

PROBE = [[3, 1, 4, 1, 5, 9, 2], [6, 5, 3, 5, 8, 9, 7]]
_unable_to_run: WeakSet[PreTrainedModel] = WeakSet()


def token_sites(model: PreTrainedModel, layout: Layout) -> frozenset[str]:
    """The names of the sites that give one output for each token."""
    if model in _unable_to_run:
        return frozenset(layout.sites)
    return findings(model).remember("token sites", lambda: _probe(model, layout))


def assume_token_sites(model: PreTrainedModel) -> None:
    """For a model that cannot run: take it that all its sites do."""
    _unable_to_run.add(model)


def _probe(model: PreTrainedModel, layout: Layout) -> frozenset[str]:
    thread, outputs = threading.get_ident(), defaultdict(list)

    def keep(site: Site, output: Any) -> None:
        if threading.get_ident() == thread:
            outputs[site].append(output)

    with Runner(
        model, "a check of the sites", inside=claim_of(model), fast_linears=False, shared=True
    ) as runner:
        _suspend_hooks(runner.stack, model)
        runner.watch(torch.tensor(PROBE), layout.sites.values(), keep)
    return frozenset(site.name for site, seen in outputs.items() if ran_on_each_token(site, seen))


def ran_on_each_token(site: Site, outputs: list[Any]) -> bool:
    """Whether all that a site gave for PROBE is one output for each token."""
    rows, length = len(PROBE), len(PROBE[0])
    shapes = [getattr(output, "shape", None) for output in outputs]
    return shapes in ([(rows, length, site.width)], [(rows * length, site.width)])


def _suspend_hooks(stack: ExitStack, model: PreTrainedModel) -> None:
    """The caller's hooks should see only the caller's calls. The libraries' own make the model run."""
    for module in model.modules():
        for kind in ("_forward_hooks", "_forward_pre_hooks"):
            hooks = getattr(module, kind)
            kept = OrderedDict(
                (key, hook)
                for key, hook in hooks.items()
                if str(getattr(hook, "__module__", "")).startswith(("torch.", "transformers."))
            )
            if len(kept) < len(hooks):
                patch(stack, module, kind, kept)
