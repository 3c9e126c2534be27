"""Measuring the effect and cost of conditions.

An `Evaluator` runs many conditions in shared batches, and collects each condition's results in a `Trial`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from selfcond.concepts.words import WordMatcher
from selfcond.conditions.bank import Capacity
from selfcond.conditions.condition import Condition
from selfcond.engine.base import Engine
from selfcond.engine.opening import open_engine
from selfcond.engine.runner import Runner
from selfcond.errors import SelfcondError
from selfcond.generation.prompts import Prompt
from selfcond.generation.requests import RequestBuilder
from selfcond.generation.samples import Sample, generate_samples
from selfcond.model.anatomy import Tokenizer
from selfcond.model.tokens import encode_text
from selfcond.perplexity import read_perplexities
from selfcond.sampling import Sampling, check_sampling
from selfcond.steering.evaluation_set import EvaluationSet
from selfcond.steering.judges import BuiltInJudge, Judge

Z = 1.96  # standard errors in each half of a 95% interval
ANSWER_TOKENS = 24
_RESAMPLES = 1000
_RESULTS = ("samples", "presences", "losses", "replies", "correct", "ordinary_losses")  # a Trial's lists

Loss = tuple[float, int]  # One text's summed loss, and the number of its scored tokens.
Model = tuple[torch.nn.Module, Tokenizer]
Reword = Callable[[str], Prompt]  # It turns a prompt into one that asks for the concept, or into messages.
T = TypeVar("T")


class Estimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def wilson_interval(values: np.ndarray) -> Estimate | None:
    """Estimate the mean of numbers from 0 to 1. Unlike a bootstrap, this has a width even if all agree."""
    if not (n := len(values)):
        return None
    mean = float(values.mean())
    centre, half = mean + Z * Z / (2 * n), Z * math.sqrt(mean * (1 - mean) / n + (Z / (2 * n)) ** 2)
    low, high = ((centre + side * half) / (1 + Z * Z / n) for side in (-1, 1))
    return Estimate(mean, max(0.0, min(low, mean)), min(1.0, max(high, mean)))


def bootstrap(statistic: Callable[..., np.ndarray], *samples: np.ndarray) -> Estimate | None:
    """A percentile bootstrap of a function of the means of paired samples [n, ...]."""
    if not (n := len(samples[0])):
        return None
    random = np.random.default_rng(0)
    counts = [np.ones(n), *(np.bincount(random.integers(n, size=n), minlength=n) for _ in range(_RESAMPLES))]
    means = np.array([[weights @ sample / n for sample in samples] for weights in counts])
    with np.errstate(all="ignore"):
        values = statistic(*means.swapaxes(0, 1))
    if not np.isfinite(values[0]):
        return None
    return Estimate(float(values[0]), *np.quantile(values[np.isfinite(values)], [0.025, 0.975]).tolist())


@dataclass(eq=False)
class Trial:
    """A condition and what has been measured of it so far.

    The lists follow the order of the evaluation set. They end early if the search dropped the trial.
    """

    label: str
    condition: Condition | None = None
    k: int = 0  # It is set only in a sweep over k.
    samples: list[Sample] = field(default_factory=list)
    # An empty text has a presence of 0. Without a judge there are no presences.
    presences: list[float] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)  # The plain model or a rater scores the samples.
    replies: list[Sample] = field(default_factory=list)  # There is one for each question.
    correct: list[bool] = field(default_factory=list)  # Whether each reply is correct.
    ordinary_losses: list[Loss] = field(default_factory=list)  # They are measured under the condition.
    # The method's name, if the condition uses it as published: alone, and in one block.
    single_method: str | None = None

    def cut_to(self, other: "Trial") -> "Trial":
        """Return a copy with only as many results as `other`, so that both cover the same prompts."""
        return replace(self, **{name: getattr(self, name)[: len(getattr(other, name))] for name in _RESULTS})

    @property
    def presence(self) -> float:
        return _mean(self.presences)

    @property
    def presence_error(self) -> float:
        return float(np.std(self.presences) / math.sqrt(max(1, len(self.presences) - 1)))

    @property
    def perplexity(self) -> float:
        """The perplexity over the tokens of all the texts together."""
        return _perplexity_of(self.losses)

    @property
    def is_too_short(self) -> bool:
        """Whether there are texts but no perplexity. A reply's first token is not scored."""
        return self.empty < 1 and not any(count for _, count in self.losses)

    @property
    def perplexities(self) -> list[float]:
        """Each text's perplexity, which is NaN for an empty text."""
        return [_perplexity_of([loss]) for loss in self.losses]

    @property
    def repetition(self) -> float:
        return _mean([sample.repetition for sample in self.samples])

    @property
    def empty(self) -> float:
        return _mean([sample.is_empty for sample in self.samples])

    @property
    def answers(self) -> float:
        return _mean(self.correct)

    @property
    def ordinary(self) -> float:
        """The perplexity of text that lacks the concept."""
        return _perplexity_of(self.ordinary_losses)

    def estimates(self, plain: "Trial") -> dict[str, Estimate]:
        """Every measure that was taken. A ratio is to the plain model on the same prompts and seeds."""
        plain = plain.cut_to(self)
        found = {
            "presence": wilson_interval(np.array(self.presences)),
            "perplexity": bootstrap(_perplexity, np.array(self.losses)),
            "perplexity_ratio": perplexity_ratio(self.losses, plain.losses),
            "repetition": bootstrap(np.asarray, np.array([sample.repetition for sample in self.samples])),
            "empty": wilson_interval(np.array([sample.is_empty for sample in self.samples])),
            "answers": wilson_interval(np.array(self.correct)),
            "answers_ratio": bootstrap(np.divide, np.array(self.correct), np.array(plain.correct)),
            "ordinary_ratio": perplexity_ratio(self.ordinary_losses, plain.ordinary_losses),
        }
        return {name: estimate for name, estimate in found.items() if estimate}


def perplexity_ratio(losses: list[Loss], plain: list[Loss]) -> Estimate | None:
    return bootstrap(lambda a, b: _perplexity(a) / _perplexity(b), np.array(losses), np.array(plain))


def _perplexity(losses: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.exp(losses[..., 0] / losses[..., 1])


def _perplexity_of(losses: list[Loss]) -> float:
    return float(_perplexity(np.reshape(losses, (-1, 2)).sum(0)))


def _mean(values: list[float] | list[bool]) -> float:
    return float(np.mean(values)) if values else math.nan


@dataclass(frozen=True)
class Evaluator:
    """Generates texts under conditions, judges them and measures their perplexity."""

    model: torch.nn.Module
    tokenizer: Tokenizer
    chat: bool
    max_new_tokens: int
    sampling: Sampling
    judge: Judge | None = None
    rater: Model | None = None  # It measures the texts' perplexity in place of the plain model.
    progress: bool | None = False
    engine: Engine | None = None  # Without an engine, each batch of texts opens its own.
    confirming_judge: Judge | None = None  # It takes the place of `judge` on a fresh set.

    def __post_init__(self) -> None:
        check_sampling(self.sampling)

    def tokens(self, eval_set: EvaluationSet) -> int:
        """Return the most new tokens that a text of this set may have."""
        return eval_set.max_new_tokens or self.max_new_tokens

    def judge_of(self, eval_set: EvaluationSet) -> Judge | None:
        is_replaced = eval_set.is_fresh and self.confirming_judge is not None
        return self.confirming_judge if is_replaced else self.judge

    def lengthened(self, eval_set: EvaluationSet, tokens: int, reword: Reword = str) -> EvaluationSet:
        """Return the set with texts of `tokens` new tokens, or of as many as the context length allows."""
        builder = RequestBuilder(self.model, self.tokenizer)
        prompts = [*eval_set.prompts, *map(reword, eval_set.prompts)]
        room = builder.limit - max(len(builder.encode(prompt, self.chat)) for prompt in prompts)
        return replace(eval_set, max_new_tokens=max(1, min(tokens, room)))

    def check(self, eval_set: EvaluationSet, reword: Reword = str) -> None:
        """Refuse what the model cannot take, before any slow work."""
        self._longest_row(eval_set, reword)

    def _longest_row(self, eval_set: EvaluationSet, reword: Reword) -> int:
        builder, asked = (
            RequestBuilder(self.model, self.tokenizer),
            [reword(q.text) for q in eval_set.questions],
        )
        requests = builder.requests(
            list(map(reword, eval_set.prompts)),
            self.tokens(eval_set),
            None,
            self.sampling,
            eval_set.seed,
            self.chat,
        )
        requests += builder.requests(asked, ANSWER_TOKENS, chat=self.chat)
        return max(len(request.prompt) + request.max_new_tokens for request in requests)

    @contextmanager
    def opened(
        self, trials: Sequence[Trial], eval_sets: Sequence[EvaluationSet], reword: Reword = str
    ) -> Iterator["Evaluator"]:
        """Yield a copy of the evaluator that keeps one engine open for all its work on these trials.

        An open engine needs the model to itself. A caller's own judge may use the model too, so with such a
        judge no engine is kept open.
        """
        if not all(isinstance(self.judge_of(eval_set), BuiltInJudge) for eval_set in eval_sets):
            yield self
            return
        conditions = [trial.condition for trial in trials if trial.condition]
        capacity = Capacity(sum(map(len, conditions)), None)
        longest = max(self._longest_row(eval_set, own) for eval_set in eval_sets for own in {str, reword})
        with open_engine(self.model, longest=longest, conditions=conditions, capacity=capacity) as engine:
            yield replace(self, engine=engine)

    def measure(
        self,
        trials: Sequence[Trial],
        eval_set: EvaluationSet,
        count: int | None = None,
        reword: Reword = str,
    ) -> None:
        """Extend the trials' results to the first `count` items of the set, or to all of them.

        All the trials must have equally many results so far. `reword` is applied to every prompt.
        """
        done = len(trials[0].samples)
        if prompts := eval_set.prompts[done:count]:
            # No log-probability is used here, so none is kept.
            sampling = replace(self.sampling, logprobs=False, top_logprobs=0, echo=False)
            samples = self._generate(
                trials, prompts, reword, self.tokens(eval_set), sampling, eval_set.seed + done
            )
            _distribute(samples, [trial.samples for trial in trials])
            _distribute(
                self.presences(samples, self.judge_of(eval_set)), [trial.presences for trial in trials]
            )
            _distribute(self._losses(samples), [trial.losses for trial in trials])
        if questions := eval_set.questions[len(trials[0].replies) : count]:
            # Decoding is greedy, so that an answer changes only because the condition changed it.
            asked = [question.text for question in questions]
            replies = self._generate(trials, asked, reword, ANSWER_TOKENS, Sampling(0), 0)
            matchers = [WordMatcher(question.answers) for question in questions] * len(trials)
            _distribute(replies, [trial.replies for trial in trials])
            correct = [matcher.holds(reply.text) for matcher, reply in zip(matchers, replies, strict=True)]
            _distribute(correct, [trial.correct for trial in trials])
        for trial in trials:
            trial.ordinary_losses += self.sentence_losses(
                eval_set.ordinary[len(trial.ordinary_losses) : count], trial.condition
            )

    def sentence_losses(self, sentences: Sequence[str], condition: Condition | None = None) -> list[Loss]:
        """Return the model's loss on each sentence, under the condition if one is given."""
        most = RequestBuilder(self.model, self.tokenizer).limit
        ids = [encode_text(self.tokenizer, sentence)[:most] for sentence in sentences]
        return _losses(self._plain(), ids, [1] * len(ids), condition)

    def _plain(self) -> AbstractContextManager[Runner]:
        return self.engine.plain() if self.engine else Runner(self.model, "perplexities")

    def _generate(
        self,
        trials: Sequence[Trial],
        prompts: Sequence[str],
        reword: Reword,
        tokens: int,
        sampling: Sampling,
        seed: int,
    ) -> list[Sample]:
        groups = generate_samples(
            *(self.model, self.tokenizer, [trial.condition for trial in trials], list(map(reword, prompts))),
            chat=self.chat,
            max_new_tokens=tokens,
            sampling=sampling,
            seed=seed,
            progress=self.progress,
            engine=self.engine,
        )
        return [replace(s, prompt=p) for group in groups for s, p in zip(group, prompts, strict=True)]

    def presences(self, samples: list[Sample], judge: Judge | None) -> list[float]:
        """Return the judge's rating of each sample. A blank one gets 0."""
        if judge is None:
            return []
        filled, presences = [not sample.is_empty for sample in samples], np.zeros(len(samples))
        if rated := [sample for sample in samples if not sample.is_empty]:
            if isinstance(judge, BuiltInJudge):
                given = np.asarray(judge.rate(rated, self.engine), float)
            else:
                given = np.asarray(judge([sample.text for sample in rated]), float)
            if given.shape != (sum(filled),) or not ((given >= 0) & (given <= 1)).all():
                raise SelfcondError("the judge has to return one number from 0 to 1 for each text")
            presences[filled] = given
        return presences.tolist()

    def _losses(self, samples: list[Sample]) -> list[Loss]:
        """Score the samples. A reply is scored without its message, or any change of topic would cost."""
        model, tokenizer = self.rater or (self.model, self.tokenizer)
        builder, texts, firsts = RequestBuilder(model, tokenizer), [], []
        for sample in samples:
            ids = tokenizer.encode(sample.text, add_special_tokens=False) if self.rater else sample.ids
            before = [] if self.chat else builder.encode(sample.prompt)
            texts.append([] if sample.is_empty else [*before, *ids])
            firsts.append(max(1, len(before)))
        return _losses(Runner(model, "perplexities") if self.rater else self._plain(), texts, firsts)


def _losses(
    running: AbstractContextManager[Runner],
    texts: list[list[int]],
    firsts: list[int],
    condition: Condition | None = None,
) -> list[Loss]:
    counts = [max(0, len(ids) - first) for ids, first in zip(texts, firsts, strict=True)]
    if not any(counts):
        return [(0.0, 0)] * len(texts)
    with running as runner:
        means = np.log(read_perplexities(runner, texts, firsts, condition)).tolist()
    return [(mean * count if count else 0.0, count) for mean, count in zip(means, counts, strict=True)]


def _distribute(results: Sequence[T], lists: Sequence[list[T]]) -> None:
    """Cut the results into equal runs, and append one run to each list."""
    each = len(results) // len(lists)
    for number, own in enumerate(lists):
        own += results[number * each : (number + 1) * each]
