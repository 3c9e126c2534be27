"""The conditions that the benchmark forces: the user's own, or random units."""

from dataclasses import replace

import numpy as np
from transformers import PreTrainedModel

from selfcond.conditions.checker import ConditionChecker
from selfcond.conditions.condition import Condition
from selfcond.experts.table import Experts
from selfcond.model.sites import Site

Source = Experts | Condition | None  # None stands for random units.


def source_name(source: Source) -> str:
    if source is None:
        return "random"
    return source.name if isinstance(source, Condition) else source.concept


def possible_ks(model: PreTrainedModel, source: Source) -> range:
    """Return the numbers of units that a condition from `source` can force."""
    if isinstance(source, Condition):
        return range(len(source), len(source) + 1)
    most = sum(site.width for site in _sites(model)) if source is None else len(source)
    return range(1, most + 1)


def distinct_conditions(model: PreTrainedModel, source: Source, count: int, k: int) -> list[Condition]:
    """Return `count` conditions: the user's own, then others that force its units to other values."""
    if source is None:
        return random_conditions(model, count, k)
    own = source if isinstance(source, Condition) else source.top(k)
    shares = [1 - i / (2 * count) for i in range(count)]
    if own.shift.any():  # The scales are unchanged, so an overwrite stays an overwrite.
        return [replace(own, shift=own.shift * share) for share in shares]
    return [own.with_strength(share) for share in shares]


def random_conditions(model: PreTrainedModel, count: int, k: int) -> list[Condition]:
    """Pick units uniformly from all sites. This is the worst case, as real experts gather in a few."""
    sites = _sites(model)
    starts, rng = np.cumsum([0] + [site.width for site in sites]), np.random.default_rng(0)
    conditions = []
    for _ in range(count):
        units = rng.choice(starts[-1], k, replace=False)
        numbers = np.searchsorted(starts, units, side="right") - 1
        layers = [sites[number].name for number in numbers]
        conditions.append(
            Condition.from_entries(layers, units - starts[numbers], np.zeros(k), rng.normal(size=k))
        )
    return conditions


def _sites(model: PreTrainedModel) -> list[Site]:
    checker = ConditionChecker(model)
    return [checker.layout.sites[name] for name in checker.forcible]
