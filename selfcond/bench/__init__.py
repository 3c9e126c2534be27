"""What conditioning costs during generation, measured on a user's own model."""

from selfcond.bench.plan import QUICK, VLLM, BenchPlan
from selfcond.bench.running import benchmark

__all__ = ["QUICK", "VLLM", "BenchPlan", "benchmark"]
