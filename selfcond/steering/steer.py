"""`steer`: search for the best condition for a concept, and confirm it on fresh prompts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from selfcond.concepts import Concept, load_concept
from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError
from selfcond.experts.contrast import Contrast, find_contrast
from selfcond.io.reading import PathLike
from selfcond.model.anatomy import Tokenizer
from selfcond.sampling import Sampling
from selfcond.steering.candidates import steering_sweeps, suppression_sweeps
from selfcond.steering.detector import DEFAULT_K
from selfcond.steering.evaluate import Evaluation, settings_of
from selfcond.steering.evaluation_set import make_evaluation_set
from selfcond.steering.judges import ExpertJudge, Judge, given_judge
from selfcond.steering.measures import Evaluator, perplexity_ratio
from selfcond.steering.options import FULL_TOKENS, SEARCH_TOKENS, Limits, chosen_methods, subsampled
from selfcond.steering.search import Search, search

# Each round is (candidates that take part, texts that each has by its end).
ROUNDS = ((100, 8), (10, 16), (5, 32), (2, 48))
# Only some texts contain a concept that is to be suppressed, so eight of them would show nothing.
SUPPRESSING_ROUNDS = ((100, 16), (3, 48))
FRESH_TEXTS = {False: 48, True: 64}  # by `suppress`
PROBE_SENTENCES = 24  # These give a quick estimate of a perplexity.
# This offset keeps `evaluate` and `generate` from sampling the very texts that chose the condition.
SEARCH_SEEDS = 1 << 33
# In standard errors. It is above 2 because a leave-one-out score varies more than its standard error says.
MIN_SEPARATION = 3.0


class NothingWorks(SelfcondError):
    """No condition moved the concept at a cost within the limits."""


@dataclass(frozen=True)
class SteerResult:
    condition: Condition
    evaluation: Evaluation  # It is measured on the fresh prompts.
    search: Search


def steer(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    concept: Concept | PathLike,
    chat: bool = False,
    suppress: bool = False,
    **options: Any,
) -> Condition:
    """Search methods, depths and strengths, and return the best condition, with its `measures`.

    Raises a SelfcondError if none has an effect on fresh prompts at a cost within the limits.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer.
        concept: A Concept, or anything that `load_concept` takes.
        chat: Whether to steer a chat model's replies.
        suppress: Whether to remove the concept from texts whose prompts lead to it.
        options: Those of `selfcond.find_steering`, such as `words` and `sampling`.

    Example:
        selfcond.steer(model, tokenizer, "football").save("football.parquet")
    """
    return find_steering(model, tokenizer, concept, chat, suppress, **options).condition


def find_steering(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    concept: Concept | PathLike,
    chat: bool = False,
    suppress: bool = False,
    *,
    ways: Collection[str] | None = None,
    foldable: bool = False,
    words: Sequence[str] | None = None,
    judge: Judge | None = None,
    prompts: Sequence[str] | None = None,
    questions: Sequence[str] | None = None,
    max_new_tokens: int | None = None,
    sampling: Sampling | None = None,
    seed: int = 0,
    limits: Limits | None = None,
    progress: bool | None = False,
    **finding: Any,
) -> SteerResult:
    """Run `steer`, and also return the texts and measures of every candidate.

    Args:
        model, tokenizer, concept, chat, suppress: As for `selfcond.steer`.
        ways: The methods to try, out of "overwrite", "shift", "transport" and "sum". To suppress, they are
            "det0", "aura", "shift" and "transport".
        foldable: Whether to try only conditions that force every position, which can be exported.
        words, judge, prompts, questions, sampling, seed: As for `selfcond.evaluate`. The search uses half of
            the prompts and questions, and the other half confirms its winner.
        max_new_tokens: The length of every text. By default the search has 32 tokens, and the confirmation
            has as many as `selfcond.evaluate`.
        limits: The most that a condition may cost.
        progress: Whether to show progress bars; None shows them on a terminal.
        finding: `sites`, `pool`, `store` and `truncate`, as for `find_experts`.

    Example:
        print(find_steering(model, tokenizer, "football", ways=["shift"]).evaluation)
    """
    methods, judge = chosen_methods(ways, suppress), given_judge(words, judge)
    concept = subsampled(concept if isinstance(concept, Concept) else load_concept(concept))
    tokens, budget = SEARCH_TOKENS if max_new_tokens is None else max_new_tokens, limits or Limits()
    evaluator = Evaluator(model, tokenizer, chat, tokens, sampling or Sampling(), judge, None, progress)
    rounds = SUPPRESSING_ROUNDS if suppress else ROUNDS
    whole = make_evaluation_set(
        prompts, questions, chat, seed + SEARCH_SEEDS, suppress, concept if suppress else None
    )
    first, fresh = (
        replace(
            eval_set.of_size(size, evaluator.sampling.temperature == 0), ordinary=eval_set.ordinary[:size]
        )
        for eval_set, size in zip(whole.halves(), (rounds[-1][1], FRESH_TEXTS[suppress]), strict=True)
    )
    if max_new_tokens is None:
        fresh = evaluator.lengthened(fresh, FULL_TOKENS[chat])
    evaluator.check(first)
    evaluator.check(fresh)
    contrast = find_contrast(model, tokenizer, concept, progress=progress, **finding)
    if judge is None:
        _check_separation(contrast)
        evaluator = replace(evaluator, judge=ExpertJudge(model, tokenizer, contrast.experts))
    if suppress:
        plain = evaluator.read(first.ordinary[:PROBE_SENTENCES])

        def is_too_costly(condition: Condition) -> bool:
            ratio = perplexity_ratio(evaluator.read(first.ordinary[:PROBE_SENTENCES], condition), plain)
            return ratio is None or ratio.high > budget.ordinary

        candidates = suppression_sweeps(contrast, methods, chat, foldable, is_too_costly)
    else:
        # Some concepts, such as another language, are harder for the model than ordinary text. The limit on
        # perplexity is widened by as much as the positives are harder than the negatives.
        own = perplexity_ratio(
            *(
                evaluator.read((c * PROBE_SENTENCES)[:PROBE_SENTENCES])
                for c in (concept.positives, concept.negatives)
            )
        )
        budget = replace(budget, perplexity=budget.perplexity * max(1, own.value if own else 1))
        candidates = steering_sweeps(contrast, methods, chat, foldable)
    found = search(evaluator, candidates, (first, fresh), rounds, budget, suppress)
    if not (found.best and found.best.condition and found.fresh):
        raise NothingWorks(
            f"nothing {'suppresses' if suppress else 'steers to'} {concept.name}: {_why_nothing_works(found)}"
        )
    settings = {"way": found.best.label} | settings_of(evaluator, fresh, suppress)
    evaluation = Evaluation(concept.name, dict(zip(("plain", "steered"), found.fresh, strict=True)), settings)
    measures = evaluation.summary() | {"readers": _judging_experts(contrast)}
    return SteerResult(replace(found.best.condition, measures=measures), evaluation, found)


def _check_separation(contrast: Contrast) -> None:
    """Refuse meaningless labels. Even those have best units, and the search would find texts to suit them."""
    if not contrast.separation() > MIN_SEPARATION:
        raise NothingWorks(
            f"nothing steers by {contrast.experts.concept}: the model does not tell its positives from its "
            "negatives; check the labels, or give more sentences"
        )


def _why_nothing_works(found: Search) -> str:
    if not found.trials:
        return (
            "none of these methods suits the model within the limits; allow more methods, or widen the limits"
        )
    if found.exceeded_limits and found.fresh:
        return (
            f"the last candidate, {found.fresh[1].label}, is past the limit on "
            f"{' and '.join(found.exceeded_limits)}; widen that limit, or give more varied sentences"
        )
    if found.rule.suppresses:
        return (
            f"its presence, {found.rule.plain.presence:.2f} in the plain model's texts, fell by no more than "
            "chance; give prompts that lead to it, or widen the limit on ordinary text"
        )
    return (
        "no condition raised its presence by more than chance; give more varied sentences, or a sharper "
        "judge with --words or --classifier"
    )


def _judging_experts(contrast: Contrast) -> Mapping[str, Any]:
    """Return the experts that judge texts. They are saved so that `evaluate` needs only the condition."""
    table = contrast.experts.table.slice(0, DEFAULT_K).select(["layer", "unit", "ap", "on_mean", "off_mean"])
    return {"pool": contrast.experts.pool, "table": table.to_pydict()}
