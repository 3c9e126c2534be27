"""`selfcond steer` and `selfcond evaluate` as one call each, from a model that is yet to load."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from selfcond.catalog.sources import Sources, read_concepts
from selfcond.concept_writer import check_phrase, write_concept
from selfcond.concepts import DEFAULT_COLUMNS, Columns, Concept
from selfcond.concepts.building.folder import check_new
from selfcond.concepts.building.sampling import PLANS
from selfcond.conditions.recipe import Recipe
from selfcond.errors import SelfcondError, check_whole
from selfcond.io.outputs import CONDITION, results_output
from selfcond.io.reading import PathLike
from selfcond.model.checkpoint import Checkpoint
from selfcond.steering.evaluation_set import make_evaluation_set
from selfcond.steering.options import chosen_ways

if TYPE_CHECKING:
    from selfcond.conditions.condition import Condition
    from selfcond.steering.evaluate import Evaluation
    from selfcond.steering.steer import SteerResult


class Drawing(NamedTuple):
    """The fields of a `Sampling`, which needs torch."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


def steer_checkpoint(
    checkpoint: Checkpoint,
    out: PathLike,
    concept: PathLike | None = None,
    *,
    about: str | None = None,
    writer: Checkpoint | None = None,
    sentences: int | None = None,
    replace: bool = False,
    columns: Columns = DEFAULT_COLUMNS,
    suppress: bool = False,
    ways: Collection[str] | None = None,
    classifier: Sequence[str] | None = None,
    drawing: Drawing = Drawing(),  # noqa: B008 (frozen)
    **options: Any,
) -> SteerResult:
    """Run `selfcond.steer`, and save its condition. If nothing works, no condition is saved.

    Args:
        checkpoint: the model, which loads once all else has been checked.
        out: the condition's .parquet file.
        concept: anything that `load_concept` takes, with `columns` for a table; or else
        about: a subject, whose sentences a chat model writes. They are saved beside `out`, as NAME.json.
        writer: that model, if it is not the one to be steered.
        sentences: the most that it keeps of each class; by default 110 positives and 200 negatives.
        replace: whether NAME.json may exist already.
        classifier: the name of one that judges the texts, and its label.
        drawing: the sampling.
        suppress, ways, options: as for `selfcond.steering.steer.find_steering`.

    Example:
        steer_checkpoint(Checkpoint("openai-community/gpt2"), "football.parquet", "football")
    """
    if (concept is None) == (about is None) or ((writer or sentences) and about is None):
        raise SelfcondError(
            "give either a concept, or --about with a subject and perhaps --writer and --sentences"
        )
    if Path(out).suffix.lower() != ".parquet":
        raise SelfcondError(f"cannot save a condition as {out}; end its name in .parquet")
    path = CONDITION.check(out, [concept])
    chosen_ways(ways, suppress)
    _check_exam(options)
    read: Concept | None = None if concept is None else read_concepts([concept], columns)[0]
    plan = PLANS["about"]
    if sentences is not None:
        check_whole("the number of sentences", sentences, plan.min_sentences)
        plan = dataclasses.replace(plan, positives=sentences, negatives=sentences)
    if about is not None:
        check_phrase(about, plan)
        check_new(path.with_suffix(".json"), replace)

    from selfcond.steering.steer import find_steering

    options |= _drawn_and_judged(drawing, classifier)
    loaded = checkpoint.load()
    if read is None:
        writing = {"plan": plan, "replace": replace, "progress": options.get("progress", False)}
        read = write_concept(
            *(writer.load() if writer else loaded), str(about), path.with_suffix(".json"), **writing
        )
    steering = find_steering(*loaded, read, suppress=suppress, ways=ways, **options)
    steering.condition.save(path)
    return steering


def evaluate_checkpoint(
    checkpoint: Checkpoint,
    condition: PathLike,
    concept: PathLike | None = None,
    *,
    out: PathLike | None = None,
    any_model: bool = False,
    columns: Columns = DEFAULT_COLUMNS,
    classifier: Sequence[str] | None = None,
    rater: Checkpoint | None = None,
    drawing: Drawing = Drawing(),  # noqa: B008 (frozen)
    **options: Any,
) -> Evaluation:
    """Run `selfcond.evaluate` on a saved condition.

    Args:
        checkpoint, concept, columns, classifier, drawing: as for `steer_checkpoint`.
        condition: its file.
        out: a .json file for the measures and every text.
        any_model: accept a condition that was made on another model with the same layers.
        rater: another model, to give the texts' perplexity.
        options: as for `selfcond.evaluate`.

    Example:
        print(evaluate_checkpoint(Checkpoint("openai-community/gpt2"), "football.parquet"))
    """
    if out:
        results_output("evaluate").check(out, [condition, concept])
    _check_exam(options)
    read = None if concept is None else read_concepts([concept], columns)[0]
    (saved,) = Sources(conditions=[condition], any_model=any_model).read(Recipe())

    from selfcond.steering.evaluate import evaluate

    options |= _drawn_and_judged(drawing, classifier) | {"rater": rater and rater.load()}
    evaluation = evaluate(*checkpoint.load(), cast("Condition", saved), read, **options)
    if out:
        evaluation.save(out)
    return evaluation


def _check_exam(options: dict[str, Any]) -> None:
    make_evaluation_set(options.get("prompts"), options.get("questions"), False, 0, False)


def _drawn_and_judged(drawing: Drawing, classifier: Sequence[str] | None) -> dict[str, Any]:
    from selfcond.sampling import Sampling
    from selfcond.steering.judges import ClassifierJudge

    return {"sampling": Sampling(*drawing)} | ({"judge": ClassifierJudge(*classifier)} if classifier else {})
