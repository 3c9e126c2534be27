"""The most that a condition may cost. The command line imports this before torch."""

from dataclasses import dataclass

from selfcond.errors import check_number


@dataclass(frozen=True)
class Limits:
    """Budgets, each against the plain model on the same prompts.

    Args:
        perplexity: of the generated texts, as a multiple.
        repetition: how much higher it may be.
        empty: likewise, for the share of blank texts.
        fluent_below: a perplexity that passes whatever the plain model's is; by default none.
        answers: the share of its right answers that has to remain.
        ordinary: the perplexity of ordinary text under a condition that suppresses, as a multiple.

    Example:
        selfcond.steer(model, tokenizer, concept, chat=True, limits=Limits(answers=1.0))
    """

    perplexity: float = 2.0
    repetition: float = 0.1
    empty: float = 0.1
    fluent_below: float = 0.0
    answers: float = 0.85
    ordinary: float = 1.05  # on prose unlike ours, the cost may be two or three times as high

    def __post_init__(self) -> None:
        check_number("the limit on perplexity", self.perplexity, 1)
        check_number("the limit on repetition", self.repetition, 0, 1)
        check_number("the limit on empty texts", self.empty, 0, 1)
        check_number("the perplexity that is always fluent", self.fluent_below, 0)
        check_number("the share of answers to keep", self.answers, 0, 1)
        check_number("the limit on ordinary text's perplexity", self.ordinary, 1)
