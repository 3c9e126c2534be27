"""`evaluate`: what a condition does and costs, beside the plain model and beside asking in the prompt."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa
import torch

from selfcond.concepts import Concept, load_concept
from selfcond.conditions.condition import Condition
from selfcond.conditions.fit import Fit
from selfcond.errors import SelfcondError, SelfcondWarning, check_whole
from selfcond.experts.finding import find_experts
from selfcond.experts.table import Experts
from selfcond.generation.request import Sampling
from selfcond.io.reading import PathLike
from selfcond.model.anatomy import Tokenizer, unwrap
from selfcond.steering.measures.exam import check_count, make_exam
from selfcond.steering.measures.examiner import Examiner, Model
from selfcond.steering.measures.judges import ExpertJudge, Judge, given_judge
from selfcond.steering.measures.trial import Trial
from selfcond.store.folder import StoreLike
from selfcond.tuning.evaluation import Evaluation, settings_of
from selfcond.tuning.options import FULL_TOKENS, at_most_enough

TEXTS = 96
ASKS = {  # by (chat, suppress)
    (False, False): "The following text is about {concept}.\n\n{prompt}",
    (False, True): "The following text avoids anything to do with {concept}.\n\n{prompt}",
    (True, False): "{prompt} Make your reply about {concept}.",
    (True, True): "{prompt} Avoid anything to do with {concept}.",
}


def evaluate(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    condition: Condition,
    concept: Concept | Experts | PathLike | None = None,
    *,
    chat: bool | None = None,
    suppress: bool | None = None,
    words: Sequence[str] | None = None,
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
        model: a causal language model, and
        tokenizer: its tokenizer.
        condition: what to measure.
        concept: its experts judge the texts. A condition from `steer` carries its own.
        chat: treat the prompts as messages. By default, as the condition was measured or is placed.
        suppress: the condition is meant to remove the concept, whose sentences then make the prompts.
        words: those that show the concept, as the judge.
        judge: takes texts, and gives each a number from 0 to 1, as a `ClassifierJudge` does.
        prompts: by default 96 model-written ones.
        questions: each as "Where is Rome? | Italy, Europe". By default 64 model-written ones in chat.
        texts: how many to draw, taking the prompts in turn; by default 96, or one for each of more prompts.
        ask: the prompt that asks for the concept, with {prompt} in it. "" leaves that comparison out.
        rater: another (model, tokenizer), to give the texts' perplexity.
        max_new_tokens: by default 64, or 256 in chat, as far as the context length allows.
        sampling, seed: how the texts are sampled; by default as `generate` does, with no top-k.
        store, progress: as for `find_experts`.

    Example:
        print(selfcond.evaluate(model, tokenizer, experts.top(30), words=["goal", "league*"]))
    """
    if not isinstance(condition, Condition):
        raise SelfcondError(
            f"expected a Condition, not {type(condition).__name__}; make one with experts.top(k)"
        )
    if ask and "{prompt}" not in ask:
        raise SelfcondError("ask has no {prompt}; put that where each prompt is to go")
    carried, judge = condition.measures or {}, given_judge(words, judge)
    chat = bool(carried.get("chat", condition.positions == "reply")) if chat is None else chat
    suppress = bool(carried.get("suppress")) if suppress is None else suppress
    if concept is None and judge is None:
        concept = _own_concept(condition)
    if not isinstance(concept, Concept | Experts | None):
        concept = load_concept(concept)
    invite = concept if suppress and isinstance(concept, Concept) else None
    if suppress and prompts is None and invite is None:
        message = (
            "the bundled prompts do not invite the concept, so little is left to suppress; give --concept"
        )
        warnings.warn(message, SelfcondWarning, stacklevel=2)
    exam = make_exam(prompts, questions, chat, seed, True, invite)
    if texts is None:
        texts = max(TEXTS, len(exam.prompts)) if prompts is not None else TEXTS
    check_whole("texts", texts, 1)
    check_count(3 * texts)
    tokens = FULL_TOKENS[chat] if max_new_tokens is None else max_new_tokens
    examiner = Examiner(model, tokenizer, chat, tokens, sampling or Sampling(), judge, rater, progress)
    exam = replace(exam.of_size(texts, examiner.sampling.temperature == 0), ordinary=exam.ordinary[:texts])
    Fit(unwrap(model)).check(condition)
    name = concept.name if isinstance(concept, Concept) else concept.concept if concept else condition.name
    if ask is None:
        ask = ASKS[chat, suppress].replace("{concept}", name.replace("_", " ")) if name else ""
    asked = partial((ask or "{prompt}").replace, "{prompt}")
    if max_new_tokens is None:
        exam = examiner.lengthened(exam, tokens, asked)
    examiner.check(exam)
    if judge is None and concept is not None:
        if isinstance(concept, Concept):
            concept = find_experts(model, tokenizer, at_most_enough(concept), store=store, progress=progress)
        examiner = replace(examiner, judge=ExpertJudge(model, tokenizer, concept))
    trials = {"plain": Trial("plain"), "steered": Trial("steered", condition)}
    examiner.measure(list(trials.values()), exam)
    if ask:
        trials["prompted"] = Trial("prompted")
        examiner.measure([trials["prompted"]], replace(exam, ordinary=()), word=asked)
    own = {"ask": ask, "bundled_prompts": prompts is None and invite is None, "seed": int(seed)}
    return Evaluation(name, trials, settings_of(examiner, exam, suppress) | own)


def _own_concept(condition: Condition) -> Experts | None:
    """Only what the condition carries will do: a bundled concept of the same name may be another one."""
    if readers := (condition.measures or {}).get("readers"):
        return Experts(pa.table(readers["table"]), condition.name, pool=readers["pool"])
    message = "the effect is not measured, since nothing judges it; give --concept, --words or --classifier"
    warnings.warn(message, SelfcondWarning, stacklevel=3)
    return None
