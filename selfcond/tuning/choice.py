"""What a sweep measured at each k, and the rule that picks one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from selfcond.conditions.recipe import Setting
from selfcond.steering.samples import Sample
from selfcond.tuning.limits import Limits

# Standard errors by which presence must move. It is more than 2 because a sweep tries about ten k.
LEAST_EFFECT = 2.5


@dataclass(frozen=True, eq=False)
class Trial:
    """The texts at one k."""

    k: int
    samples: Sequence[Sample]
    presences: np.ndarray  # [samples]; 0 for an empty text
    perplexities: np.ndarray  # [samples], under the plain model; NaN for an empty text

    @property
    def presence(self) -> float:
        return float(self.presences.mean())

    @property
    def presence_error(self) -> float:
        return float(self.presences.std() / math.sqrt(max(1, len(self.presences) - 1)))

    @property
    def perplexity(self) -> float:
        """The median: a single odd text would move a mean."""
        known = self.perplexities[~np.isnan(self.perplexities)]
        return float(np.median(known)) if len(known) else math.nan

    @property
    def repetition(self) -> float:
        return float(np.mean([sample.repetition for sample in self.samples]))

    @property
    def empty(self) -> float:
        return float(np.mean([sample.is_empty for sample in self.samples]))


@dataclass(frozen=True)
class Tuning:
    concept: str
    setting: Setting
    limits: Limits
    trials: Sequence[Trial]  # by rising k; the first is the plain model

    @property
    def plain(self) -> Trial:
        return self.trials[0]

    @property
    def bounds(self) -> dict[str, float]:
        """The most of each measure that a fluent trial has."""
        return {
            "perplexity": max(self.plain.perplexity * self.limits.perplexity, self.limits.fluent_below),
            "repetition": self.plain.repetition + self.limits.repetition,
            "empty": self.plain.empty + self.limits.empty,
        }

    def faults(self, trial: Trial) -> list[str]:
        """The measures that keep a trial from being fluent."""
        return [name for name, bound in self.bounds.items() if not getattr(trial, name) <= bound + 1e-9]

    def effect(self, trial: Trial) -> float:
        """How far presence has moved the wanted way."""
        return (trial.presence - self.plain.presence) * (-1 if self.setting.recipe.suppresses else 1)

    def is_effective(self, trial: Trial) -> bool:
        # If k changed nothing, both sets of texts would share one spread.
        spread = np.concatenate([trial.presences, self.plain.presences]).std()
        return bool(self.effect(trial) > max(1e-9, LEAST_EFFECT * spread * math.sqrt(2 / len(trial.samples))))

    @property
    def best(self) -> Trial | None:
        """The fluent trial with the largest effect, at the smallest k on a tie."""
        usable = [trial for trial in self.trials if self.is_effective(trial) and not self.faults(trial)]
        return max(usable, key=self.effect, default=None)

    @property
    def k(self) -> int | None:
        return self.best.k if self.best else None

    @property
    def why_no_k(self) -> str:
        moves = f"{'lowers' if self.setting.recipe.suppresses else 'raises'} the presence of {self.concept}"
        if all(self.faults(trial) for trial in self.trials[1:]):
            return "no k stays fluent; try smaller k, a lower strength or a lower temperature"
        if effective := [trial.k for trial in self.trials if self.is_effective(trial)]:
            return f"no fluent k {moves}; try more values below {effective[0]}, more texts, or wider limits"
        return f"no k {moves} by more than chance; try other k, more texts, or other prompts or words"

    @property
    def rows(self) -> list[dict[str, float]]:
        names = ("k", "presence", "presence_error", "perplexity", "repetition", "empty")
        return [{name: getattr(trial, name) for name in names} for trial in self.trials]

    @property
    def texts(self) -> list[dict[str, object]]:
        """Every text, with its measures."""
        return [
            {"prompt": sample.prompt, "text": sample.text, "concept": self.concept, "k": trial.k}
            | {"presence": presence, "repetition": sample.repetition}
            | {"perplexity": perplexity if math.isfinite(perplexity) else None}
            for trial in self.trials
            for sample, presence, perplexity in zip(
                trial.samples, trial.presences, trial.perplexities, strict=True
            )
        ]
