"""Folding z <- a * z + b into a linear layer: weights times a, and a bias of a * bias + b."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from selfcond.conditions.checker import ConditionChecker
from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError
from selfcond.export.biases import plan_biases
from selfcond.export.folder import not_everywhere
from selfcond.export.mixtures import change_rows, fold_mixtures
from selfcond.model.anatomy import embedding_weight, text_config, unwrap
from selfcond.model.patching import claimed
from selfcond.model.sites import Layout, Site, find_sites


def fold(model: nn.Module, condition: Condition) -> None:
    """Write the condition into the model's weights permanently, with the config flags that its biases need.

    Args:
        model: An unquantised causal language model.
        condition: A condition that applies at every position.

    Example:
        selfcond.fold(model, experts.top(30))
    """
    folding = Folding(model, condition)
    with claimed(folding.model, "fold"), ExitStack() as undo:
        folding.apply(undo)
        undo.pop_all()


@contextmanager
def folded(model: nn.Module, condition: Condition) -> Iterator[None]:
    """Fold the condition into the weights until the block ends, and then restore them bit for bit.

    Args:
        model: An unquantised causal language model.
        condition: A condition that applies at every position.

    Example:
        with selfcond.folded(model, experts.top(30)):
            model.generate(**batch)
    """
    folding = Folding(model, condition)
    with ExitStack() as undo:
        with claimed(folding.model, "fold"):
            folding.apply(undo)
        yield


class Folding:
    """The changes that fold a condition into a model. The constructor refuses one that cannot be folded."""

    def __init__(self, model: nn.Module, condition: Condition) -> None:
        check_everywhere(condition)
        self.model, self.condition = unwrap(model), condition
        check_foldable(self.model, find_sites(self.model))
        checker = ConditionChecker(self.model)
        checker.check(condition)
        self.sites = checker.layout.sites
        _check_unshared(self.model, [self.sites[layer] for layer in condition.layers])
        shifted = [layer for layer, _, _, shift in condition.by_site() if shift.any()]
        self.flags = plan_biases(self.model, checker.layout, shifted)

    def apply(self, undo: ExitStack) -> dict[str, Tensor]:
        """Change the model, and return the changed biases by name, not yet rounded to the model's dtype."""
        for flag, added in self.flags.items():
            undo.callback(setattr, text_config(self.model), flag, False)
            setattr(text_config(self.model), flag, True)
            for name, shape in added.items():
                self._add_bias(undo, self.model.get_submodule(name.removesuffix(".bias")), shape)
        biases, mixtures = {}, {}
        for layer, *entries in self.condition.by_site():
            if self.sites[layer].kind == "mixture":
                mixtures[self.sites[layer]] = entries
            elif (bias := _fold_site(undo, self.sites[layer], *entries)) is not None:
                biases[f"{layer}.bias"] = bias
        if mixtures:  # These come last, since a shared expert's sites are forced before its block's output.
            fold_mixtures(undo, self.model, mixtures)
        inner = tuple(f"{site.name}." for site in mixtures)
        return {name: bias for name, bias in biases.items() if not name.startswith(inner)}

    def _add_bias(self, undo: ExitStack, module: nn.Module, shape: torch.Size) -> None:
        if getattr(module, "bias", None) is None:
            like = next(module.parameters(), embedding_weight(self.model))
            undo.callback(setattr, module, "bias", None)
            with torch.inference_mode(False):
                module.bias = nn.Parameter(like.new_zeros(shape), like.requires_grad)


def check_everywhere(condition: Condition, is_vector: bool = False) -> None:
    """Refuse anything but one condition that applies at every position."""
    if not isinstance(condition, Condition):
        raise SelfcondError(
            f"expected one Condition, not {type(condition).__name__}; make it with experts.top(k), and "
            "join several with selfcond.combine"
        )
    if not condition.is_everywhere:
        raise not_everywhere(is_vector, 'use with_positions("all"), or generate with the condition instead')


def check_foldable(model: PreTrainedModel, layout: Layout) -> None:
    """Refuse a model whose weights are not plain numbers in memory."""
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise SelfcondError("the model has an adapter such as LoRA; merge it first, with merge_and_unload()")
    if any(weight.is_meta for weight in model.parameters()):
        raise SelfcondError("some of the model's weights are offloaded; load it whole, as with --device cpu")
    plain = (
        isinstance(s.module, nn.Linear | Conv1D) and s.weight is not None
        for s in layout.sites.values()
        if s.kind == "linear"
    )
    if getattr(model.config, "quantization_config", None) or not all(plain):
        raise SelfcondError(
            "the model is quantised, or its sites are not plain linear layers; fold the unquantised model, "
            "and quantise the result"
        )


def _check_unshared(model: PreTrainedModel, sites: list[Site]) -> None:
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    for site in sites:
        if any(owners[id(weight)] > 1 for weight in site.module.parameters()):
            raise SelfcondError(
                f"{site.name} shares its weights with another layer, which folding would change too; find "
                "the experts at other sites, with --sites"
            )


def _fold_site(undo: ExitStack, site: Site, *entries: np.ndarray) -> Tensor | None:
    weight, bias = site.weight, site.bias
    assert weight is not None
    units, scale, shift = (torch.tensor(values, device=weight.device) for values in entries)
    change_rows(undo, site.name, weight, units, scale, None)
    if not isinstance(bias, Tensor):
        return None
    exact = change_rows(undo, site.name, bias, units, scale, shift)
    return bias.detach().to(exact.dtype).index_put((units,), exact)
