"""The atlas's settings, which can be checked before torch is imported."""

from dataclasses import dataclass

from selfcond.errors import check_number, check_whole

MAX_SHOWN = 50
MAX_TOP = 10_000


@dataclass(frozen=True)
class Detail:
    """How much the atlas holds about each concept."""

    units: int = 5  # shown with their distributions and sentences
    sentences: int = 3  # for each of those
    top: int = 100  # units that count as experts when concepts are compared
    held_out: float = 0.3  # of each class
    seed: int = 0

    def __post_init__(self) -> None:
        check_whole("units", self.units, 1, MAX_SHOWN)
        check_whole("sentences", self.sentences, 0, MAX_SHOWN)
        check_whole("top", self.top, 1, MAX_TOP)
        check_number("the held-out share", self.held_out, 0.05, 0.95)
        check_whole("seed", self.seed, 0, 2**64 - 1)
