"""Checking that a condition was made for a given model."""

import numpy as np
from transformers import PreTrainedModel

from selfcond.conditions.condition import Condition
from selfcond.conditions.extent import Extent
from selfcond.errors import SelfcondError
from selfcond.model.identity import Identity
from selfcond.model.probing import token_sites
from selfcond.model.sites import Layout, find_sites


class ConditionChecker:
    """Checks conditions against one model's identity, sites and widths."""

    def __init__(self, model: PreTrainedModel, layout: Layout | None = None) -> None:
        self.layout = layout or find_sites(model)
        self.identity = Identity.of(model, self.layout)
        self._numbers = {name: number for number, name in enumerate(self.layout.sites)}
        running = token_sites(model, self.layout)
        self.forcible = [name for name in self.layout.sites if name in running]
        self.unforcible = {number for name, number in self._numbers.items() if name not in running}
        self._widths = np.array([site.width for site in self.layout.sites.values()])
        self._accepted: set[Identity | Extent | None] = {None}
        self._sizes = {name: site.width for name, site in self.layout.sites.items()}
        self._ranked = {
            name: self._sizes[name] for name in self.forcible if self.layout.sites[name].kind == "linear"
        }

    def check(self, condition: Condition) -> np.ndarray:
        """Refuse a condition for another model. Return the site number of each of the condition's layers."""
        what = f"the condition {condition.name}".strip()
        if condition.identity not in self._accepted:
            assert condition.identity is not None
            condition.identity.check(self.identity, what)
            self._accepted.add(condition.identity)
        for extent in set(condition.extents) - self._accepted:
            extent.check(self._sizes, self._ranked, what, self.identity.name)
            self._accepted.add(extent)
        fix = f"it is for a different model than {self.identity.name}; find the experts on this one"
        try:
            numbers = np.array([self._numbers[layer] for layer in condition.layers], int)
        except KeyError as error:
            raise SelfcondError(f"{what} names the unknown site {error.args[0]}: {fix}") from None
        if idle := self.unforcible.intersection(numbers.tolist()):
            raise SelfcondError(
                f"{what} forces {list(self.layout.sites)[min(idle)]}, which does not run once on every token "
                "of a text; leave that site out"
            )
        highest = condition.units[condition.offsets[1:] - 1]
        if len(past := np.flatnonzero(highest >= self._widths[numbers])):
            layer = condition.layers[past[0]]
            raise SelfcondError(f"{what} forces unit {highest[past[0]]}, past the end of {layer}: {fix}")
        return numbers
