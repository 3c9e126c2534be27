"""Changing units' weights in place, in plain layers and in the experts of a mixture."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfcond.engine.runner import Runner
from selfcond.errors import SelfcondError
from selfcond.model.patching import claim_of, inference
from selfcond.model.probing import PROBE
from selfcond.model.sites import Site

# These are transformers' names for an expert's last layer. `_folds` tests each match before it is used.
LAST_LAYERS = r"(^|\.)(down_proj|output_linear|w2)"
Entries = Sequence[np.ndarray]  # units, scale, shift


def change_rows(
    undo: ExitStack, name: str, target: Tensor, units: Tensor, a: Tensor, b: Tensor | None
) -> Tensor:
    """Set target[units] to a * target[units] + b, and return the new values before they are rounded."""

    def write(values: Tensor) -> None:
        with torch.inference_mode(target.is_inference()):
            target.detach()[units] = values.to(target.device)

    old, column = target.detach()[units], (-1, *[1] * (target.ndim - 1))
    a = a.view(column)
    new = torch.where(a == 0, 0, a * old) + (0.0 if b is None else b.view(column))  # 0 * inf would be NaN
    if not new.to(old.dtype).isfinite().all():
        raise SelfcondError(
            f"the condition overflows {old.dtype} at {name}; lower its strength, or use bf16 or fp32"
        )
    undo.callback(write, old.cpu())  # AurA changes half of all rows, which is too many to keep on a GPU.
    write(new.to(old.dtype))
    return new


def has_expert_bias(site: Site) -> bool:
    """Whether a routed block's experts end in a bias. It shifts the block if routing weights sum to 1."""
    return site.kind == "mixture" and any(_is_expert_bias(*named) for named in _last_layers(site))


def fold_mixtures(undo: ExitStack, model: PreTrainedModel, entries: Mapping[Site, Entries]) -> None:
    """Fold the conditions on whole routed blocks into the last layer of each of their experts."""
    inputs: dict[Site, Any] = {}

    def keep(site: Site, module: object, args: Any, kwargs: Any) -> None:
        inputs[site] = args, kwargs

    with Runner(model, "fold", inside=claim_of(model), fast_linears=False) as runner:
        with ExitStack() as stack:
            for site in entries:
                stack.enter_context(
                    site.module.register_forward_pre_hook(partial(keep, site), with_kwargs=True)
                )
            runner.watch(torch.tensor(PROBE), (), lambda site, output: False)
        for site, own in entries.items():
            value = float(own[2].any())
            axis = next((axis for axis in (1, 2) if _folds(model, site, axis, value, *inputs[site])), None)
            if axis is None:
                raise SelfcondError(
                    f"the condition forces {site.name}, a whole routed block, and its experts cannot "
                    "hold that in their weights; find the experts at other sites, such as --sites '*proj'"
                )
            _fold(undo, site, axis, own)


def _folds(model: PreTrainedModel, site: Site, axis: int, value: float, args: Any, kwargs: Any) -> bool:
    """Whether folding sets the block's first unit to `value`, and leaves the others as they were."""

    def output() -> Tensor:
        with inference(model):
            z = site.module(*args, **kwargs)
        return (z[0] if isinstance(z, tuple) else z).reshape(-1, site.width).float()

    if any(weight.shape[axis] != site.width for _, weight in _last_layers(site) if weight.ndim == 3):
        return False
    before = output()
    with ExitStack() as undo:
        _fold(undo, site, axis, [np.array([0]), *np.array([[0], [value]], np.float32)])
        after = output()
    rounding = 0.02  # This allows for 16-bit sums, whose order may differ from run to run.
    is_set = (after[:, 0] - value).abs().max() <= rounding * value
    return bool(is_set and (after - before)[:, 1:].norm() <= rounding * before.norm())


def _fold(undo: ExitStack, site: Site, axis: int, entries: Entries) -> None:
    """Fold one block. `axis` is the units' axis in the stacked weights, whose axis 0 is the expert."""
    for name, weight in _last_layers(site):
        units, scale, shift = (torch.tensor(values, device=weight.device) for values in entries)
        is_bias = _is_expert_bias(name, weight)
        own = axis if weight.ndim == 3 else int(is_bias or len(weight) != site.width)
        change_rows(
            undo, site.name, weight.detach().movedim(own, 0), units, scale, shift if is_bias else None
        )


def _last_layers(site: Site) -> list[tuple[str, Tensor]]:
    named = site.module.named_parameters()
    return [
        (name, weight)
        for name, weight in named
        if re.search(LAST_LAYERS, name) and site.width in weight.shape
    ]


def _is_expert_bias(name: str, weight: Tensor) -> bool:
    return name.endswith("bias") and weight.ndim == 2
