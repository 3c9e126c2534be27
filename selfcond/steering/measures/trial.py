"""What one condition gave on an exam."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from selfcond.conditions.condition import Condition
from selfcond.steering.measures.intervals import Estimate, resampled, share
from selfcond.steering.samples import Sample

RESULTS = ("samples", "presences", "losses", "replies", "rights", "readings")
Loss = tuple[float, int]  # of one text: the sum over its scored tokens, and their number


@dataclass(eq=False)
class Trial:
    """Its lists follow the exam's order, and may end early."""

    label: str
    condition: Condition | None = None
    k: int = 0  # in a sweep over k
    samples: list[Sample] = field(default_factory=list)
    presences: list[float] = field(default_factory=list)  # 0 for an empty text; none if there is no judge
    losses: list[Loss] = field(default_factory=list)  # of the samples, under the plain model or a rater
    replies: list[Sample] = field(default_factory=list)  # to the questions
    rights: list[bool] = field(default_factory=list)
    readings: list[Loss] = field(default_factory=list)  # of the ordinary sentences, under the condition

    def cut_to(self, other: "Trial") -> "Trial":
        """As much of it as `other` has, so that the two are compared on the same prompts."""
        return replace(self, **{name: getattr(self, name)[: len(getattr(other, name))] for name in RESULTS})

    def __add__(self, other: "Trial") -> "Trial":
        return replace(self, **{name: getattr(self, name) + getattr(other, name) for name in RESULTS})

    @property
    def presence(self) -> float:
        return _mean(self.presences)

    @property
    def presence_error(self) -> float:
        return float(np.std(self.presences) / math.sqrt(max(1, len(self.presences) - 1)))

    @property
    def perplexity(self) -> float:
        """Over all the texts' tokens together."""
        return _perplexity_of(self.losses)

    @property
    def perplexities(self) -> list[float]:
        """NaN for an empty text."""
        return [_perplexity_of([loss]) for loss in self.losses]

    @property
    def repetition(self) -> float:
        return _mean([sample.repetition for sample in self.samples])

    @property
    def empty(self) -> float:
        return _mean([sample.is_empty for sample in self.samples])

    @property
    def answers(self) -> float:
        return _mean(self.rights)

    @property
    def ordinary(self) -> float:
        """The perplexity of text that lacks the concept."""
        return _perplexity_of(self.readings)

    def estimates(self, plain: "Trial") -> dict[str, Estimate]:
        """Every measure that was taken. A ratio is to the plain model on the same prompts and seeds."""
        plain = plain.cut_to(self)
        found = {
            "presence": share(np.array(self.presences)),
            "perplexity": resampled(_perplexity, np.array(self.losses)),
            "perplexity_ratio": perplexity_ratio(self.losses, plain.losses),
            "repetition": resampled(np.asarray, np.array([sample.repetition for sample in self.samples])),
            "empty": share(np.array([sample.is_empty for sample in self.samples])),
            "answers": share(np.array(self.rights)),
            "answers_ratio": resampled(np.divide, np.array(self.rights), np.array(plain.rights)),
            "ordinary_ratio": perplexity_ratio(self.readings, plain.readings),
        }
        return {name: estimate for name, estimate in found.items() if estimate}


def perplexity_ratio(losses: list[Loss], plain: list[Loss]) -> Estimate | None:
    return resampled(lambda a, b: _perplexity(a) / _perplexity(b), np.array(losses), np.array(plain))


def _perplexity(losses: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.exp(losses[..., 0] / losses[..., 1])


def _perplexity_of(losses: list[Loss]) -> float:
    return float(_perplexity(np.reshape(losses, (-1, 2)).sum(0)))


def _mean(values: list[float] | list[bool]) -> float:
    return float(np.mean(values)) if values else math.nan
