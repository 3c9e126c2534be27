"""`evaluate`: measure a condition's effect and cost, beside the plain model and beside prompting."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import torch

from selfcond.concepts import Concept, load_concept
from selfcond.conditions.checker import ConditionChecker
from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError, SelfcondWarning, check_whole
from selfcond.experts.table import Experts
from selfcond.generation.prompts import is_without_thinking, without_thinking
from selfcond.io.outputs import write_results
from selfcond.io.reading import PathLike
from selfcond.model.anatomy import Tokenizer, unwrap
from selfcond.sampling import Sampling
from selfcond.steering.detector.probe import Detector, Probe, find_probe, saved_detector
from selfcond.steering.evaluation_set import EvaluationSet, check_count, make_evaluation_set
from selfcond.steering.instruction import LikelihoodJudge, with_instruction
from selfcond.steering.judges import BuiltInJudge, DetectorJudge, Judge, describe, given_judge, text_length
from selfcond.steering.measures import Estimate, Evaluator, Model, Reword, Trial
from selfcond.steering.options import FULL_TOKENS, UNVERIFIED, subsampled
from selfcond.store.folder import StoreLike

KIND, VERSION = "evaluate", 1
DEFAULT_TEXTS = 96
ASKS = {  # The prompts that ask for the concept in words, by (chat, suppress).
    (False, False): "The following text is about {concept}.\n\n{prompt}",
    (False, True): "The following text avoids anything to do with {concept}.\n\n{prompt}",
    (True, False): "{prompt} Make your reply about {concept}.",
    (True, True): "{prompt} Avoid anything to do with {concept}.",
}


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `evaluate`.

    `measures["steered"]["presence"]` is a (value, low, high), where low and high bound a 95% interval.

    `trials` holds the texts, under "plain", "steered" and, where the concept was asked for, "prompted".
    """

    concept: str
    trials: Mapping[str, Trial]
    settings: Mapping[str, Any]

    @cached_property
    def measures(self) -> dict[str, dict[str, Estimate]]:
        return {name: trial.estimates(self.trials["plain"]) for name, trial in self.trials.items()}

    @property
    def rows(self) -> list[dict[str, str]]:
        """A row for each measure, and a column for each trial."""
        names = dict.fromkeys(name for own in self.measures.values() for name in own)
        return [
            {"measure": name.replace("_", " ")}
            | {trial: f"{own[name]:.2f}" if name in own else "-" for trial, own in self.measures.items()}
            for name in names
        ]

    @property
    def prompt_is_better(self) -> bool:
        """Whether asking in the prompt moved the concept's presence further than the condition did."""
        if "prompted" not in self.trials:
            return False
        lead = self.trials["prompted"].presence - self.trials["steered"].presence
        return lead < 0 if self.settings.get("suppress") else lead > 0

    def __repr__(self) -> str:
        lines = (f"{row.pop('measure')}: " + ", ".join(map(" ".join, row.items())) for row in self.rows)
        notes = [f"judged by {judge}"] if (judge := self.settings.get("judge")) else []
        notes += [UNVERIFIED] * bool(self.settings.get("judged_by_likelihood"))
        notes += ["the prompt did better than the condition"] * self.prompt_is_better
        return "\n  ".join([f"Evaluation of {self.concept!r}", *lines, *notes])

    def summary(self) -> dict[str, Any]:
        """Return the settings and measures in JSON types, without the texts."""
        measures = {
            trial: {name: estimate._asdict() for name, estimate in own.items()}
            for trial, own in self.measures.items()
        }
        return {
            "concept": self.concept,
            **self.settings,
            "prompt_is_better": self.prompt_is_better,
            **measures,
        }

    def save(self, path: PathLike) -> None:
        """Write the summary and every text to a .json file."""
        texts = {
            name: [
                {"prompt": sample.prompt, "text": sample.text}
                | ({"presence": trial.presences[i]} if trial.presences else {})
                for i, sample in enumerate(trial.samples)
            ]
            + [
                {"question": reply.prompt, "text": reply.text, "right": right}
                for reply, right in zip(trial.replies, trial.correct, strict=True)
            ]
            for name, trial in self.trials.items()
        }
        write_results(path, KIND, VERSION, self.summary() | {"texts": texts})


def settings_of(evaluator: Evaluator, eval_set: EvaluationSet, suppress: bool) -> dict[str, Any]:
    """Return the settings of a measurement in JSON types, even if the caller gave NumPy numbers."""
    sampling = {field.name: getattr(evaluator.sampling, field.name) for field in fields(evaluator.sampling)}
    if (bias := sampling["logit_bias"]) is not None:
        sampling["logit_bias"] = {str(token): value for token, value in bias.items()}
    judge = evaluator.judge_of(eval_set)
    settings = {
        "chat": bool(evaluator.chat),
        "suppress": bool(suppress),
        "prompts": len(eval_set.prompts),
        "questions": len(eval_set.questions),
        "max_new_tokens": evaluator.tokens(eval_set),
        "sampling": sampling,
        "thinking_off": is_without_thinking(evaluator.tokenizer),
        "judge": None if judge is None else describe(judge),
        "judged_by_likelihood": isinstance(judge, LikelihoodJudge),
        "judge_options": judge.options if isinstance(judge, BuiltInJudge) else {},
    }
    return json.loads(json.dumps(settings, default=lambda n: int(n) if isinstance(n, Integral) else float(n)))


def prompt_template(ask: str | None, concept: str, chat: bool, suppress: bool) -> str:
    """Check the caller's template, or else make one that asks for the concept by name. "" means none."""
    if ask and "{prompt}" not in ask:
        raise SelfcondError("ask has no {prompt}; put that where each prompt is to go")
    if ask is None:
        return ASKS[chat, suppress].replace("{concept}", concept.replace("_", " ")) if concept else ""
    return ask


def rewording(ask: str) -> Reword | None:
    """Return what makes the prompts of the "prompted" column from a template, if there is one."""
    return partial(ask.replace, "{prompt}") if ask else None


def measure_prompted(
    evaluator: Evaluator, eval_set: EvaluationSet, reword: Reword | None
) -> dict[str, Trial]:
    """Return the "prompted" column, which is the plain model when it is asked in words."""
    if reword is None:
        return {}
    evaluator.measure([trial := Trial("prompted")], replace(eval_set, ordinary=()), reword=reword)
    return {"prompted": trial}


def evaluate(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    condition: Condition,
    concept: Concept | Detector | PathLike | None = None,
    *,
    chat: bool | None = None,
    suppress: bool | None = None,
    words: Sequence[str] | None = None,
    pattern: str | None = None,
    max_words: int | None = None,
    judge: Judge | None = None,
    prompts: Sequence[str] | None = None,
    questions: Sequence[str] | None = None,
    texts: int | None = None,
    ask: str | None = None,
    rater: Model | None = None,
    max_new_tokens: int | None = None,
    sampling: Sampling | None = None,
    seed: int = 0,
    store: StoreLike = None,
    progress: bool | None = False,
) -> Evaluation:
    """Measure a condition's effect, perplexity, repetition and right answers, with 95% intervals.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer.
        condition: The condition to measure.
        concept: The concept whose linear probe judges the texts, or a probe, or a table of experts. A
            condition from `steer` carries its own probe.
        chat: Whether the prompts are chat messages. The default follows how the condition was measured, or
            else whether it forces the reply.
        suppress: Whether the condition is meant to remove the concept. The default prompts are then made
            from the concept's sentences.
        words: Words that show the concept. They judge the texts in place of the probe.
        pattern: A regular expression. A text counts if `re.search` finds it there.
        max_words: A text counts if it has at most this many words, and was not cut off.
        judge: A function that gives each of a list of texts a number from 0 to 1, like a `ClassifierJudge`.
        prompts: The prompts; by default model-written ones. For a condition that `steer` fitted, the
            default prompts and questions are only the half that the fit did not see.
        questions: Questions with their accepted answers, each like "Where is Rome? | Italy, Europe". In chat
            the default is 64 model-written ones.
        texts: How many texts to generate, taking the prompts in turn. The default is 96, or one for each
            prompt if there are more.
        ask: A prompt that asks for the concept in words, with {prompt} in it. "" leaves that comparison out.
        rater: Another (model, tokenizer), which measures the perplexity of the texts.
        max_new_tokens: The length of each text; by default 64, or 256 in chat, if the context length allows.
        sampling, seed: How the texts are sampled; by default as in `generate`, with no top-k.
        store, progress: As for `find_experts`.

    Example:
        print(selfcond.evaluate(model, tokenizer, experts.top(30), words=["goal", "league*"]))
    """
    if not isinstance(condition, Condition):
        raise SelfcondError(
            f"expected a Condition, not {type(condition).__name__}; make one with experts.top(k)"
        )
    carried, judge = condition.measures or {}, given_judge(words, judge, pattern, max_words)
    is_fitted = "instruction" in carried or "examples" in carried  # Its name is then not that of a topic.
    chat = bool(carried.get("chat", condition.positions == "reply")) if chat is None else chat
    suppress = bool(carried.get("suppress")) if suppress is None else suppress
    tokenizer = without_thinking(tokenizer) if chat else tokenizer
    if concept is None and judge is None:
        judge = given_judge(**carried.get("judge_options", {}))
    # The likelihood rises when a reply follows the instruction, so it cannot measure what is to be avoided.
    if concept is None and judge is None and carried.get("instruction") and not suppress:
        judge = LikelihoodJudge(model, tokenizer, carried["instruction"])
    if concept is None and judge is None:
        concept = _own_detector(condition)
    if not isinstance(concept, Concept | Experts | Probe | None):
        concept = load_concept(concept)
    suppressed = concept if suppress and isinstance(concept, Concept) else None
    if suppress and prompts is None and suppressed is None and not is_fitted:
        message = (
            "the bundled prompts rarely lead to the concept, so there is little to suppress; give --concept"
        )
        warnings.warn(message, SelfcondWarning, stacklevel=2)
    eval_set = make_evaluation_set(prompts, questions, chat, seed, True, suppressed)
    if is_fitted or str(carried.get("way")).startswith("fit"):
        # The shifts were fitted to the first half of the default prompts and questions.
        _, unseen = eval_set.halves()
        eval_set = replace(
            eval_set,
            prompts=(unseen if prompts is None else eval_set).prompts,
            questions=(unseen if questions is None else eval_set).questions,
        )
    if texts is None:
        texts = max(DEFAULT_TEXTS, len(eval_set.prompts)) if prompts is not None else DEFAULT_TEXTS
    check_whole("texts", texts, 1)
    check_count(3 * texts)
    tokens = text_length(FULL_TOKENS[chat], judge) if max_new_tokens is None else max_new_tokens
    evaluator = Evaluator(model, tokenizer, chat, tokens, sampling or Sampling(), judge, rater, progress)
    eval_set = replace(
        eval_set.of_size(texts, evaluator.sampling.temperature == 0), ordinary=eval_set.ordinary[:texts]
    )
    ConditionChecker(unwrap(model)).check(condition)
    name = concept.name if isinstance(concept, Concept) else concept.concept if concept else condition.name
    instruction = carried.get("instruction", "") if ask is None and chat else ""
    ask = prompt_template(ask, "" if is_fitted else name, chat, suppress)
    reword = with_instruction(tokenizer, instruction) if instruction else rewording(ask)
    if max_new_tokens is None:
        eval_set = evaluator.lengthened(eval_set, tokens, reword or str)
    evaluator.check(eval_set)
    evaluator.check(eval_set, reword or str)
    if judge is None and concept is not None:
        if isinstance(concept, Concept):
            concept = find_probe(model, tokenizer, subsampled(concept), store=store, progress=progress)
        evaluator = replace(evaluator, judge=DetectorJudge(model, tokenizer, concept))
    trials = {"plain": Trial("plain"), "steered": Trial("steered", condition)}
    evaluator.measure(list(trials.values()), eval_set)
    trials |= measure_prompted(evaluator, eval_set, reword)
    own = {"ask": ask, "bundled_prompts": prompts is None and suppressed is None, "seed": int(seed)}
    own |= {"instruction": instruction} if instruction else {}
    return Evaluation(name, trials, settings_of(evaluator, eval_set, suppress) | own)


def _own_detector(condition: Condition) -> Detector | None:
    """Return the detector that `steer` saved in the condition. A bundled concept of that name may differ."""
    if (saved := saved_detector(condition)) is not None:
        return saved
    message = (
        "the effect is not measured, since nothing judges it; give --concept, or a judge such as --words"
    )
    warnings.warn(message, SelfcondWarning, stacklevel=3)
    return None
