"""From sources that have been read to conditions, once the model is there."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import torch

from selfcond.catalog.catalog import Saved, follow
from selfcond.catalog.sources import Sources
from selfcond.catalog.tuned import CachedK
from selfcond.concepts import Concept
from selfcond.conditions.condition import Condition
from selfcond.conditions.fit import Fit
from selfcond.conditions.recipe import Recipe, Setting
from selfcond.errors import SelfcondError
from selfcond.experts.table import Experts
from selfcond.model.anatomy import Tokenizer, unwrap
from selfcond.model.sites import Site, select_sites


class Resolver:
    """`read` is what `sources.read` gave."""

    def __init__(
        self, model: torch.nn.Module, tokenizer: Tokenizer, sources: Sources, read: Sequence[Concept | Saved]
    ) -> None:
        self.model, self.tokenizer, self.sources, self.read = model, tokenizer, sources, read

    @cached_property
    def fit(self) -> Fit:
        return Fit(unwrap(self.model))

    @property
    def sites(self) -> list[Site]:
        """Those in which a concept's experts are sought."""
        return select_sites(list(self.fit.layout.sites.values()), self.sources.sites)

    def tuned(self, source: Concept | Experts) -> CachedK:
        if isinstance(source, Experts):
            self.fit.check(source.top(1))  # or a table for another model would only be called untuned
            return CachedK.of_table(self.fit.identity, source)
        names = [site.name for site in self.sites]
        return CachedK.of_concept(self.fit.identity, source, names, self.sources.pool)

    def tables(self, largest_k: int) -> list[Saved]:
        """A table or a saved condition for each source. Concepts are run through the model."""
        if not self.sources.concepts:
            return cast(list[Saved], self.read)
        if largest_k > (units := sum(site.width for site in self.sites)):
            raise SelfcondError(f"k is {largest_k:,}, but the model has {units:,} units; give a smaller k")

        from selfcond.experts.finding import find_all_experts

        concepts = cast(list[Concept], self.read)
        return list(find_all_experts(self.model, self.tokenizer, concepts, **self.sources.finding))

    def conditions(self, recipes: Sequence[Recipe], settings: Sequence[Setting]) -> list[list[Condition]]:
        """[sources][recipes]. Where k is lacking, it is that of the first of `settings` that was tuned."""

        def with_k(source: Concept | Saved, recipe: Recipe) -> Recipe:
            if isinstance(source, Condition) or not recipe.lacks_k:
                return recipe
            return replace(recipe, k=self.tuned(source).get(*settings))

        whole = [[with_k(source, recipe) for recipe in recipes] for source in self.read]  # before slow work
        tables = self.tables(max(recipe.k or 0 for own in whole for recipe in own))
        return [[follow(recipe, table) for recipe in own] for table, own in zip(tables, whole, strict=True)]
