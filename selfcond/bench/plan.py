"""What the benchmark measures. It is checked when it is made, which needs no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from selfcond.errors import SelfcondError, check_number, check_whole

MAX_BATCH = 4096
ENGINES = ("selfcond", "vllm")


class Point(NamedTuple):
    batch: int
    k: int
    conditions: int  # how many distinct ones the batch holds


@dataclass(frozen=True)
class BenchPlan:
    """What to measure. Each list varies alone, while the other two lists stay at their first item.

    Args:
        batch: Batch sizes.
        k: Forced units in each row. They are limited to what the table or model has.
        conditions: Distinct conditions in a batch. They are limited to the batch size.
        prompt_tokens: The length of each prompt.
        new_tokens: How many tokens each row generates.
        rounds: Timed runs of our engine at each point.
        stock_rounds: In how many of those rounds transformers' own `model.generate` runs too.
        seconds: No further pair of rounds starts after this time at one point; None sets no limit.

    Example:
        benchmark(checkpoint, "bench.json", plan=BenchPlan(batch=[256], conditions=[256], new_tokens=96))
    """

    batch: Sequence[int] = (32, 1, 8)
    k: Sequence[int] = (300, 30, 3000)
    conditions: Sequence[int] = (32, 1, 8)
    prompt_tokens: int = 8
    new_tokens: int = 32
    rounds: int = 8
    stock_rounds: int = 4
    seconds: float | None = None

    def __post_init__(self) -> None:
        for name in Point._fields:
            if not isinstance(values := getattr(self, name), Sequence) or not values:
                raise SelfcondError(f"{name} is {values!r}; give a list of one or more whole numbers")
            for value in values:
                check_whole(name, value, 1, MAX_BATCH if name == "batch" else 2**31)
        for name in ("prompt_tokens", "new_tokens", "rounds", "stock_rounds"):
            check_whole(name, getattr(self, name), 1)
        if self.seconds is not None:
            check_number("seconds", self.seconds, 0)

    @staticmethod
    def quick() -> "BenchPlan":
        """Return the short plan of `selfcond bench --quick`."""
        return QUICK

    def points(self, ks: range) -> dict[Point, list[str]]:
        """Return each point to measure, with the lists that it is in. `ks` are the possible values of k."""
        base = Point(self.batch[0], self.k[0], self.conditions[0])
        points: dict[Point, list[str]] = {}
        for name in Point._fields:
            for value in getattr(self, name):
                batch, k, conditions = base._replace(**{name: value})
                point = Point(batch, min(max(k, ks[0]), ks[-1]), min(conditions, batch))
                points[point] = list(dict.fromkeys([*points.get(point, []), name]))
        return points


QUICK = BenchPlan((32, 1), (300, 3000), (32, 1), new_tokens=12, rounds=6, stock_rounds=2, seconds=10)
VLLM = BenchPlan((256,), (300,), (1, 32, 256), new_tokens=128)
VLLM_QUICK = BenchPlan((256,), (300,), (1, 32, 256), new_tokens=12, rounds=3)
