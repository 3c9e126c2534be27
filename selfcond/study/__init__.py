"""The parity study, which compares self-conditioning with the baselines FUDGE and PPLM."""

from selfcond.study.design import Design
from selfcond.study.running import plan_study, run_parity

__all__ = ["Design", "plan_study", "run_parity"]
