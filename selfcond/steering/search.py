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


@dataclass(frozen=True)
class Rule:
    """Judges trials against the plain model's on the same eval_set."""

    plain: Trial
    limits: Limits
    suppresses: bool

    def bounds(self, trial: Trial) -> dict[str, float]:
        """The most of each measure that the trial may have; of `answers`, the least."""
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
        """The measures that are past their limits."""
        return [
            name
            for name, bound in self.bounds(trial).items()
            if not (getattr(trial, name) - bound) * (-1 if name == "answers" else 1) <= 1e-9
        ]

    def effect(self, trial: Trial) -> float:
        """How far presence has moved the wanted way."""
        return (trial.presence - self.plain.cut_to(trial).presence) * (-1 if self.suppresses else 1)

    def is_effective(self, trial: Trial) -> bool:
        """Whether the effect is beyond chance. Without one, both sets of texts would share a spread."""
        spread = np.std(trial.presences + self.plain.cut_to(trial).presences)
        return bool(self.effect(trial) > max(1e-9, Z * spread * math.sqrt(2 / len(trial.presences))))

    def score(self, trial: Trial) -> float:
        """The effect, times the share that remains of each of the plain model's virtues."""
        plain = self.plain.cut_to(trial)
        kept = [
            plain.perplexity / trial.perplexity,
            (1 - trial.repetition) / (1 - plain.repetition),
            trial.answers / plain.answers if plain.answers > 0 else 1,
            1 if math.isnan(plain.ordinary) else plain.ordinary / trial.ordinary,
        ]
        # No gain counts: a text that loops has a low perplexity.
        return max(0.0, self.effect(trial)) * float(np.nan_to_num(kept).clip(0, 1).prod())

    def rank(self, trial: Trial) -> tuple[float, float]:
        """Best last. On few texts a fault may be chance, so it only halves the worth."""
        return self.score(trial) / 2 ** len(self.exceeded_limits(trial)), self.effect(trial)


Sweep = Sequence[Trial]  # one way of steering, from weak to strong
Round = tuple[int, int]  # how many candidates take part, and how many texts each has by its end
ATTEMPTS = 3  # at confirming
BY_LENGTH = ("perplexity", "repetition")  # the measures that change with the length of the texts


@dataclass(frozen=True)
class Search:
    rule: Rule
    trials: Sequence[Trial]  # each with the texts that it got before it was dropped
    best: Trial | None
    fresh: tuple[Trial, Trial] | None  # the plain model and the last one tried, on the fresh eval_set
    exceeded_limits: Sequence[str] = ()  # of that one, over both eval_sets


def search(
    evaluator: Evaluator,
    sweeps: Sequence[Sweep],
    eval_sets: tuple[EvaluationSet, EvaluationSet],
    rounds: Sequence[Round],
    limits: Limits,
    suppresses: bool,
) -> Search:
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
    for places, texts in rounds:
        alive = alive[:places]
        evaluator.measure([rule.plain, *alive], eval_sets[0], texts)
        if rule.plain.empty == 1:
            raise SelfcondError("the plain model writes nothing after these prompts; use --chat or others")
        alive = sorted(alive, key=rule.rank, reverse=True)  # stable, so the weaker wins a tie
    weaker = {strong: weak for sweep in sweeps for weak, strong in pairwise(sweep)}
    stronger = {weak: strong for strong, weak in weaker.items()}
    hopeful = [trial for trial in alive if rule.score(trial) > 0]
    queue = sorted(hopeful, key=lambda trial: bool(rule.exceeded_limits(trial)))
    again, result = Rule(Trial("plain"), limits, suppresses), Search(rule, trials, None, None)
    tried: list[Trial] = []
    while queue and len(tried) < ATTEMPTS:
        trial = queue[0]
        evaluator.measure([trial], eval_sets[0], rounds[-1][1])  # it may have been dropped early
        fresh = Trial(trial.label, trial.condition, trial.k)
        evaluator.measure([fresh] if again.plain.samples else [again.plain, fresh], eval_sets[1])
        # The effect must show on texts that had no say in the choice. Costs are judged on all the texts.
        exceeded = Rule(rule.plain.cut_to(trial) + again.plain, limits, suppresses).exceeded_limits(
            trial + fresh
        )
        if eval_sets[1].max_new_tokens:  # texts of one length must not make up for those of another
            apart = {*rule.exceeded_limits(trial), *again.exceeded_limits(fresh)} - set(exceeded)
            exceeded += [name for name in BY_LENGTH if name in apart]
        holds = again.is_effective(fresh) and not exceeded
        result = Search(rule, trials, trial if holds else None, (again.plain, fresh), exceeded)
        if holds:
            break
        tried.append(trial)
        neighbour = (weaker if exceeded else stronger).get(trial)  # it cost too much, or else did too little
        queue = [other for other in (neighbour, *queue) if other is not None and other not in tried]
    return result
