"""The parity study, and the baselines that it sets beside self-conditioning."""

from selfcond.study.design import Design
from selfcond.study.running import plan_study, run_parity

__all__ = ["Design", "plan_study", "run_parity"]
