"""Finding the sites that can hold a bias which transformers will load, by building the model on `meta`."""

import copy
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

import torch
from transformers import PreTrainedModel

from selfcond.errors import SelfcondError
from selfcond.export.mixtures import has_expert_bias
from selfcond.model.anatomy import text_config
from selfcond.model.probing import token_sites
from selfcond.model.sites import Layout, Site

Shapes = dict[str, torch.Size]  # by the name of a weight


def loadable_shapes(model: PreTrainedModel, flags: Iterable[str] = ()) -> Shapes:
    """Return the shapes of the weights that transformers loads for this config, with `flags` turned on."""
    config = copy.deepcopy(model.config)
    for flag in flags:
        setattr(config.get_text_config(decoder=True), flag, True)
    with torch.device("meta"):
        return {name: weight.shape for name, weight in type(model)(config).state_dict().items()}


def plan_biases(model: PreTrainedModel, layout: Layout, needed: Collection[str]) -> dict[str, Shapes]:
    """Return the config flags that give the `needed` sites a bias, each with all the biases that it adds."""
    lacking = {f"{name}.bias" for name in needed if not _has_bias(layout.sites[name])}
    if not lacking:
        return {}
    offered = _bias_flags(model)
    able = _sites_allowing_bias(layout, offered)
    if unable := [name for name in needed if name not in able]:
        raise SelfcondError(_refusal(model, layout, unable, able))
    return {flag: added for flag, added in offered.items() if lacking & added.keys()}


def check_some_bias(model: PreTrainedModel, layout: Layout, names: list[str]) -> None:
    """Refuse the sites if none of them can hold a bias, before the work of finding experts in them."""
    able = _sites_allowing_bias(layout, _bias_flags(model))
    if not set(names) & set(able):
        raise SelfcondError(_refusal(model, layout, names, able))


def _has_bias(site: Site) -> bool:
    return site.bias is not None or has_expert_bias(site)


def _sites_allowing_bias(layout: Layout, offered: dict[str, Shapes]) -> list[str]:
    possible = {name.removesuffix(".bias") for added in offered.values() for name in added}
    return [name for name, site in layout.sites.items() if _has_bias(site) or name in possible]


def _bias_flags(model: PreTrainedModel) -> dict[str, Shapes]:
    """Return the config flags that are off, and that would add biases and change no other weight."""
    before, offered = loadable_shapes(model), {}
    for flag, value in text_config(model).to_dict().items():
        if "bias" not in flag or value is not False:
            continue
        try:
            after = loadable_shapes(model, [flag])
        except Exception:  # Architectures refuse a setting with different exceptions.
            continue
        added = {name: shape for name, shape in after.items() if name not in before}
        if added and before.items() <= after.items() and all(name.endswith(".bias") for name in added):
            offered[flag] = added
    return offered


def _refusal(model: PreTrainedModel, layout: Layout, unable: list[str], able: list[str]) -> str:
    # A vision tower's sites can hold biases too, but they never run on a text's tokens.
    on_tokens = token_sites(model, layout)
    layout = Layout({name: site for name, site in layout.sites.items() if name in on_tokens})
    able = [name for name in able if name in on_tokens]
    cause = f"{type(model).__name__} cannot hold a bias at {', '.join(_globs(layout, unable))}"
    suppress = "export a det0 or aura condition, which needs no bias"
    if not able:
        return f"{cause}, or at any other site, and this condition needs one; {suppress}"
    return (
        f"{cause}, and this condition needs one there; find the experts at the sites that can, with "
        f"--sites '{','.join(_globs(layout, able))}', or {suppress}"
    )


def _globs(layout: Layout, names: list[str]) -> list[str]:
    """Return short globs for these sites, or their full names where blocks differ in their biases."""

    def has_bias(glob: str) -> set[bool]:
        return {_has_bias(site) for name, site in layout.sites.items() if fnmatchcase(name, glob)}

    globs = (re.sub(r"^.*?\.\d+\.", "*.", name) for name in names)
    return list(dict.fromkeys(g if len(has_bias(g)) == 1 else n for g, n in zip(globs, names, strict=True)))
