"""Measuring many conditions in shared batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch

from selfcond.concepts.words import WordMatcher
from selfcond.conditions.bank import Capacity
from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError
from selfcond.generation.builder import RequestBuilder
from selfcond.generation.engine import Engine
from selfcond.generation.opening import open_engine
from selfcond.generation.request import Sampling
from selfcond.model.anatomy import Tokenizer
from selfcond.model.runner import Runner
from selfcond.model.tokens import encode_text
from selfcond.perplexity import read_perplexities
from selfcond.steering.measures.exam import Exam
from selfcond.steering.measures.judges import ClassifierJudge, ExpertJudge, Judge, WordJudge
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
    engine: Engine | None = None  # without one, each batch of texts opens its own

    def __post_init__(self) -> None:
        if not isinstance(self.sampling, Sampling):
            raise SelfcondError(
                f"sampling is of type {type(self.sampling).__name__}; give a selfcond.Sampling"
            )

    def tokens(self, exam: Exam) -> int:
        """The most new tokens in one of its texts."""
        return exam.max_new_tokens or self.max_new_tokens

    def lengthened(self, exam: Exam, tokens: int, word: Callable[[str], str] = str) -> Exam:
        """The same with texts of so many new tokens, or as many as the context length leaves room for."""
        builder = RequestBuilder(self.model, self.tokenizer)
        prompts = {*exam.prompts, *map(word, exam.prompts)}
        room = builder.limit - max(len(builder.encode(prompt, self.chat)) for prompt in prompts)
        return replace(exam, max_new_tokens=max(1, min(tokens, room)))

    def check(self, exam: Exam) -> int:
        """Refuse what the model cannot take, before any slow work. Returns the most tokens in any row."""
        builder, asked = RequestBuilder(self.model, self.tokenizer), [q.text for q in exam.questions]
        requests = builder.requests(
            exam.prompts, self.tokens(exam), None, self.sampling, exam.seed, self.chat
        )
        requests += builder.requests(asked, ANSWER_TOKENS, chat=self.chat)
        return max(len(request.prompt) + request.max_new_tokens for request in requests)

    @contextmanager
    def opened(self, trials: Sequence[Trial], exams: Sequence[Exam]) -> Iterator["Examiner"]:
        """A copy that keeps one engine open for all its work on these trials.

        An engine has the model to itself. A caller's own judge may need the model too, so then none is kept.
        """
        if type(self.judge) not in (WordJudge, ClassifierJudge, ExpertJudge):
            yield self
            return
        conditions = [trial.condition for trial in trials if trial.condition]
        capacity, longest = Capacity(sum(map(len, conditions)), None), max(map(self.check, exams))
        with open_engine(self.model, longest=longest, conditions=conditions, capacity=capacity) as engine:
            yield replace(self, engine=engine)

    def measure(
        self, trials: Sequence[Trial], exam: Exam, count: int | None = None, word: Callable[[str], str] = str
    ) -> None:
        """Take trials that are equally far on to the exam's first `count` items. `word` rewords prompts."""
        done = len(trials[0].samples)
        if prompts := exam.prompts[done:count]:
            sampling = replace(self.sampling, logprobs=False, top_logprobs=0, echo=False)  # none is read
            samples = self._draw(trials, prompts, word, self.tokens(exam), sampling, exam.seed + done)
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
        ids = [encode_text(self.tokenizer, sentence)[:most] for sentence in sentences]
        return _losses(self._plain(), ids, [1] * len(ids), condition)

    def _plain(self) -> AbstractContextManager[Runner]:
        return self.engine.plain() if self.engine else Runner(self.model, "perplexities")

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
            engine=self.engine,
        )
        return [replace(s, prompt=p) for group in groups for s, p in zip(group, prompts, strict=True)]

    def _presences(self, samples: list[Sample]) -> list[float]:
        if self.judge is None:
            return []
        filled, presences = [not sample.is_empty for sample in samples], np.zeros(len(samples))
        if any(filled):
            judge, texts = self.judge, [sample.text for sample in samples if not sample.is_empty]
            given = np.asarray(
                judge(texts, self.engine) if isinstance(judge, ExpertJudge) else judge(texts), float
            )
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


def _deal(results: Sequence[T], lists: Sequence[list[T]]) -> None:
    each = len(results) // len(lists)
    for number, own in enumerate(lists):
        own += results[number * each : (number + 1) * each]
