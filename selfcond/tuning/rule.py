"""The rule by which conditions are ranked and accepted."""

import math
from dataclasses import dataclass

import numpy as np

from selfcond.steering.measures.intervals import Z
from selfcond.steering.measures.trial import Trial
from selfcond.tuning.limits import Limits


@dataclass(frozen=True)
class Rule:
    """Judges trials against the plain model's on the same exam."""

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

    def faults(self, trial: Trial) -> list[str]:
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

    def worth(self, trial: Trial) -> float:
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
        return self.worth(trial) / 2 ** len(self.faults(trial)), self.effect(trial)
