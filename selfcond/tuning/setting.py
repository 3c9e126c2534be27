"""What a k is tuned for, and what counts as fluent. The command line imports this before torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from selfcond.errors import check_number

if TYPE_CHECKING:
    from selfcond.conditions.condition import Condition
    from selfcond.experts.table import Experts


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


@dataclass(frozen=True)
class Setting:
    """Everything about a condition but k. A tuned k holds only for the setting that it was tuned with."""

    chat: bool = False
    kind: str = "top"
    value: str | None = None
    strength: float = 1.0
    positions: str | None = None

    def __post_init__(self) -> None:
        check_number("strength", self.strength)

    def condition(self, experts: Experts, k: int, seed: int = 0) -> Condition:
        return experts.condition(
            self.kind, k, self.value, strength=self.strength, positions=self.positions, seed=seed
        )

    @property
    def mode(self) -> str:
        return "chat" if self.chat else "completion"

    @property
    def suppresses(self) -> bool:
        return self.kind == "det0" or self.value == "off_mean" or self.strength < 0

    @property
    def is_control(self) -> bool:
        return self.kind in ("bottom", "random")

    @property
    def key(self) -> str:
        """Its name in `Experts.tuned`: the mode, then whatever is not the default."""
        return ",".join([self.mode, *(f"{name}={value}" for name, value in self._changes.items())])

    @property
    def command(self) -> str:
        """The command that tunes it."""
        flags = [f"--{name} {value}" for name, value in self._changes.items()]
        return " ".join(["selfcond tune", *["--chat"] * self.chat, *flags])

    @property
    def _changes(self) -> dict[str, object]:
        given = {
            "kind": (self.kind, "top"),
            "value": (self.value, "on_mean"),
            "strength": (float(self.strength), 1.0),
            "positions": (self.positions, "reply" if self.chat else "all"),
        }
        return {name: value for name, (value, default) in given.items() if value not in (None, default)}
