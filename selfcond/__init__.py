"""Find a language model's expert units for a concept, and overwrite them to steer its text."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from selfcond.errors import SelfcondError, SelfcondWarning

if TYPE_CHECKING:
    from selfcond.bench import benchmark
    from selfcond.concepts import Concept, load_concept
    from selfcond.conditions.bank import Capacity
    from selfcond.conditions.condition import Condition, combine, load_condition
    from selfcond.conditions.conditioned import conditioned
    from selfcond.conditions.recipe import Recipe
    from selfcond.experts.contrast import Contrast, find_contrast
    from selfcond.experts.files import load_experts
    from selfcond.experts.finding import find_all_experts, find_experts
    from selfcond.experts.ranking import average_precision
    from selfcond.experts.saving import write_experts
    from selfcond.experts.table import Experts
    from selfcond.export.folding import fold, folded
    from selfcond.generation.builder import Completion
    from selfcond.generation.generate import generate
    from selfcond.generation.logprobs import Logprob
    from selfcond.generation.opening import open_engine
    from selfcond.generation.request import Request, Sampling
    from selfcond.model.checkpoint import Checkpoint
    from selfcond.model.loading import load_model
    from selfcond.perplexity import perplexities
    from selfcond.report import write_report
    from selfcond.steering.detector.scores import Scores
    from selfcond.steering.detector.scoring import score
    from selfcond.steering.measures.judges import ClassifierJudge
    from selfcond.steering.writer import write_concept
    from selfcond.store.folder import Store
    from selfcond.study import plan_study, run_parity
    from selfcond.tuning.evaluating import evaluate
    from selfcond.tuning.limits import Limits
    from selfcond.tuning.steering import steer
    from selfcond.tuning.sweep import tune

# Imported on first use: torch takes seconds, and a mistyped command should not wait for it.
_MODULES = {
    "Capacity": "conditions.bank",
    "Checkpoint": "model.checkpoint",
    "Completion": "generation.builder",
    "Concept": "concepts",
    "Condition": "conditions.condition",
    "Experts": "experts.table",
    "Logprob": "generation.logprobs",
    "Recipe": "conditions.recipe",
    "Request": "generation.request",
    "Sampling": "generation.request",
    "Scores": "steering.detector.scores",
    "Store": "store.folder",
    "average_precision": "experts.ranking",
    "benchmark": "bench",
    "combine": "conditions.condition",
    "conditioned": "conditions.conditioned",
    "find_all_experts": "experts.finding",
    "find_experts": "experts.finding",
    "fold": "export.folding",
    "folded": "export.folding",
    "generate": "generation.generate",
    "load_concept": "concepts",
    "load_condition": "conditions.condition",
    "load_experts": "experts.files",
    "load_model": "model.loading",
    "open_engine": "generation.opening",
    "perplexities": "perplexity",
    "score": "steering.detector.scoring",
    "tune": "tuning.sweep",
    "steer": "tuning.steering",
    "evaluate": "tuning.evaluating",
    "find_contrast": "experts.contrast",
    "Contrast": "experts.contrast",
    "Limits": "tuning.limits",
    "ClassifierJudge": "steering.measures.judges",
    "plan_study": "study",
    "run_parity": "study",
    "write_concept": "steering.writer",
    "write_experts": "experts.saving",
    "write_report": "report",
}
__all__ = ["SelfcondError", "SelfcondWarning", *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"selfcond.{_MODULES[name]}"), name)
    if name.isalpha() and find_spec(f"selfcond.{name}"):  # a subpackage, such as `concepts`
        return import_module(f"selfcond.{name}")
    raise AttributeError(f"module 'selfcond' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "concepts"]
