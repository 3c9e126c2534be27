"""The library calls behind `selfcond steer` and `selfcond evaluate`.

Each checks its input first, and only then imports torch and loads the model.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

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
from selfcond.steering.examples import Examples, read_examples
from selfcond.steering.options import check_judge_options, check_source, chosen_methods

if TYPE_CHECKING:
    from selfcond.conditions.condition import Condition
    from selfcond.steering.evaluate import Evaluation
    from selfcond.steering.steer import SteerResult


def steer_checkpoint(
    checkpoint: Checkpoint,
    out: PathLike,
    concept: PathLike | None = None,
    *,
    about: str | None = None,
    instruction: str | None = None,
    examples: Examples | None = None,
    writer: Checkpoint | None = None,
    sentences: int | None = None,
    replace: bool = False,
    columns: Columns = DEFAULT_COLUMNS,
    suppress: bool = False,
    ways: Collection[str] | None = None,
    classifier: Sequence[str] | None = None,
    **options: Any,
) -> SteerResult:
    """Run `selfcond.steer`, and save its condition. If nothing works, no condition is saved.

    Args:
        checkpoint: The model to steer.
        out: The .parquet file to save the condition in.
        concept: Anything that `load_concept` takes. Give one of this, `about`, `instruction` and
            `examples`.
        about: A subject about which a chat model writes the concept's sentences. They are saved beside
            `out`, as NAME.json.
        writer: The chat model that writes them, if it is not the model to steer.
        sentences: The most written sentences to keep of each class; by default 110 positives and 200
            negatives.
        replace: Whether to overwrite an existing NAME.json.
        columns: Where the texts and labels are, if the concept is a table.
        classifier: The name of a classifier that judges the texts, and the label that means the concept.
        instruction, examples, suppress, ways, options: As for `selfcond.find_steering`, such as `sampling`.

    Example:
        steer_checkpoint(Checkpoint("openai-community/gpt2"), "conditions/football.parquet", "football")
    """
    if (concept is not None and about is not None) or ((writer or sentences) and about is None):
        raise SelfcondError(
            "give either a concept, or --about with a subject and perhaps --writer and --sentences"
        )
    check_source(about if concept is None else concept, instruction, examples, ways)
    if Path(out).suffix.lower() != ".parquet":
        raise SelfcondError(f"cannot save a condition as {out}; end its name in .parquet")
    path = CONDITION.check(out, [concept, examples if isinstance(examples, str | os.PathLike) else None])
    if instruction is None and examples is None:
        chosen_methods(ways, suppress)
    options |= {"instruction": instruction, "examples": None if examples is None else read_examples(examples)}
    read = _read_inputs(concept, columns, options)
    plan = PLANS["about"]
    if sentences is not None:
        check_whole("the number of sentences", sentences, plan.min_sentences)
        plan = dataclasses.replace(plan, positives=sentences, negatives=sentences)
    if about is not None:
        check_phrase(about, plan)
        check_new(path.with_suffix(".json"), replace)

    from selfcond.steering.steer import find_steering

    options |= _judge_option(classifier)
    loaded = checkpoint.load()
    if about is not None:
        writing = {"plan": plan, "replace": replace, "progress": options.get("progress", False)}
        read = write_concept(
            *(writer.load() if writer else loaded), about, path.with_suffix(".json"), **writing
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
    **options: Any,
) -> Evaluation:
    """Run `selfcond.evaluate` on a saved condition.

    Args:
        checkpoint, concept, columns, classifier: As for `steer_checkpoint`.
        condition: The condition's file.
        out: A .json file to save the measures and every text in.
        any_model: Whether to accept a condition that was made on another model with the same layers.
        rater: Another model, which measures the perplexity of the texts.
        options: As for `selfcond.evaluate`, such as `sampling`.

    Example:
        print(evaluate_checkpoint(Checkpoint("openai-community/gpt2"), "conditions/football.parquet"))
    """
    if out:
        results_output("evaluate").check(out, [condition, concept])
    read = _read_inputs(concept, columns, options)
    (saved,) = Sources(conditions=[condition], any_model=any_model).read(Recipe())

    from selfcond.catalog.resolving import on_model
    from selfcond.steering.evaluate import evaluate

    options |= _judge_option(classifier) | {"rater": rater and rater.load()}
    model, tokenizer = checkpoint.load()
    placed = on_model(cast("Condition", saved), model, any_model)
    evaluation = evaluate(model, tokenizer, cast("Condition", placed), read, **options)
    if out:
        evaluation.save(out)
    return evaluation


def _read_inputs(concept: PathLike | None, columns: Columns, options: dict[str, Any]) -> Concept | None:
    """Check the judge, prompts and questions among the options, and read the concept if there is one."""
    check_judge_options(*map(options.get, ("words", "judge", "pattern", "max_words")))
    make_evaluation_set(options.get("prompts"), options.get("questions"), chat=False, seed=0, ordinary=False)
    return None if concept is None else read_concepts([concept], columns)[0]


def _judge_option(classifier: Sequence[str] | None) -> dict[str, Any]:
    from selfcond.steering.judges import ClassifierJudge

    return {"judge": ClassifierJudge(*classifier)} if classifier else {}
