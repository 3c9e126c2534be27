"""The search behind `steer` and `tune`: successive halving of candidates, then a check on new prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from selfcond.errors import SelfcondError
from selfcond.steering.evaluation_set import EvaluationSet
from selfcond.steering.measures import Evaluator, Trial, Z
from selfcond.steering.options import Limits

CONFIRMATIONS = 3  # At most this many candidates are tried on the fresh prompts.
BY_LENGTH = ("perplexity", "repetition")  # These measures change with the length of the texts.

Sweep = Sequence[Trial]  # One method of steering, from weak to strong.
Round = tuple[int, int]  # How many candidates take part, and how many texts each has by the round's end.


@dataclass(frozen=True)
class Rule:
    """Compares trials with the plain model's trial on the same evaluation set."""

    plain: Trial
    limits: Limits
    suppresses: bool

    def bounds(self, trial: Trial) -> dict[str, float]:
        """Return the highest allowed value of each measure, except for `answers`, which has a lowest."""
        plain, limits = self.plain.cut_to(trial), self.limits
        bounds = {
            "perplexity": max(plain.perplexity * limits.perplexity, limits.fluent_below),
            "repetition": plain.repetition + limits.repetition,
            "empty": plain.empty + limits.empty,
            "answers": plain.answers * limits.answers,
            "ordinary": plain.ordinary * limits.ordinary,
        }
        return {name: bound for name, bound in bounds.items() if not math.isnan(bound)}

    def exceeded_limits(self, trial: Trial) -> list[str]:
        """Return the names of the measures that are past their limits."""
        return [
            name
            for name, bound in self.bounds(trial).items()
            if not (getattr(trial, name) - bound) * (-1 if name == "answers" else 1) <= 1e-9
        ]

    def effect(self, trial: Trial) -> float:
        """Return how far the concept's presence has moved in the wanted direction."""
        return (trial.presence - self.plain.cut_to(trial).presence) * (-1 if self.suppresses else 1)

    def is_effective(self, trial: Trial) -> bool:
        """Test whether the effect is beyond chance, with the pooled variance of both sets of texts."""
        spread = np.std(trial.presences + self.plain.cut_to(trial).presences)
        return bool(self.effect(trial) > max(1e-9, Z * spread * math.sqrt(2 / len(trial.presences))))

    def score(self, trial: Trial) -> float:
        """Return the effect, discounted by what the trial loses against the plain model.

        There is a factor for perplexity, repetition, correct answers and perplexity on ordinary text.
        """
        plain = self.plain.cut_to(trial)
        kept = [
            plain.perplexity / trial.perplexity,
            (1 - trial.repetition) / (1 - plain.repetition),
            trial.answers / plain.answers if plain.answers > 0 else 1,
            1 if math.isnan(plain.ordinary) else plain.ordinary / trial.ordinary,
        ]
        # No factor may exceed 1, because a text that loops has a low perplexity.
        return max(0.0, self.effect(trial)) * float(np.nan_to_num(kept).clip(0, 1).prod())

    def rank(self, trial: Trial) -> tuple[float, float]:
        """Return a sort key. A limit may be exceeded by chance, so that only halves the score."""
        return self.score(trial) / 2 ** len(self.exceeded_limits(trial)), self.effect(trial)


@dataclass(frozen=True)
class Search:
    rule: Rule
    trials: Sequence[Trial]  # Each has the texts that it got before it was dropped.
    best: Trial | None  # It is None if no candidate was confirmed.
    fresh: tuple[Trial, Trial] | None  # The plain model and the last candidate tried, on the fresh set.
    exceeded_limits: Sequence[str] = ()  # The limits that this candidate exceeded, over both sets.


def search(
    evaluator: Evaluator,
    sweeps: Sequence[Sweep],
    eval_sets: tuple[EvaluationSet, EvaluationSet],
    rounds: Sequence[Round],
    limits: Limits,
    suppresses: bool,
) -> Search:
    """Find the best candidate on the first evaluation set, and confirm it on the second."""
    with evaluator.opened([trial for sweep in sweeps for trial in sweep], eval_sets) as opened:
        return _search(opened, sweeps, eval_sets, rounds, limits, suppresses)


def _search(
    evaluator: Evaluator,
    sweeps: Sequence[Sweep],
    eval_sets: tuple[EvaluationSet, EvaluationSet],
    rounds: Sequence[Round],
    limits: Limits,
    suppresses: bool,
) -> Search:
    rule = Rule(Trial("plain"), limits, suppresses)
    trials = alive = [trial for sweep in sweeps for trial in sweep]
    for survivors, texts in rounds:
        alive = alive[:survivors]
        evaluator.measure([rule.plain, *alive], eval_sets[0], texts)
        if rule.plain.empty == 1:
            raise SelfcondError(
                "the plain model writes nothing after these prompts; use --chat or other prompts"
            )
        alive = sorted(alive, key=rule.rank, reverse=True)  # The sort is stable, so the weaker wins a tie.
    weaker = {strong: weak for sweep in sweeps for weak, strong in pairwise(sweep)}
    stronger = {weak: strong for strong, weak in weaker.items()}
    promising = [trial for trial in alive if rule.score(trial) > 0]
    queue = sorted(promising, key=lambda trial: bool(rule.exceeded_limits(trial)))
    fresh_rule, result = Rule(Trial("plain"), limits, suppresses), Search(rule, trials, None, None)
    tried: list[Trial] = []
    while queue and len(tried) < CONFIRMATIONS:
        trial = queue[0]
        evaluator.measure([trial], eval_sets[0], rounds[-1][1])  # It may have been dropped early.
        fresh = Trial(trial.label, trial.condition, trial.k)
        evaluator.measure([fresh] if fresh_rule.plain.samples else [fresh_rule.plain, fresh], eval_sets[1])
        # The effect must show on texts that played no part in the choice. Costs use all the texts.
        exceeded = Rule(rule.plain.cut_to(trial) + fresh_rule.plain, limits, suppresses).exceeded_limits(
            trial + fresh
        )
        if eval_sets[1].max_new_tokens:  # Texts of one length must not make up for those of another.
            in_either = {*rule.exceeded_limits(trial), *fresh_rule.exceeded_limits(fresh)} - set(exceeded)
            exceeded += [name for name in BY_LENGTH if name in in_either]
        is_confirmed = fresh_rule.is_effective(fresh) and not exceeded
        result = Search(rule, trials, trial if is_confirmed else None, (fresh_rule.plain, fresh), exceeded)
        if is_confirmed:
            break
        tried.append(trial)
        # Try a weaker setting next if this one cost too much, and a stronger one if it did too little.
        neighbour = (weaker if exceeded else stronger).get(trial)
        queue = [other for other in (neighbour, *queue) if other is not None and other not in tried]
    return result
