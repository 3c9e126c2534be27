"""`steer`: search for the best condition for a concept or an instruction, and confirm it on fresh prompts."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch

from selfcond.concepts import Concept, load_concept
from selfcond.concepts.concept import safe_name
from selfcond.concepts.words import words as words_of
from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.experts.contrast import Contrast, find_contrast
from selfcond.generation.prompts import without_thinking
from selfcond.io.reading import PathLike
from selfcond.model.anatomy import Tokenizer
from selfcond.model.tokens import can_chat
from selfcond.sampling import Sampling
from selfcond.steering.candidates import fitted_sweep, steering_sweeps, suppression_sweeps
from selfcond.steering.detector.probe import Probe, fit_probe
from selfcond.steering.evaluate import Evaluation, measure_prompted, prompt_template, rewording, settings_of
from selfcond.steering.evaluation_set import EvaluationSet, make_evaluation_set
from selfcond.steering.examples import Examples, Exchange, read_examples
from selfcond.steering.instruction import LikelihoodJudge, warn_if_forbidden, with_examples, with_instruction
from selfcond.steering.judges import BuiltInJudge, DetectorJudge, Judge, describe, given_judge, text_length
from selfcond.steering.measures import Evaluator, Reword, Trial, perplexity_ratio
from selfcond.steering.options import (
    FULL_TOKENS,
    RARE_WINNERS,
    SEARCH_TOKENS,
    Limits,
    NothingWorks,
    check_source,
    chosen_methods,
    subsampled,
)
from selfcond.steering.rejection_sampling import REPLY_TOKENS, ReplyFitter
from selfcond.steering.search import Round, Search, Sweep, search

# Each round is (candidates that take part, texts that each has by its end).
ROUNDS = ((100, 8), (6, 16), (3, 32))
# Only some texts contain a concept that is to be suppressed, so eight of them would show nothing.
SUPPRESSING_ROUNDS = ((100, 16), (3, 48))
STRENGTH_ROUNDS = ((100, 16), (3, 32))  # These choose among the strengths of one fitted condition.
NAME_WORDS = 8  # A condition is named after so many words of its instruction.
SEARCH_TEXTS = 96  # The search has this many prompts, and a fit uses them all.
FRESH_TEXTS = {False: 48, True: 64}  # by `suppress`
GIBBERISH_TEXTS = 32  # With no judge, so many replies under the instruction are checked for fluency.
GIBBERISH_MARGIN = 1.25  # They may exceed the limit by this factor, since a strong style is surprising too.
ORDINARY_SENTENCES = 24  # These give a quick estimate of a perplexity.
# This offset keeps `evaluate` and `generate` from sampling the very texts that chose the condition.
SEARCH_SEEDS = 1 << 33
CONFIRMING_DEPTHS = (1 / 6, 7 / 12, 5 / 6)  # These blocks lie between those that the search's probe reads.
MIN_GAIN = 0.25  # A winner must have this share of the largest effect that is possible.


@dataclass(frozen=True)
class SteerResult:
    condition: Condition
    evaluation: Evaluation  # It is measured on the fresh prompts.
    search: Search


def steer(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    concept: Concept | PathLike | None = None,
    chat: bool = False,
    suppress: bool = False,
    **options: Any,
) -> Condition:
    """Search methods, depths and strengths, and return the best condition, with its `measures`.

    Raises a SelfcondError if none has an effect on fresh prompts at a cost within the limits.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer.
        concept: A Concept, or anything that `load_concept` takes. In its place, give the option
            `instruction` or `examples`.
        chat: Whether to steer a chat model's replies.
        suppress: Whether to remove the concept from texts whose prompts lead to it.
        options: Those of `selfcond.find_steering`, such as `words` and `sampling`.

    Example:
        selfcond.steer(model, tokenizer, "football").save("conditions/football.parquet")
        selfcond.steer(model, tokenizer, instruction="Answer in one short sentence.", max_words=25)
    """
    return find_steering(model, tokenizer, concept, chat, suppress, **options).condition


def find_steering(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    concept: Concept | PathLike | None = None,
    chat: bool = False,
    suppress: bool = False,
    *,
    instruction: str | None = None,
    examples: Examples | None = None,
    ways: Collection[str] | None = None,
    foldable: bool = False,
    words: Sequence[str] | None = None,
    pattern: str | None = None,
    max_words: int | None = None,
    judge: Judge | None = None,
    ask: str | None = None,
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
        instruction: A system prompt whose effect the condition should have. It implies `chat`. With
            `suppress`, the judge finds what the replies should avoid. With no judge, a reply counts if the
            instruction makes it much likelier, which does not show that it obeys.
        examples: A file or a list of (prompt, reply) pairs or of whole chats, whose replies the model should
            imitate. It implies `chat`. With no judge, a probe tells such replies from the plain model's.
        ways: The methods to try, out of "fit", "shift", "overwrite", "transport" and "sum". By default the
            last two are tried only if no shifts can be fitted. To suppress, the methods are
            "det0", "aura", "shift" and "transport".
        foldable: Whether to try only conditions that force every position, which can be exported.
        words, pattern, max_words, judge: As for `selfcond.evaluate`. This judge confirms the winner.
        ask, prompts, questions, sampling, seed: As for `selfcond.evaluate`. The search uses half of the
            prompts and questions, and the other half confirms its winner.
        max_new_tokens: The length of every text. By default the search has 32 tokens, and the confirmation
            has as many as `selfcond.evaluate`.
        limits: The most that a condition may cost.
        progress: Whether to show progress bars; None shows them on a terminal.
        finding: `sites`, `pool`, `store` and `truncate`, as for `find_experts`.

    Example:
        print(find_steering(model, tokenizer, "football", ways=["shift"]).evaluation)
    """
    check_source(concept, instruction, examples, ways)
    judge, sampling = given_judge(words, judge, pattern, max_words), sampling or Sampling()
    if concept is None:
        for name in finding.keys() - {"sites", "pool", "store", "truncate"}:
            raise TypeError(f"find_steering() got an unexpected keyword argument {name!r}")
        tokens = text_length(REPLY_TOKENS, judge) if max_new_tokens is None else max_new_tokens
        return _steer_replies(
            Evaluator(model, without_thinking(tokenizer), True, tokens, sampling, judge, None, progress),
            instruction if instruction is not None else read_examples(() if examples is None else examples),
            make_evaluation_set(prompts, questions, True, seed + SEARCH_SEEDS, False),
            limits or Limits(),
            suppress=suppress,
            foldable=foldable,
            ask=prompt_template(ask, "", True, suppress),
            max_new_tokens=max_new_tokens,
        )
    methods = chosen_methods(ways, suppress)
    concept = subsampled(concept if isinstance(concept, Concept) else load_concept(concept))
    ask, limits = prompt_template(ask, concept.name, chat, suppress), limits or Limits()
    tokens = text_length(SEARCH_TOKENS, judge) if max_new_tokens is None else max_new_tokens
    writer = without_thinking(tokenizer) if chat else tokenizer
    evaluator = Evaluator(model, writer, chat, tokens, sampling, judge, None, progress)
    rounds, reword = SUPPRESSING_ROUNDS if suppress else ROUNDS, rewording(ask)
    whole = make_evaluation_set(
        prompts, questions, chat, seed + SEARCH_SEEDS, suppress, concept if suppress else None
    )
    sizes = SEARCH_TEXTS, FRESH_TEXTS[suppress]
    first, fresh = split_evaluation_set(evaluator, whole, sizes, max_new_tokens, reword)
    contrast = find_contrast(model, tokenizer, concept, progress=progress, **finding)
    probe = _probe_of(contrast)

    def search_with(evaluator: Evaluator) -> SteerResult:
        if suppress:
            candidates = _suppressing_candidates(contrast, evaluator, first, methods, foldable, limits)
        else:
            candidates = _steering_candidates(
                concept, contrast, evaluator, first, ways, foldable, limits, reword, evaluator.tokens(fresh)
            )
        return choose_condition(
            *(concept.name, evaluator, candidates, (first, fresh), rounds, limits),
            suppress=suppress,
            reword=reword,
            settings={"ask": ask},
            carried={"probe": probe.to_json()} if probe else {},
        )

    with_judges = _with_judges(evaluator, contrast, probe)
    try:
        return search_with(with_judges)
    except NothingWorks as error:
        closest = error.search and error.search.closest[0]
        if judge in (None, with_judges.judge) or (closest and closest.rule.is_effective(closest.trial)):
            raise
    # The probe led the search to texts that the caller's judge does not accept, so that judge must lead it.
    return search_with(evaluator)


def _steering_candidates(
    concept: Concept,
    contrast: Contrast,
    evaluator: Evaluator,
    eval_set: EvaluationSet,
    ways: Collection[str] | None,
    foldable: bool,
    limits: Limits,
    reword: Reword | None,
    longest: int,
) -> list[Sweep]:
    methods = chosen_methods(ways, False)
    fitted: Sweep = []
    try:
        if "fit" in methods:
            fitted = fitted_sweep(
                concept, contrast, evaluator, eval_set, foldable, reword, limits.repetition, longest
            )
    except SelfcondError as error:  # The model gives no gradients, for example. Other methods need none.
        if set(methods) == {"fit"}:
            raise
        warnings.warn(f"the method fit was left out: {error}", SelfcondWarning, stacklevel=4)
    if fitted and ways is None:
        methods = [method for method in methods if method not in RARE_WINNERS]
    return [*filter(None, [fitted]), *steering_sweeps(contrast, methods, evaluator.chat, foldable)]


def _suppressing_candidates(
    contrast: Contrast,
    evaluator: Evaluator,
    eval_set: EvaluationSet,
    methods: Collection[str],
    foldable: bool,
    limits: Limits,
) -> list[Sweep]:
    sentences = eval_set.ordinary[:ORDINARY_SENTENCES]
    plain = evaluator.sentence_losses(sentences)

    def is_too_costly(condition: Condition) -> bool:
        ratio = perplexity_ratio(evaluator.sentence_losses(sentences, condition), plain)
        return ratio is None or ratio.high > limits.ordinary

    return suppression_sweeps(contrast, methods, evaluator.chat, foldable, is_too_costly)


def _steer_replies(
    evaluator: Evaluator,
    goal: str | Sequence[Exchange],
    whole: EvaluationSet,
    limits: Limits,
    *,
    suppress: bool,
    foldable: bool,
    ask: str,
    max_new_tokens: int | None,
) -> SteerResult:
    """Fit shifts to an instruction or to examples, and choose their strength."""
    model, tokenizer = evaluator.model, evaluator.tokenizer
    if not can_chat(tokenizer):
        raise SelfcondError(
            f"{tokenizer.name_or_path or 'this model'} has no chat template, which instructions and "
            "examples need; use a chat model, or steer this one to a concept"
        )
    if suppress and evaluator.judge is None:
        raise SelfcondError("nothing says what to suppress; name it with --words, --pattern or --classifier")
    settings: dict[str, Any] = {"ask": ask}
    if isinstance(goal, str):
        name, prompted = (
            safe_name("_".join(words_of(goal)[:NAME_WORDS]) or goal),
            with_instruction(tokenizer, goal),
        )
        settings["instruction"] = goal
        if not suppress:
            warn_if_forbidden(goal, evaluator.judge)
        if evaluator.judge is None:
            evaluator = replace(evaluator, judge=LikelihoodJudge(model, tokenizer, goal))
    else:
        name, prompted, settings["examples"] = "examples", with_examples(goal), len(goal)
    reword, sizes = rewording(ask) or prompted, (SEARCH_TEXTS, FRESH_TEXTS[suppress])
    first, fresh = split_evaluation_set(evaluator, whole, sizes, max_new_tokens, reword)
    replies = ReplyFitter(evaluator, first, evaluator.tokens(fresh), "all" if foldable else "reply", suppress)
    carried = {}
    if isinstance(goal, str):
        if isinstance(evaluator.judge, LikelihoodJudge):
            _refuse_gibberish(name, evaluator, first, prompted, limits)
        sweep = replies.fit_instruction(goal, name)
    else:
        if evaluator.judge is None:
            probe = replies.find_probe(goal, name)
            about = "a linear probe that tells the examples' replies from the plain model's"
            evaluator = replace(evaluator, judge=DetectorJudge(model, tokenizer, probe, about))
            carried["probe"] = probe.to_json()
        sweep = replies.fit_examples(goal, name)
    first = replace(first, max_new_tokens=max(replies.tokens, evaluator.max_new_tokens))
    return choose_condition(
        *(name, evaluator, [sweep], (first, fresh), STRENGTH_ROUNDS, limits),
        suppress=suppress,
        reword=reword,
        settings=settings,
        carried=carried,
        discounts_perplexity=False,  # The plain model is surprised by a short or styled reply, however good.
        advice="give --prompts that lead to what is avoided"
        if suppress
        else "check the judge against the texts, and reword the instruction or give more examples",
    )


def _refuse_gibberish(
    name: str, evaluator: Evaluator, eval_set: EvaluationSet, prompted: Reword, limits: Limits
) -> None:
    """Check the replies that the likelihood counts, since it rewards even gibberish under the instruction."""
    plain, asked, eval_set = Trial("plain"), Trial("prompted"), replace(eval_set, questions=())
    evaluator.measure([asked], eval_set, GIBBERISH_TEXTS, prompted)
    counted = Trial(
        "prompted",
        samples=list(compress(asked.samples, asked.presences)),
        losses=list(compress(asked.losses, asked.presences)),
    )
    replace(evaluator, judge=None).measure([plain], eval_set, GIBBERISH_TEXTS)
    if counted.perplexity > GIBBERISH_MARGIN * max(plain.perplexity * limits.perplexity, limits.fluent_below):
        error = NothingWorks(
            f"no condition was found for {name}: the replies that the instruction changes may be gibberish, "
            f"since their perplexity is {counted.perplexity / plain.perplexity:.2f} times the plain model's "
            f"(--max-perplexity is {limits.perplexity:g}); give a judge, or raise that limit"
        )
        error.prompted = counted
        raise error


def split_evaluation_set(
    evaluator: Evaluator,
    whole: EvaluationSet,
    sizes: tuple[int, int],
    max_new_tokens: int | None,
    reword: Reword | None,
) -> tuple[EvaluationSet, EvaluationSet]:
    """Return a set to search on and a fresh set to confirm on, with `sizes` texts. Both are checked.

    Unless the caller gave `max_new_tokens`, the fresh texts are as long as those of `evaluate`.
    """
    is_greedy = evaluator.sampling.temperature == 0
    first, fresh = (
        replace(eval_set.of_size(size, is_greedy), ordinary=eval_set.ordinary[:size])
        for eval_set, size in zip(whole.halves(), sizes, strict=True)
    )
    if max_new_tokens is None:
        tokens = text_length(FULL_TOKENS[evaluator.chat], evaluator.judge_of(fresh))
        fresh = evaluator.lengthened(fresh, tokens, reword or str)
    for eval_set in first, fresh:
        evaluator.check(eval_set)
        evaluator.check(eval_set, reword or str)
    return first, fresh


def choose_condition(
    name: str,
    evaluator: Evaluator,
    candidates: Sequence[Sweep],
    eval_sets: tuple[EvaluationSet, EvaluationSet],
    rounds: Sequence[Round],
    limits: Limits,
    *,
    suppress: bool = False,
    reword: Reword | None = None,
    settings: Mapping[str, Any] | None = None,
    carried: Mapping[str, Any] | None = None,
    advice: str = "",
    discounts_perplexity: bool = True,
) -> SteerResult:
    """Search the candidates, confirm the winner, and compare it with prompting. Raises `NothingWorks`.

    Args:
        name: The name of the concept or the instruction.
        evaluator: Its `judge` searches. Its `confirming_judge`, if it has one, gives the reported figures.
        candidates, eval_sets, rounds, limits, suppress, discounts_perplexity: As for `search`.
        reword: It makes the prompts of the "prompted" column.
        settings: More settings for the evaluation, in JSON types.
        carried: More that the condition's `measures` should hold, in JSON types.
        advice: What to change if the effect is too small, in place of the advice for a concept.
    """
    failure = f"no condition was found {'that suppresses' if suppress else 'for'} {name}"
    if not candidates:
        raise NothingWorks(
            f"{failure}: these methods gave no candidate on this model; allow more methods with --ways"
            + ", or raise --max-ordinary" * suppress
        )
    everyone = [trial for sweep in candidates for trial in sweep]
    with evaluator.opened(everyone, eval_sets, reword or str) as opened:
        found = search(
            opened, candidates, eval_sets, rounds, limits, suppress, MIN_GAIN, discounts_perplexity
        )
        trial, rule, is_fresh = found.attempts[-1] if found.best else found.closest[0]
        eval_set = eval_sets[is_fresh]
        # Every column has the same prompts and questions, though a candidate may not have had the whole set.
        prompts, questions = eval_set.prompts[: len(trial.samples)], eval_set.questions[: len(trial.replies)]
        eval_set = replace(eval_set, prompts=prompts, questions=questions)
        trials = {"plain": rule.plain.cut_to(trial), "steered": trial} | measure_prompted(
            opened, eval_set, reword
        )
    own = {
        "way": trial.label,
        "limits": {key: float(value) for key, value in asdict(limits).items() if key in rule.in_force(trial)},
        "search_judge": evaluator.judge and describe(evaluator.judge),
        "judge_searched": evaluator.judge_of(eval_set) is evaluator.judge,
    }
    evaluation = Evaluation(
        name, trials, own | settings_of(evaluator, eval_set, suppress) | dict(settings or {})
    )
    if not (found.best and found.best.condition):
        faults = " and ".join(rule.faults(trial)) or "no gain was left after its costs"
        if rule.is_effective(trial):
            advice = "change that option if you accept this cost"
        elif suppress and not advice:
            advice = "give --prompts that lead to the concept, or raise --max-ordinary"
        elif not advice:
            advice = "read the texts, and give other examples or another judge, such as --words"
        error = NothingWorks(f"{failure}: with the best candidate, {faults}; {advice}")
        error.search, error.evaluation = found, evaluation
        raise error
    measures = evaluation.summary() | dict(carried or {})
    return SteerResult(replace(found.best.condition, measures=measures), evaluation, found)


def _probe_of(contrast: Contrast) -> Probe | None:
    """Return the concept's probe, unless it does no better than chance on held-out sentences."""
    try:
        probe = fit_probe(contrast)
    except SelfcondError:  # There are too few sentences.
        return None
    return probe if probe.beats_chance else None


def _with_judges(evaluator: Evaluator, contrast: Contrast, probe: Probe | None) -> Evaluator:
    """Choose the judges, so that the one that confirms takes no part in the search where that is possible."""
    given, judge_by = evaluator.judge, partial(DetectorJudge, evaluator.model, evaluator.tokenizer)
    if given is not None:
        if probe is None or (isinstance(given, BuiltInJudge) and given.is_exact):
            return evaluator
        return replace(evaluator, judge=judge_by(probe), confirming_judge=given)
    if probe is None:  # Even meaningless labels give a direction, and the search would find texts to suit it.
        raise NothingWorks(
            f"no condition was found for {contrast.experts.concept}: the model does not tell its positives "
            "from its negatives; check the labels, or give more sentences"
        )
    order = np.argsort(contrast.labels, kind="stable")  # Each half then has half of each class.
    first, second = fit_probe(contrast, order[::2]), fit_probe(contrast, order[1::2], CONFIRMING_DEPTHS)
    return replace(
        evaluator,
        judge=judge_by(first, "a linear probe fitted to half of the concept's sentences"),
        confirming_judge=judge_by(second, "a second linear probe, with other sentences and other blocks"),
    )
