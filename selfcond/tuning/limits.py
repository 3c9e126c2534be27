"""What counts as fluent. The command line imports this before torch."""

from dataclasses import dataclass

from selfcond.errors import check_number


@dataclass(frozen=True)
class Limits:
    """How far a fluent setting may be from the plain model."""

    perplexity: float = 2.0  # times the plain model's
    repetition: float = 0.1  # above the plain model's
    empty: float = 0.1  # likewise
    # A chat model is so sure of its own replies that a change of topic alone multiplies their perplexity.
    fluent_below: float = 40.0  # a perplexity that passes whatever the plain model's is

    def __post_init__(self) -> None:
        check_number("the limit on perplexity", self.perplexity, 1)
        check_number("the limit on repetition", self.repetition, 0, 1)
        check_number("the limit on empty texts", self.empty, 0, 1)
        check_number("the perplexity that is always fluent", self.fluent_below, 0)
