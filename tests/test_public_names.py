"""The imports that released docs show, and the names that a bare `import selfcond` offers."""

import subprocess
import sys
from importlib import import_module
from inspect import ismodule

import pytest

import selfcond

RELEASED = """
selfcond.concepts: concept_sources
selfcond.concepts.building:
selfcond.distributed.finding: find_experts_on_ray
selfcond.export.folding: fold folded
selfcond.export.writing: export
selfcond.perplexity: perplexities
selfcond.report.atlas: build_atlas
selfcond.report.page: write_page
selfcond.serve.app: create_app
selfcond.serve.ray_app: build
selfcond.serve.service: Service
selfcond.serve.settings: Settings
selfcond.tuning.plot: plot_tuning
selfcond.tuning.record: record_in_table
selfcond.tuning.sweep: tune
selfcond_kernels.scoring: COLUMNS Concepts average_precision score_concepts score_units
"""
RELEASED_NAMES = """
Capacity Concept Condition Experts Request Sampling SelfcondError SelfcondWarning Store average_precision
combine conditioned find_all_experts find_experts generate load_concept load_condition load_experts
load_model open_engine
"""

PUBLIC = [name for name in selfcond.__all__ if not ismodule(getattr(selfcond, name))]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own
@pytest.mark.parametrize("line", RELEASED.strip().splitlines())
def test_a_released_import_is_a_real_module(line):
    name, members = line.split(":")
    if "ray" in line:
        pytest.importorskip("ray")
    module = import_module(name)
    assert module.__name__ == name
    for member in members.split():
        assert getattr(getattr(module, member), "__module__", name).startswith(name)


def test_every_public_name_resolves():
    assert {*RELEASED_NAMES.split(), "Recipe", "tune", "fold", "folded", "perplexities"} <= {
        *selfcond.__all__
    }
    assert all(getattr(selfcond, name).__name__ == name for name in PUBLIC)
    assert not hasattr(selfcond, "nothing") and not hasattr(selfcond, "__main__")


@pytest.mark.parametrize("name", [name for name in PUBLIC if not name.startswith("Selfcond")])
def test_a_public_name_gives_an_example(name):
    assert "Example:" in getattr(selfcond, name).__doc__


def test_subpackages_recipes_and_the_commands_calls_need_no_torch():
    program = """
import sys, selfcond
assert selfcond.concepts.concept_sources and selfcond.tuning and selfcond.Recipe(k=3) and selfcond.Checkpoint
import selfcond.catalog.parsing, selfcond.steering.texts, selfcond.study.texts
import selfcond.export.running, selfcond.serve.running, selfcond.tuning.running, selfcond.cli
assert not {"torch", "transformers", "fastapi", "starlette", "pydantic"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
