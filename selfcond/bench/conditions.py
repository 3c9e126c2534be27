"""The conditions that the benchmark forces: the user's own, or random units."""

from dataclasses import replace

import numpy as np
import torch

from selfcond.conditions.condition import Condition
from selfcond.experts.table import Experts
from selfcond.model.sites import find_sites

Source = Experts | Condition | None  # None: random units


def possible_ks(model: torch.nn.Module, source: Source) -> range:
    if isinstance(source, Condition):
        return range(len(source), len(source) + 1)
    most = sum(site.width for site in find_sites(model).sites.values()) if source is None else len(source)
    return range(1, most + 1)


def distinct_conditions(model: torch.nn.Module, source: Source, count: int, k: int) -> list[Condition]:
    """The user's condition comes first. The others force its units with other numbers."""
    if source is None:
        return random_conditions(model, count, k)
    own = source if isinstance(source, Condition) else source.top(k)
    shares = [1 - i / (2 * count) for i in range(count)]
    if own.shift.any():  # scales stay, so an overwrite remains one
        return [replace(own, shift=own.shift * share) for share in shares]
    return [own.with_strength(share) for share in shares]


def random_conditions(model: torch.nn.Module, count: int, k: int) -> list[Condition]:
    """Units drawn from all sites alike: the worst case, since real experts gather in a few."""
    sites = list(find_sites(model).sites.values())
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
