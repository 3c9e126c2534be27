"""Measuring many conditions in shared batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch

from selfcond.concepts.words import WordMatcher
from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError
from selfcond.generation.builder import RequestBuilder
from selfcond.generation.request import Sampling
from selfcond.model.anatomy import Tokenizer
from selfcond.perplexity import perplexities
from selfcond.steering.measures.exam import Exam
from selfcond.steering.measures.judges import Judge
from selfcond.steering.measures.trial import Loss, Trial
from selfcond.steering.samples import Sample, draw_samples

T = TypeVar("T")
ANSWER_TOKENS = 24
Model = tuple[torch.nn.Module, Tokenizer]


@dataclass(frozen=True)
class Examiner:
    model: torch.nn.Module
    tokenizer: Tokenizer
    chat: bool
    max_new_tokens: int
    sampling: Sampling
    judge: Judge | None = None
    rater: Model | None = None  # gives the texts' perplexity in place of the plain model
    progress: bool | None = False

    def check(self, exam: Exam) -> None:
        """Refuse prompts that the model cannot take, before any slow work."""
        builder = RequestBuilder(self.model, self.tokenizer)
        builder.requests(exam.prompts, self.max_new_tokens, seed=exam.seed, chat=self.chat)
        builder.requests([question.text for question in exam.questions], ANSWER_TOKENS, chat=self.chat)

    def measure(
        self, trials: Sequence[Trial], exam: Exam, count: int | None = None, word: Callable[[str], str] = str
    ) -> None:
        """Take trials that are equally far on to the exam's first `count` items. `word` rewords prompts."""
        done = len(trials[0].samples)
        if prompts := exam.prompts[done:count]:
            samples = self._draw(trials, prompts, word, self.max_new_tokens, self.sampling, exam.seed + done)
            _deal(samples, [trial.samples for trial in trials])
            _deal(self._presences(samples), [trial.presences for trial in trials])
            _deal(self._losses(samples), [trial.losses for trial in trials])
        if questions := exam.questions[len(trials[0].replies) : count]:
            # Greedy, so that an answer changes only because the condition changed it.
            asked = [question.text for question in questions]
            replies = self._draw(trials, asked, word, ANSWER_TOKENS, Sampling(0), 0)
            matchers = [WordMatcher(question.answers) for question in questions] * len(trials)
            _deal(replies, [trial.replies for trial in trials])
            rights = [matcher.holds(reply.text) for matcher, reply in zip(matchers, replies, strict=True)]
            _deal(rights, [trial.rights for trial in trials])
        for trial in trials:
            trial.readings += self.read(exam.ordinary[len(trial.readings) : count], trial.condition)

    def read(self, sentences: Sequence[str], condition: Condition | None = None) -> list[Loss]:
        """The model's losses on given sentences."""
        most = RequestBuilder(self.model, self.tokenizer).limit
        ids = [self.tokenizer.encode(sentence, verbose=False)[:most] for sentence in sentences]
        return _losses(self.model, ids, [1] * len(ids), condition)

    def _draw(
        self,
        trials: Sequence[Trial],
        prompts: Sequence[str],
        word: Callable[[str], str],
        tokens: int,
        sampling: Sampling,
        seed: int,
    ) -> list[Sample]:
        groups = draw_samples(
            *(self.model, self.tokenizer, [trial.condition for trial in trials], list(map(word, prompts))),
            chat=self.chat,
            max_new_tokens=tokens,
            sampling=sampling,
            seed=seed,
            progress=self.progress,
        )
        return [replace(s, prompt=p) for group in groups for s, p in zip(group, prompts, strict=True)]

    def _presences(self, samples: list[Sample]) -> list[float]:
        if self.judge is None:
            return []
        filled, presences = [not sample.is_empty for sample in samples], np.zeros(len(samples))
        if any(filled):
            given = np.asarray(self.judge([sample.text for sample in samples if not sample.is_empty]), float)
            if given.shape != (sum(filled),) or not ((given >= 0) & (given <= 1)).all():
                raise SelfcondError("the judge has to return one number from 0 to 1 for each text")
            presences[filled] = given
        return presences.tolist()

    def _losses(self, samples: list[Sample]) -> list[Loss]:
        """A reply is read alone. After its message, a chat model takes any other topic for an error."""
        model, tokenizer = self.rater or (self.model, self.tokenizer)
        builder, texts, firsts = RequestBuilder(model, tokenizer), [], []
        for sample in samples:
            ids = tokenizer.encode(sample.text, add_special_tokens=False) if self.rater else sample.ids
            before = [] if self.chat else builder.encode(sample.prompt)
            texts.append([] if sample.is_empty else [*before, *ids])
            firsts.append(max(1, len(before)))
        return _losses(model, texts, firsts)


def _losses(
    model: torch.nn.Module, texts: list[list[int]], firsts: list[int], condition: Condition | None = None
) -> list[Loss]:
    counts = [max(0, len(ids) - first) for ids, first in zip(texts, firsts, strict=True)]
    if not any(counts):
        return [(0.0, 0)] * len(texts)
    means = np.log(perplexities(model, texts, first_scored=firsts, condition=condition)).tolist()
    return [(mean * count if count else 0.0, count) for mean, count in zip(means, counts, strict=True)]


def _deal(results: Sequence[T], lists: Sequence[list[T]]) -> None:
    each = len(results) // len(lists)
    for number, own in enumerate(lists):
        own += results[number * each : (number + 1) * each]
