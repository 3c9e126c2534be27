"""The search behind `steer` and `tune`: successive halving of candidates, then a check on new prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from selfcond.errors import SelfcondError
from selfcond.steering.evaluation_set import EvaluationSet
from selfcond.steering.measures import Evaluator, Trial, Z
from selfcond.steering.options import LIMIT_OPTIONS, Limits

CONFIRMATIONS = 3  # At most this many candidates are tried on the fresh prompts.
ATTEMPTS = 6  # At most this many candidates get all the texts of the search after its last round.
COSTS = {  # A field of `Limits` -> the measure that it limits.
    "perplexity": "the perplexity",
    "repetition": "the repetition",
    "empty": "the share of blank texts",
    "answers": "the number of correct answers",
    "ordinary": "the perplexity of ordinary text",
}
LOWER_BOUNDS = ("answers",)  # More of these is better, so their limits are minimums.
# These limits are added to the plain model's value. The others multiply it.
ADDED_LIMITS = ("repetition", "empty")

Sweep = Sequence[Trial]  # One method of steering, from weak to strong.
Round = tuple[int, int]  # How many candidates take part, and how many texts each has by the round's end.


@dataclass(frozen=True)
class Rule:
    """Compares trials with the plain model's trial on the same evaluation set."""

    plain: Trial
    limits: Limits
    suppresses: bool
    min_gain: float = 0.0  # The smallest effect that counts, as a share of the largest possible effect.
    discounts_perplexity: bool = True  # If this is off, perplexity has a limit but no part in the score.

    def bounds(self, trial: Trial) -> dict[str, float]:
        """Return the highest allowed value of each measure, or the lowest for those in `LOWER_BOUNDS`."""
        plain, limits = self.plain.cut_to(trial), self.limits
        bounds = {
            "perplexity": max(plain.perplexity * limits.perplexity, limits.fluent_below),
            "repetition": plain.repetition + limits.repetition,
            "empty": plain.empty + limits.empty,
            "answers": plain.answers * limits.answers,
            "ordinary": plain.ordinary * limits.ordinary,
        }
        return {name: bound for name, bound in bounds.items() if not math.isnan(bound)}

    def in_force(self, trial: Trial) -> set[str]:
        """Return the fields of `Limits` that bound this trial."""
        bounds = self.bounds(trial)
        if not bounds.get("answers"):  # No share of nothing can be lost.
            bounds.pop("answers", None)
        if trial.is_too_short:
            bounds.pop("perplexity", None)
        is_fixed = bounds.get("perplexity") == self.limits.fluent_below
        return {"fluent_below" if name == "perplexity" and is_fixed else name for name in bounds}

    def exceeded_limits(self, trial: Trial) -> list[str]:
        """Return the names of the measures that are past their limits."""
        return [
            name
            for name, bound in self.bounds(trial).items()
            if not (getattr(trial, name) - bound) * (-1 if name in LOWER_BOUNDS else 1) <= 1e-9
            and not (name == "perplexity" and trial.is_too_short)
        ]

    def effect(self, trial: Trial) -> float:
        """Return how far the concept's presence has moved in the wanted direction."""
        return (trial.presence - self.plain.cut_to(trial).presence) * (-1 if self.suppresses else 1)

    def needed_effect(self, trial: Trial) -> float:
        """Return the smallest effect that counts. Chance is judged by the pooled variance of both trials."""
        plain = self.plain.cut_to(trial)
        chance = Z * float(np.std(trial.presences + plain.presences)) * math.sqrt(2 / len(trial.presences))
        return max(1e-9, chance, self.min_gain * (plain.presence if self.suppresses else 1 - plain.presence))

    def is_effective(self, trial: Trial) -> bool:
        return self.effect(trial) > self.needed_effect(trial)

    def cost(self, trial: Trial, name: str) -> float:
        """Return a measure in the terms of its limit: as a rise over the plain model's, or as a multiple."""
        own, plain = getattr(trial, name), getattr(self.plain.cut_to(trial), name)
        return own - plain if name in ADDED_LIMITS else own / plain

    def faults(self, trial: Trial) -> list[str]:
        """Say which limits the trial exceeds and by how much, and whether its effect is too small."""
        faults = []
        for name in self.exceeded_limits(trial):
            cost, limit = self.cost(trial, name), getattr(self.limits, name)
            # A cost that is just past its limit must not be rounded to that limit.
            shown = f"{cost:.2f}" if abs(cost - limit) > 0.005 else f"{cost:.4f}"
            how = f"{shown} above" if name in ADDED_LIMITS else f"{shown} times"
            measured = "could not be measured" if math.isnan(cost) else f"is {how} the plain model's"
            faults.append(f"{COSTS[name]} {measured} ({LIMIT_OPTIONS[name]} is {limit:g})")
        if not self.is_effective(trial):
            plain, needed = self.plain.cut_to(trial).presence, self.needed_effect(trial)
            goal = f"below {plain - needed:.2f}" if self.suppresses else f"above {plain + needed:.2f}"
            faults.append(f"the presence went from {plain:.2f} to {trial.presence:.2f}, and had to be {goal}")
        return faults

    def score(self, trial: Trial) -> float:
        """Return the effect, discounted by what the trial loses against the plain model.

        There is a factor for perplexity, repetition, correct answers and perplexity on ordinary text.
        """
        plain = self.plain.cut_to(trial)
        kept = [
            plain.perplexity / trial.perplexity
            if self.discounts_perplexity and not trial.is_too_short
            else 1,
            (1 - trial.repetition) / (1 - plain.repetition),
            trial.answers / plain.answers if plain.answers > 0 else 1,
            1 if math.isnan(plain.ordinary) else plain.ordinary / trial.ordinary,
        ]
        # No factor may exceed 1, because a text that loops has a low perplexity.
        return max(0.0, self.effect(trial)) * float(np.nan_to_num(kept).clip(0, 1).prod())

    def rank(self, trial: Trial) -> tuple[float, float]:
        """Return a sort key. A limit may be exceeded by chance, so that only halves the score."""
        return self.score(trial) / 2 ** len(self.exceeded_limits(trial)), self.effect(trial)


class Attempt(NamedTuple):
    """A finalist of the search, with the last texts that it got and the rule that judged those."""

    trial: Trial
    rule: Rule
    is_fresh: bool  # Whether the texts are from the fresh set.


@dataclass(frozen=True)
class Search:
    rule: Rule
    trials: Sequence[Trial]  # Each has the texts that it got before it was dropped.
    best: Trial | None  # It is None if no candidate was confirmed.
    attempts: Sequence[Attempt]  # If there is a winner, the last attempt is its confirmation.

    @property
    def closest(self) -> list[Attempt]:
        """The attempts, with those first that reached the fresh set, and then those that did the most."""
        return sorted(self.attempts, key=lambda a: (a.is_fresh, a.rule.rank(a.trial)), reverse=True)


def search(
    evaluator: Evaluator,
    sweeps: Sequence[Sweep],
    eval_sets: tuple[EvaluationSet, EvaluationSet],
    rounds: Sequence[Round],
    limits: Limits,
    suppresses: bool,
    min_gain: float = 0.0,
    discounts_perplexity: bool = True,
) -> Search:
    """Find the best candidate on the first evaluation set, and confirm it on the second.

    Give it an evaluator from `Evaluator.opened`, so that all the rounds share one engine.
    The winner keeps every limit on each set taken alone, so none of its figures is past a limit.
    """
    rule, fresh_rule = (
        Rule(Trial("plain"), limits, suppresses, min_gain, discounts_perplexity) for _ in eval_sets
    )
    trials = [trial for sweep in sweeps for trial in sweep]
    ranked = _halve(evaluator, trials, eval_sets[0], rounds, rule)
    weaker = {strong: weak for sweep in sweeps for weak, strong in pairwise(sweep)}
    stronger = {weak: strong for strong, weak in weaker.items()}
    promising = [trial for trial in ranked if rule.score(trial) > 0]
    queue = sorted(promising, key=lambda trial: bool(rule.exceeded_limits(trial)))
    attempts: dict[Trial, Attempt] = {}
    while queue and len(attempts) < ATTEMPTS and sum(a.is_fresh for a in attempts.values()) < CONFIRMATIONS:
        trial = queue[0]
        evaluator.measure([trial], eval_sets[0], rounds[-1][1])  # It may have been dropped early.
        attempts[trial] = Attempt(trial, rule, False)
        if not (is_costly := bool(rule.exceeded_limits(trial))):
            fresh = Trial(trial.label, trial.condition, trial.k)
            evaluator.measure(
                [fresh] if fresh_rule.plain.samples else [fresh_rule.plain, fresh], eval_sets[1]
            )
            attempts[trial] = Attempt(fresh, fresh_rule, True)
            if not fresh_rule.faults(fresh):
                return Search(rule, trials, trial, list(attempts.values()))
            is_costly = bool(fresh_rule.exceeded_limits(fresh))
        # Try a weaker setting next if this one cost too much, and a stronger one if it did too little.
        neighbour = (weaker if is_costly else stronger).get(trial)
        queue = [other for other in (neighbour, *queue) if other is not None and other not in attempts]
    return Search(
        rule,
        trials,
        None,
        list(attempts.values()) or [Attempt(t, rule, False) for t in ranked[:CONFIRMATIONS]],
    )


def _halve(
    evaluator: Evaluator, trials: list[Trial], eval_set: EvaluationSet, rounds: Sequence[Round], rule: Rule
) -> list[Trial]:
    """Give ever fewer trials ever more texts. Return all the trials, with the best first."""
    alive = trials
    dropped: list[Trial] = []
    for survivors, texts in rounds:
        alive, dropped = alive[:survivors], alive[survivors:] + dropped
        evaluator.measure([rule.plain, *alive], eval_set, texts)
        if rule.plain.empty == 1:
            raise SelfcondError(
                "the plain model writes nothing after these prompts; use --chat or other prompts"
            )
        alive = sorted(alive, key=rule.rank, reverse=True)  # The sort is stable, so the weaker wins a tie.
    return alive + dropped
