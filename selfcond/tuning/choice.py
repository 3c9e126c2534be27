"""What a search over k found."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from selfcond.conditions.recipe import Setting
from selfcond.steering.measures.trial import Trial
from selfcond.tuning.limits import Limits
from selfcond.tuning.search import Search


@dataclass(frozen=True)
class Tuning:
    concept: str
    setting: Setting
    search: Search
    confirmation: Mapping[str, Any]  # the length and sampling of the fresh texts, as in an `Evaluation`

    @property
    def plain(self) -> Trial:
        return self.search.rule.plain

    @property
    def limits(self) -> Limits:
        return self.search.rule.limits

    @property
    def trials(self) -> Sequence[Trial]:
        """By rising k; the first is the plain model."""
        return [self.plain, *self.search.trials]

    @property
    def bounds(self) -> dict[str, float]:
        return self.search.rule.bounds(self.plain)

    def faults(self, trial: Trial) -> list[str]:
        return self.search.rule.faults(trial)

    @property
    def best(self) -> Trial | None:
        return self.search.best

    @property
    def k(self) -> int | None:
        return self.best.k if self.best else None

    @property
    def why_no_k(self) -> str:
        moves = f"{'lowers' if self.setting.recipe.suppresses else 'raises'} the presence of {self.concept}"
        if all(self.faults(trial) for trial in self.trials[1:]):
            return "no k stays fluent and answers; try smaller k, a lower strength or a lower temperature"
        if costly := [t.k for t in self.trials if self.search.rule.is_effective(t) and self.faults(t)]:
            return (
                f"no k within the limits {moves}; try more values below {costly[0]}, more texts, wider "
                "limits, or `selfcond steer`"
            )
        return f"no k {moves} by more than chance; try other k, more texts, or other prompts or words"

    @property
    def rows(self) -> list[dict[str, float]]:
        names = ["k", "presence", "presence_error", "perplexity", "repetition", "empty"]
        names += [name for name in ("answers", "ordinary") if name in self.bounds]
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
