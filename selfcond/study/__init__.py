"""The parity study, and the baselines that it sets beside self-conditioning."""

from selfcond.study.design import Design
from selfcond.study.parity import run_parity
from selfcond.study.planning import plan_study

__all__ = ["Design", "plan_study", "run_parity"]
