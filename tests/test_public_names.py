"""The imports that released docs show, and the names that a bare `import selfcond` offers."""

import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pkgutil import iter_modules

import pytest

import selfcond

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray raises these on import.

RELEASED = """
selfcond.bench: QUICK benchmark
selfcond.concepts: ConceptSet concept_sources list_concepts
selfcond.concepts.building: Plan build_classes build_keywords build_senses
selfcond.concepts.checking: check_concepts
selfcond.distributed.finding: find_experts_on_ray
selfcond.export.folding: fold folded
selfcond.export.running: export_checkpoint
selfcond.export.writing: export
selfcond.perplexity: perplexities
selfcond.report.atlas: build_atlas
selfcond.report.page: write_page
selfcond.serve.app: create_app
selfcond.serve.ray_app: build
selfcond.serve.running: serve
selfcond.serve.service: Service
selfcond.serve.settings: Settings
selfcond.steering.detector.running: score_texts
selfcond.steering.texts: Texts generate_texts
selfcond.tuning.commands: evaluate_checkpoint steer_checkpoint
selfcond.tuning.plot: plot_tuning
selfcond.tuning.record: record_in_table
selfcond.tuning.running: tune_checkpoint
selfcond.tuning.sweep: tune
selfcond_kernels.scoring: COLUMNS Concepts average_precision score_concepts score_units
"""
RELEASED_NAMES = """
Capacity Concept Condition Experts Request Sampling SelfcondError SelfcondWarning Store average_precision
combine conditioned find_all_experts find_experts generate load_concept load_condition load_experts
load_model open_engine Checkpoint ClassifierJudge Completion Contrast Limits Logprob Scores benchmark evaluate
find_contrast plan_study run_parity score steer write_concept write_experts write_report
"""

# These dotted names have another flat name, since `selfcond.serve` and `selfcond.export` are packages.
RENAMED = {"serve": "serve_checkpoint", "export": "export_model", "build": "build_ray_app"}
DOTTED = rf"selfcond\.({'|'.join(module.name for module in iter_modules(selfcond.__path__))})(\.\w| import)"

NAMES = [*selfcond.__all__, *selfcond._NEED_EXTRAS]
PUBLIC = [name for name in NAMES if find_spec(f"selfcond.{name}") is None]


@pytest.mark.parametrize("line", RELEASED.strip().splitlines())
def test_a_released_import_is_a_real_module(line):
    name, members = line.split(":")
    if "ray" in line:
        pytest.importorskip("ray")
    module = import_module(name)
    assert module.__name__ == name
    for member in members.split():
        assert getattr(getattr(module, member), "__module__", name).startswith(name)
        if name.startswith("selfcond.") and member != "QUICK":
            assert getattr(selfcond, RENAMED.get(member, member)) is getattr(module, member)


def test_every_public_name_resolves():
    assert {*RELEASED_NAMES.split(), "Recipe", "tune", "fold", "folded", "perplexities"} <= {
        *selfcond.__all__
    }
    assert all(getattr(selfcond, name).__name__ == name for name in PUBLIC if "_ray" not in name)
    assert selfcond.BenchPlan.quick() is selfcond.bench.QUICK
    assert not hasattr(selfcond, "nothing") and not hasattr(selfcond, "__main__")


@pytest.mark.parametrize("name", [name for name in PUBLIC if not name.startswith("Selfcond")])
def test_a_public_name_gives_an_example(name):
    if "_ray" in name:
        pytest.importorskip("ray")
    assert "Example:" in getattr(selfcond, name).__doc__
    assert not re.search(DOTTED, getattr(selfcond, name).__doc__)


def test_the_commands_calls_need_no_torch_and_a_star_import_needs_no_extra():
    program = """
import sys, selfcond
assert selfcond.concepts.concept_sources and selfcond.tuning and selfcond.Recipe(k=3) and selfcond.Checkpoint
from selfcond import BenchPlan, Plan, Sampling, Settings, Sources, Texts, score_texts, steer_checkpoint
import selfcond.catalog.parsing, selfcond.steering.texts, selfcond.study.running
import selfcond.export.running, selfcond.serve.running, selfcond.tuning.running, selfcond.cli
assert not {"torch", "transformers", "fastapi", "starlette", "pydantic"} & sys.modules.keys()
sys.modules.update(dict.fromkeys(["ray", "fastapi", "uvicorn", "prometheus_client", "matplotlib"]))
from selfcond import *
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_texts_takes_a_sampling_or_its_fields_by_name():
    sampling = selfcond.Sampling(temperature=0.5)
    assert selfcond.Texts(["A"], sampling=sampling).sampling == sampling
    assert selfcond.Texts(["A"], n=4, top_k=10).sampling == selfcond.Sampling(top_k=10)
    with pytest.raises(selfcond.SelfcondError, match="top_p"):
        selfcond.Texts(["A"], top_p=2)
