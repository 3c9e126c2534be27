"""From a request's `condition` to a condition that the workers can force, or a refusal."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict
from weakref import WeakKeyDictionary

import numpy as np
import xxhash

from selfcond.conditions.condition import Condition
from selfcond.conditions.recipe import Recipe
from selfcond.errors import SelfcondError
from selfcond.steering.catalog import Catalog
from selfcond.steering.errors import ConditionError
from selfcond.steering.parsing import parse_condition

CONDITION, CHAT = "condition", "selfcond_chat"  # in a request's extra arguments
LONGEST_TEXT = 8192
# Far past any useful value. Larger ones overflow, and vLLM would leave NaN in cache blocks that it reuses.
LARGEST_VALUE = 1e6


class Report(TypedDict):
    """What a worker tells of itself."""

    refused: dict[str, str]  # why it cannot force a site, by the site's name
    units: int  # its room for entries
    largest: float  # the largest number of the model's dtype


class Admitted(NamedTuple):
    condition: Condition
    digest: str  # of its entries alone: conditions with the same digest share a slot and cached blocks


class Admission:
    """Any thread may call it."""

    def __init__(self, catalog: Catalog, reports: Sequence[Report]) -> None:
        self.catalog = catalog
        self.refused = {site: why for report in reports for site, why in report["refused"].items()}
        self.units = min(report["units"] for report in reports)
        self.largest = min(LARGEST_VALUE, *(report["largest"] for report in reports))
        self._digests: WeakKeyDictionary[Condition, str] = WeakKeyDictionary()

    def admit(self, arguments: Mapping[str, Any]) -> Admitted | None:
        """None where nothing is to be forced. Raises a ConditionError."""
        given = arguments.get(CONDITION)
        recipes = _parse_text(given) if isinstance(given, str) else parse_condition(_decoded(given))
        condition = self.catalog.condition(recipes, bool(arguments.get(CHAT)))
        if condition is None or not len(condition):
            return None
        if (digest := self._digests.get(condition)) is None:
            self._check(condition)
            digest = self._digests[condition] = _digest(condition)
        return Admitted(condition, digest)

    def _check(self, condition: Condition) -> None:
        try:
            self.catalog.target.check(condition)
        except SelfcondError as error:
            raise ConditionError(str(error)) from None
        what = f"the condition {condition.name}"
        if site := next((layer for layer in condition.layers if layer in self.refused), None):
            raise ConditionError(
                f"{what} forces {site}, which {self.refused[site]}; find its experts with --sites that leave "
                "it out"
            )
        if len(condition) > self.units:
            raise ConditionError(
                f"{what} forces {len(condition):,} units, and this server has room for {self.units:,}; give "
                "a smaller k, or raise SELFCOND_UNITS"
            )
        if max(np.abs(condition.scale).max(), np.abs(condition.shift).max()) > self.largest:
            raise ConditionError(f"{what} has a value past {self.largest:,.0f}; lower the strength")


@lru_cache(maxsize=1024)
def _parse_text(text: str) -> tuple[Recipe, ...]:
    return parse_condition(_decoded(text))


def _decoded(given: object) -> object:
    """vLLM lets only strings, numbers and lists of them through, so an object comes as JSON in a string."""
    if isinstance(given, list):
        return [_decoded(part) if isinstance(part, str) else part for part in given]
    if not isinstance(given, str):
        return given
    if len(given) > LONGEST_TEXT:
        raise ConditionError(f"condition: it is longer than {LONGEST_TEXT:,} characters; name a saved one")
    try:
        return json.loads(given) if given.lstrip().startswith(("{", "[")) else given
    except (ValueError, RecursionError):
        raise ConditionError(
            "condition: it is not valid JSON; give a name, or json.dumps of an object"
        ) from None


def _digest(condition: Condition) -> str:
    digest = xxhash.xxh3_128(json.dumps([condition.layers, condition.offsets.tolist()]).encode())
    for values in (condition.units, condition.scale, condition.shift):
        digest.update(values.tobytes())
    return digest.hexdigest()
