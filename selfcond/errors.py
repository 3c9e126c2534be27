"""What selfcond raises and warns when the cause lies with the input."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class SelfcondError(Exception):
    """A mistake that the user can fix. The message is one line that names the cause and the fix."""


class TooLong(SelfcondError):
    """A prompt, with the tokens asked for, does not fit the context length."""


class SelfcondWarning(UserWarning):
    """The work went on, but the user should know something about its result."""


def check_whole(name: str, value: object, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise SelfcondError(f"{name} is {value!r}; give a whole number{_span(least, most)}")


def check_number(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> None:
    real = isinstance(value, Real) and not isinstance(value, bool)
    if not (real and max(least, -3e38) <= value <= min(most, 3e38)):  # type: ignore[operator]  # fits fp32
        raise SelfcondError(f"{name} is {value!r}; give a finite number{_span(least, most)}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise SelfcondError(f"unknown {name} {value!r}; use one of {', '.join(choices)}")


def _span(least: float, most: float) -> str:
    if least <= -(2**63):  # no bound that a user would meet
        return "" if most == math.inf else f" of at most {most:,} in size"
    if most < math.inf:
        return f" from {least:,} to {most:,}"
    return f" of {least:,} or more"
