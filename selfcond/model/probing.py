"""Finding the sites that run once on every token of a text, with one tiny forward pass."""

import threading
from collections import OrderedDict, defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from transformers import PreTrainedModel

from selfcond.model.anatomy import input_device
from selfcond.model.findings import findings, hold_findings
from selfcond.model.memory import enough_memory
from selfcond.model.patching import claim_of, claimed, inference, patch, prepare_inference, watch_site
from selfcond.model.private_api import HOOK_ATTRIBUTES
from selfcond.model.sites import Layout, Site

PURPOSE = "a check of the sites"
PROBE = [[3, 1, 4, 1, 5, 9, 2], [6, 5, 3, 5, 8, 9, 7]]
_unable_to_run: WeakSet[PreTrainedModel] = WeakSet()


def token_sites(model: PreTrainedModel, layout: Layout) -> frozenset[str]:
    """Return the names of the sites that give one output for each token."""
    if model in _unable_to_run:
        return frozenset(layout.sites)
    return findings(model).remember("token sites", lambda: _probe(model, layout))


def assume_token_sites(model: PreTrainedModel) -> None:
    """Assume that every site runs on every token. This is for a model that cannot be run."""
    _unable_to_run.add(model)


def _probe(model: PreTrainedModel, layout: Layout) -> frozenset[str]:
    thread, outputs = threading.get_ident(), defaultdict(list)

    def keep(site: Site, output: Any) -> None:
        if threading.get_ident() == thread:
            outputs[site].append(output)

    # Other threads may go on calling the model, because this pass changes none of their results.
    with ExitStack() as stack, enough_memory(PURPOSE):
        if claim_of(model) is None:
            stack.enter_context(claimed(model, PURPOSE))
            hold_findings(stack, model)
        prepare_inference(stack, model)
        _suspend_hooks(stack, model)
        for site in layout.sites.values():
            watch_site(stack, site, partial(keep, site))
        with inference(model):
            ids = torch.tensor(PROBE).to(input_device(model), non_blocking=True)
            model.base_model(input_ids=ids, use_cache=False)
    return frozenset(site.name for site, seen in outputs.items() if ran_on_each_token(site, seen))


def ran_on_each_token(site: Site, outputs: list[Any]) -> bool:
    """Whether the site's `outputs` for PROBE hold exactly one vector for each token."""
    rows, length = len(PROBE), len(PROBE[0])
    shapes = [getattr(output, "shape", None) for output in outputs]
    return shapes in ([(rows, length, site.width)], [(rows * length, site.width)])


def _suspend_hooks(stack: ExitStack, model: PreTrainedModel) -> None:
    """Hide this pass from the caller's hooks. The libraries' own hooks stay, since the model needs them."""
    for module in model.modules():
        for kind in HOOK_ATTRIBUTES:
            hooks = getattr(module, kind)
            kept = OrderedDict(
                (key, hook)
                for key, hook in hooks.items()
                if str(getattr(hook, "__module__", "")).startswith(("torch.", "transformers."))
            )
            if len(kept) < len(hooks):
                patch(stack, module, kind, kept)
