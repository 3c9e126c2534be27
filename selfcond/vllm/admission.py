"""Turning a request's `condition` into a condition that the workers can force, or refusing it."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypedDict
from weakref import WeakKeyDictionary

import numpy as np
import xxhash

from selfcond.catalog.catalog import Catalog
from selfcond.catalog.parsing import ConditionError, parse_condition
from selfcond.conditions.condition import Condition
from selfcond.conditions.recipe import Recipe
from selfcond.engine.sampler import check_scorable
from selfcond.vllm.condition_cache import ForcedSpans

CONDITION, CHAT = "condition", "selfcond_chat"  # These are keys of a request's extra arguments.
LONGEST_TEXT = 8192
TYPICAL_PROMPT = 3  # Every longer prompt gives a condition the same stages.
# This is far past any useful value. Larger ones overflow, and vLLM would leave NaN in cache blocks that it
# reuses.
LARGEST_VALUE = 1e6


class Report(TypedDict):
    """A worker's limits."""

    refused: dict[str, str]  # The reason why a site cannot be forced, by the site's name.
    slots: int  # The most conditions that it can hold.
    units: int  # The most forced units that it can hold.
    largest: float  # The largest finite value of the model's dtype.


class Admission:
    """Checks requests against the catalog and the workers' limits. Any thread may call it.

    A request gives its condition in its model's name, in the field `condition`, or under the key "condition"
    of `vllm_xargs` or `extra_args`. A caller that tokenises a chat itself also sets "selfcond_chat" to 1
    there.
    """

    def __init__(self, catalog: Catalog, reports: Sequence[Report]) -> None:
        self.catalog = catalog
        self.refused = {site: why for report in reports for site, why in report["refused"].items()}
        self.slots = min(report["slots"] for report in reports)
        self.units = min(report["units"] for report in reports)
        self.largest = min(LARGEST_VALUE, *(report["largest"] for report in reports))
        self._digests: WeakKeyDictionary[Condition, str] = WeakKeyDictionary()

    def admit(self, arguments: Mapping[str, Any], scores_prompt: bool) -> Condition | None:
        """Return the request's condition, or None if it forces nothing. A bad one raises SelfcondError."""
        recipes, chat = _recipes(arguments), bool(arguments.get(CHAT))
        condition = self.catalog.recall(recipes, chat) or self.catalog.condition(recipes, chat)
        if condition is None or not len(condition):
            return None
        self._checked_digest(condition)
        if condition.parts:  # The frontend has no tokens yet, but must also refuse what will not fit.
            self.spans(condition, TYPICAL_PROMPT, chat)
        if scores_prompt:
            check_scorable(condition, chat)
        return condition

    def spans(
        self, condition: Condition, prompt_length: int, chat: bool
    ) -> tuple[ForcedSpans, dict[str, Condition]]:
        """Return the spans that a request forces, and the condition of each span by its digest.

        A digest covers the entries alone, so conditions with the same one share a slot and cached blocks.
        """
        spans, entries, units = [], {}, 0
        for span, own in condition.stages(prompt_length, chat):
            if size := len(own):
                digest = self._checked_digest(own)
                spans.append((digest, span.start, span.stop))
                units += size * (digest not in entries)
                entries[digest] = own
        self._check_room(condition, units)
        return tuple(spans), entries

    def knows(self, arguments: Mapping[str, Any]) -> bool:
        """Whether `admit` would find the condition with no file to read and nothing to make."""
        try:
            return self.catalog.recall(_recipes(arguments), bool(arguments.get(CHAT))) in self._digests
        except ConditionError:
            return False

    def _checked_digest(self, condition: Condition) -> str:
        if (digest := self._digests.get(condition)) is None:
            self._check(condition)
            digest = self._digests[condition] = _digest(condition)
        return digest

    def _check(self, condition: Condition) -> None:
        self.catalog.target.check(condition)
        what = f"the condition {condition.name}"
        if site := next((layer for layer in condition.layers if layer in self.refused), None):
            raise ConditionError(
                f"{what} forces {site}, which {self.refused[site]}; find its experts with --sites that leave "
                "it out"
            )
        self._check_room(condition, len(condition))
        if max(np.abs(condition.scale).max(), np.abs(condition.shift).max()) > self.largest:
            raise ConditionError(f"{what} has a value past {self.largest:,.0f}; lower the strength")

    def _check_room(self, condition: Condition, units: int) -> None:
        if units > self.units:
            raise ConditionError(
                f"the condition {condition.name} forces {units:,} units, and this server has room for "
                f"{self.units:,}; give a smaller k, or raise SELFCOND_UNITS"
            )


def scores_prompt(params: Any) -> bool:
    """Whether vLLM's SamplingParams ask for log-probabilities of the prompt's tokens."""
    return params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None


def _recipes(arguments: Mapping[str, Any]) -> tuple[Recipe, ...]:
    given = arguments.get(CONDITION)
    return _parse_text(given) if isinstance(given, str) else parse_condition(_decoded(given))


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
