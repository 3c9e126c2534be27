"""From a request's `condition` to a condition that the workers can force, or a refusal."""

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
from selfcond.vllm.ledger import Ticket

CONDITION, CHAT = "condition", "selfcond_chat"  # in a request's extra arguments
LONGEST_TEXT = 8192
TYPICAL_PROMPT = 3  # every longer prompt gives a condition the same stages
# Far past any useful value. Larger ones overflow, and vLLM would leave NaN in cache blocks that it reuses.
LARGEST_VALUE = 1e6


class Report(TypedDict):
    """What a worker tells of itself."""

    refused: dict[str, str]  # why it cannot force a site, by the site's name
    slots: int  # its room for conditions
    units: int  # and for their entries
    largest: float  # the largest number of the model's dtype


class Admission:
    """Any thread may call it."""

    def __init__(self, catalog: Catalog, reports: Sequence[Report]) -> None:
        self.catalog = catalog
        self.refused = {site: why for report in reports for site, why in report["refused"].items()}
        self.slots = min(report["slots"] for report in reports)
        self.units = min(report["units"] for report in reports)
        self.largest = min(LARGEST_VALUE, *(report["largest"] for report in reports))
        self._digests: WeakKeyDictionary[Condition, str] = WeakKeyDictionary()

    def admit(self, arguments: Mapping[str, Any], scores_prompt: bool) -> Condition | None:
        """None where nothing is to be forced. Raises a SelfcondError."""
        recipes, chat = _recipes(arguments), bool(arguments.get(CHAT))
        condition = self.catalog.recall(recipes, chat) or self.catalog.condition(recipes, chat)
        if condition is None or not len(condition):
            return None
        self._checked_digest(condition)
        if condition.parts:  # so that a frontend, which has no tokens yet, also refuses what will not fit
            self.ticket(condition, TYPICAL_PROMPT, chat)
        if scores_prompt:
            check_scorable(condition, chat)
        return condition

    def ticket(
        self, condition: Condition, prompt_length: int, chat: bool
    ) -> tuple[Ticket, dict[str, Condition]]:
        """What a request is to force where, and the entries that this needs, by digest.

        A digest covers the entries alone, so conditions with the same one share a slot and cached blocks.
        """
        ticket, entries, units = [], {}, 0
        for span, own in condition.stages(prompt_length, chat):
            if size := len(own):
                digest = self._checked_digest(own)
                ticket.append((digest, span.start, span.stop))
                units += size * (digest not in entries)
                entries[digest] = own
        self._check_room(condition, units)
        return tuple(ticket), entries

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
