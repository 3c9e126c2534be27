"""The candidates of `steer --instruction` and `--examples`: shifts that are fitted to good replies."""

import math
import re
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import compress, cycle, islice
from random import Random

import numpy as np
import torch

from selfcond.concepts import Concept
from selfcond.concepts.words import WordMatcher, words
from selfcond.conditions.condition import Condition
from selfcond.engine.base import Engine
from selfcond.engine.runner import Runner
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.generation.prompts import Prompt, check_system_role
from selfcond.generation.requests import RequestBuilder
from selfcond.generation.samples import Sample, generate_samples
from selfcond.io.printing import progress_bar
from selfcond.model.anatomy import Tokenizer
from selfcond.perplexity import read_perplexities
from selfcond.sampling import Sampling
from selfcond.steering.detector.probe import Probe, find_probe
from selfcond.steering.evaluation_set import EvaluationSet
from selfcond.steering.examples import Exchange
from selfcond.steering.fitting import Example, Fitter
from selfcond.steering.judges import BuiltInJudge, PatternJudge, WordJudge, describe, text_length
from selfcond.steering.measures import ANSWER_TOKENS, Evaluator, Reword, Trial
from selfcond.steering.options import NothingWorks
from selfcond.steering.search import Sweep

NEUTRAL = "You are a helpful assistant."  # An instruction's likelihood is compared with this prompt's.
MIN_ODDS = 10  # With no judge, a reply counts if the instruction makes it this many times likelier.
MIN_AFFECTED = 0.4  # With no judge, this share of the replies under the system prompt must count.
MIN_GOOD = 2  # With a judge, this many replies must pass it before any shift is fitted.
REPLIES, KEPT = 48, 24  # A round samples so many replies, and earlier rounds fill its examples up to KEPT.
REPLY_TOKENS = 40  # The replies of a round have this length, unless the judge needs longer ones.
LONGER = 3  # If too few replies pass, the first round is repeated with replies this many times as long.
# Those replies are also begun with any of these marks that a pattern asks for, such as that of a list.
MARKS = ("-", "*", "•", "1.", "1)", "#", "##", "**", ">", '"', "{", "[", "|", "```")
MAX_ROUNDS, STEPS = 4, 12  # Each round takes so many steps.
LEARNING_RATE = 0.03
ENOUGH = 0.9  # The rounds end when this share of the replies passes with no instruction in the prompt.
SAMPLING_STRENGTH = 1.1  # A round samples under slightly stronger shifts than those that were fitted.
FLUENT = Sampling(temperature=0.9, top_k=20)  # The replies that are fitted to are sampled like this.
MAX_REPETITION = 0.15  # A reply with a larger share of repeated token pairs is no example.
ECHO_WORDS = 4  # Nor is a reply that has so many words of the instruction in a row.
KEY_WEIGHT = 4.0  # The tokens that make a reply pass a pattern or a word list count so many times.
KEY_TOKENS, KEYS = 4, 2  # Such a run has at most so many tokens. Weighting more runs would teach repetition.
OPENING_TOKENS = 6  # The start of a reply, such as "Ahoy!", is put before right answers if it is this short.
ANSWER_SHARE = 0.25  # The right answers make up this share of the loss.
EXAMPLE_STEPS = 24, 60  # A user's examples get a step for every two of them, within these bounds.
SHOTS = 3  # The prompted column shows the model so many of a user's examples.
PROBE_REPLIES = 48, 200  # The probe is fitted to so many plain replies, and at most so many examples.
STRENGTHS = (0.7, 0.85, 1.0, 1.2)
_FORBIDS = re.compile(r"\b(never|avoid|do not|don['’]t|without)\b(.*)", re.IGNORECASE)


def with_instruction(tokenizer: Tokenizer, instruction: str) -> Reword:
    """Return what adds the system prompt. With no system role, it goes before the user's message."""
    try:
        check_system_role(tokenizer, {})
    except SelfcondError:
        return lambda prompt: f"{instruction}\n\n{prompt}"
    return lambda prompt: [{"role": "system", "content": instruction}, {"role": "user", "content": prompt}]


def with_examples(exchanges: Sequence[Exchange]) -> Reword:
    """Return what puts the first few examples before a message, as earlier turns of the chat."""
    turns = [
        message
        for messages, reply in exchanges[:SHOTS]
        for message in (messages[-1], {"role": "assistant", "content": reply})
    ]
    return lambda prompt: [*turns, {"role": "user", "content": prompt}]


class LikelihoodJudge(BuiltInJudge):
    """Gives 1 to a reply that the instruction makes much likelier than a neutral system prompt does.

    This shows that a reply resembles those under the instruction. It cannot show that the reply obeys it.
    """

    description = (
        f"whether the instruction makes them at least {MIN_ODDS} times likelier than a neutral system prompt"
    )

    def __init__(self, model: torch.nn.Module, tokenizer: Tokenizer, instruction: str) -> None:
        self.model, self.builder = model, RequestBuilder(model, tokenizer)
        self.rewordings = [with_instruction(tokenizer, text) for text in (instruction, NEUTRAL)]

    def rate(self, samples: Sequence[Sample], engine: Engine | None) -> np.ndarray:
        return (self.log_odds(samples, engine) >= math.log(MIN_ODDS)).astype(float)

    def log_odds(self, samples: Sequence[Sample], engine: Engine | None) -> np.ndarray:
        """Return, for each reply, log p(reply | instruction) - log p(reply | neutral prompt)."""
        prompts = [
            [self.builder.encode(reword(s.prompt), True) for s in samples] for reword in self.rewordings
        ]
        room = self.builder.limit - max(len(prompt) for own in prompts for prompt in own)
        replies = [_ended(self.builder, s.prompt_ids, s.ids, s.is_cut).reply[:room] for s in samples]
        running: AbstractContextManager[Runner] = (
            engine.plain() if engine else Runner(self.model, "perplexities")
        )
        with running as runner:
            instructed, neutral = (
                read_perplexities(
                    runner, [[*p, *r] for p, r in zip(own, replies, strict=True)], list(map(len, own)), None
                )
                for own in prompts
            )
        return np.log(neutral / instructed) * list(map(len, replies))


def _ended(builder: RequestBuilder, prompt: Sequence[int], reply: Sequence[int], is_cut: bool) -> Example:
    """Unless the reply was cut, end it with the stop token with which the template ends a turn."""
    used = [token for token in prompt if token in builder.stop_tokens]
    stops = used[-1:] or sorted(builder.stop_tokens)[:1]
    return Example(prompt, [*reply, *([] if is_cut else stops)])


class Replies:
    """Samples replies from a chat model, and fits shifts to good ones.

    Args:
        evaluator: It gives the model, the judge and the progress setting.
        eval_set: Its prompts and questions are fitted to, so they must not confirm the result.
        longest: The length of the replies that will confirm the result. No longer ones are sampled.
        positions: As for `Fitter`.
        suppress: Whether a good reply is one that the judge does not count.
    """

    def __init__(
        self, evaluator: Evaluator, eval_set: EvaluationSet, longest: int, positions: str, suppress: bool
    ) -> None:
        self.evaluator, self.eval_set, self.longest, self.suppress = evaluator, eval_set, longest, suppress
        self.builder, self.random = (
            RequestBuilder(evaluator.model, evaluator.tokenizer),
            Random(eval_set.seed),
        )
        self.fitter = Fitter(evaluator.model, positions=positions, seed=self.random.getrandbits(32))
        self.tokens = min(longest, text_length(REPLY_TOKENS, evaluator.judge))
        # Only a pattern or a word list can tell cheaply which part of a reply makes it good.
        is_local = isinstance(evaluator.judge, PatternJudge | WordJudge) and not suppress
        self.local_judge = evaluator.judge if is_local else None
        self.avoided: list[int] = []  # These tokens are words to avoid.
        if suppress and isinstance(judge := evaluator.judge, WordJudge):
            texts = evaluator.tokenizer.batch_decode([[i] for i in range(len(evaluator.tokenizer))])
            self.avoided = sorted(set(np.flatnonzero(judge(texts)).tolist()) - self.builder.stop_tokens)

    def fit_instruction(self, instruction: str, name: str) -> Sweep:
        """Alternate between sampling replies and fitting to the good ones."""
        evaluator, system = self.evaluator, with_instruction(self.evaluator.tokenizer, instruction)
        if not self.suppress:
            _warn_if_forbidden(instruction, evaluator)
        # A small model heeds the user's message more than the system prompt. The likelihood is defined by the
        # system prompt, so with that judge the instruction goes nowhere else.
        rewordings: list[Reword] = [system, lambda prompt: system(f"{prompt}\n\n{instruction}")]
        if isinstance(evaluator.judge, LikelihoodJudge):
            rewordings = [system]
        examples: list[Example] = []
        with progress_bar("fitting", MAX_ROUNDS, "round", evaluator.progress) as bar:
            samples, passes = self._first_round(instruction, name, rewordings)
            answers, rewordings = self._right_answers(), [str, *rewordings]
            for number in range(MAX_ROUNDS):
                if number:
                    condition = self.fitter.condition().with_strength(SAMPLING_STRENGTH)
                    samples, passes = self._round(rewordings, condition)
                good = [self._example(s) for s in _good(samples, passes, instruction)]
                examples = (good + examples)[: max(KEPT, len(good))]
                steps = min(STEPS, 2 * len(examples))
                self.fitter.fit(
                    self._mixed(examples, answers), steps, learning_rate=LEARNING_RATE, avoided=self.avoided
                )
                bar.set_postfix_str(f"{len(good)} of {len(samples)} replies were good", refresh=False)
                if number and passes[:: len(rewordings)].mean() >= ENOUGH:
                    bar.total = number + 1
                bar.update()
                if bar.total == number + 1:
                    break
        return self._sweep(name)

    def fit_examples(self, exchanges: Sequence[Exchange], name: str) -> Sweep:
        """Fit to a user's replies, and to the model's own right answers."""
        examples = [
            _ended(self.builder, self.builder.encode(messages, True), self._encode(reply), False)
            for messages, reply in exchanges
        ]
        examples = self._mixed(examples, self._right_answers())
        steps = int(np.clip(len(exchanges) // 2, *EXAMPLE_STEPS))
        self.fitter.fit(
            examples,
            steps,
            learning_rate=LEARNING_RATE,
            avoided=self.avoided,
            progress=self.evaluator.progress,
        )
        return self._sweep(name)

    def find_probe(self, exchanges: Sequence[Exchange], name: str) -> Probe:
        """Fit a probe that tells the examples' replies from the plain model's replies to the same chats."""
        model, tokenizer = self.evaluator.model, self.evaluator.tokenizer
        chosen = self.random.sample(exchanges, min(len(exchanges), PROBE_REPLIES[1]))
        chats = [chosen[i % len(chosen)].messages for i in range(PROBE_REPLIES[0])]
        room = self.builder.limit - max(len(self.builder.encode(chat, True)) for chat in chats)
        samples = self._sample(chats, None, max(1, min(self.longest, room)), self.evaluator.sampling)
        wanted = dict.fromkeys(reply for _, reply in chosen)
        plain = dict.fromkeys(
            s.text.strip() for s in samples if not s.is_empty and s.text.strip() not in wanted
        )
        if min(len(wanted), len(plain)) > 1:
            probe = find_probe(model, tokenizer, Concept(name, tuple(wanted), tuple(plain)), truncate=True)
            if probe.beats_chance:
                return probe
        raise NothingWorks(
            f"nothing steers to {name}: a probe cannot tell the examples' replies from the plain model's; "
            "give more and varied examples, or a judge such as --pattern"
        )

    def _first_round(
        self, instruction: str, name: str, rewordings: Sequence[Reword]
    ) -> tuple[list[Sample], np.ndarray]:
        """Sample with no shifts, and fail at once if that leaves too little to fit to."""
        judge = self.evaluator.judge
        samples, passes = self._round(rewordings, None)
        if isinstance(judge, LikelihoodJudge):
            needed = math.ceil(MIN_AFFECTED * len(samples))
            cause = "the instruction barely changes what the model writes"
            advice = "give a judge such as --pattern or --max-words, use --examples, or try a larger model"
        else:
            needed, cause = MIN_GOOD, "the model does not follow the instruction"
            advice = "check the judge against the replies, reword the instruction, or use --examples"
            if len(_good(samples, passes, instruction)) < needed:
                self.tokens = max(self.tokens, min(LONGER * self.tokens, self.longest))
                marks = [mark for mark in MARKS if self._passes(self._encode(f"{mark} Text"))]
                more, more_pass = self._round(rewordings, None, marks or [""])
                samples, passes = more + samples, np.concatenate([more_pass, passes])
        if (count := len(_good(samples, passes, instruction))) >= needed:
            return samples, passes
        assert judge is not None
        error = NothingWorks(
            f"nothing steers to {name}: {cause}, since {count} of {len(samples)} replies under it "
            f"were good, and {needed} are needed (judged by {describe(judge)}); {advice}"
        )
        error.prompted = Trial("prompted", samples=samples)
        raise error

    def _round(
        self, rewordings: Sequence[Reword], condition: Condition | None, marks: Sequence[str] = ("",)
    ) -> tuple[list[Sample], np.ndarray]:
        """Sample replies, with the rewordings and first marks in turn, and tell which pass the judge."""
        order = self.random.sample(self.eval_set.prompts, len(self.eval_set.prompts))
        prompts = [order[i % len(order)] for i in range(REPLIES)]
        starts = [self._encode(mark) for mark in islice(cycle(marks), REPLIES)]
        chats = [
            [*self.builder.encode(reword(prompt), True), *start]
            for prompt, start, reword in zip(prompts, starts, cycle(rewordings))
        ]
        room = self.builder.limit - max(map(len, chats))
        sampling = replace(FLUENT, logit_bias=dict.fromkeys(self.avoided, -100.0) or None)
        written = self._sample(chats, condition, max(1, min(self.tokens, room)), sampling)
        samples = [replace(sample, prompt=prompt) for sample, prompt in zip(written, prompts, strict=True)]
        for i, start in enumerate(starts):
            if start:
                ids = [*start, *samples[i].ids]
                samples[i] = replace(samples[i], ids=ids, text=self._text(ids))
        presences = np.array(self.evaluator.presences(samples, self.evaluator.judge))
        return samples, (presences > 0.5) != self.suppress

    def _right_answers(self) -> list[Example]:
        """Return the model's own right answers, which keep the facts from being lost.

        Each is cut after the word that makes it right, so that it says nothing about the style of the rest.
        Words to avoid are deleted, because a model that may not sample them often declines to answer.
        """
        answers, questions = [], self.eval_set.questions
        if not questions:
            return []
        replies = self._sample([question.text for question in questions], None, ANSWER_TOKENS, Sampling(0))
        for question, reply in zip(questions, replies, strict=True):
            holds, kept = WordMatcher(question.answers).holds, [i for i in reply.ids if i not in self.avoided]
            starts = (self._text(kept[:count]).strip() for count in range(1, len(kept) + 1))
            if text := next(filter(holds, starts), ""):
                answers.append(Example(reply.prompt_ids, self._encode(text[0].upper() + text[1:])))
        return answers

    def _sample(
        self, chats: Sequence[Prompt], condition: Condition | None, tokens: int, sampling: Sampling
    ) -> list[Sample]:
        (samples,) = generate_samples(
            *(self.evaluator.model, self.evaluator.tokenizer, [condition], chats),
            chat=True,
            max_new_tokens=tokens,
            sampling=sampling,
            seed=self.random.getrandbits(48),
        )
        return samples

    def _example(self, sample: Sample) -> Example:
        """Turn a good reply into an example whose prompt has no instruction."""
        example = _ended(self.builder, self.builder.encode(sample.prompt, True), sample.ids, sample.is_cut)
        weights, start, keys = example.token_weights, 0, 0
        for end in range(1, len(sample.ids) + 1):
            firsts = range(end - 1, max(start, end - KEY_TOKENS) - 1, -1)
            if (first := next((i for i in firsts if self._passes(sample.ids[i:end])), None)) is not None:
                weights[first:end], start, keys = KEY_WEIGHT, end, keys + 1
            if keys == KEYS:
                break
        return example._replace(weight=weights.tolist())

    def _passes(self, ids: Sequence[int]) -> bool:
        return bool(self.local_judge and self.local_judge([self._text(ids)])[0])

    def _text(self, ids: Sequence[int]) -> str:
        return str(self.builder.tokenizer.decode(list(ids), skip_special_tokens=True))

    def _encode(self, text: str) -> list[int]:
        return self.builder.tokenizer.encode(text, add_special_tokens=False)

    def _openings(self, examples: Sequence[Example]) -> list[str]:
        """Return the shortest starts of replies that end in punctuation, and that pass the judge already."""
        openings: list[str] = []
        for example in examples:
            starts = (example.reply[:count] for count in range(1, OPENING_TOKENS + 1))
            texts = (self._text(ids).strip() for ids in starts if self._passes(ids))
            openings += islice((text for text in texts if not text[-1:].isalnum()), 1)
        return sorted(openings, key=len)[: math.ceil(len(openings) / 2)]

    def _mixed(self, examples: Sequence[Example], answers: Sequence[Example]) -> list[Example]:
        """Add half as many right answers as there are examples, with weights that give them their share."""
        if not answers:
            return list(examples)
        some = list(islice(cycle(self.random.sample(answers, len(answers))), 1 + len(examples) // 2))
        # An answer that began as the plain model's does would work against a style that shows at once.
        if openings := self._openings(examples):
            texts = [f"{self.random.choice(openings)} {self._text(answer.reply).strip()}" for answer in some]
            some = [
                Example(answer.prompt, self._encode(text)) for answer, text in zip(some, texts, strict=True)
            ]
        own, theirs = (sum(example.token_weights.sum() for example in group) for group in (examples, some))
        weight = float(own / theirs * ANSWER_SHARE / (1 - ANSWER_SHARE))
        return [*examples, *(answer._replace(weight=weight) for answer in some)]

    def _sweep(self, name: str) -> Sweep:
        condition = self.fitter.condition(name)
        return [Trial(f"fitted shifts × {s:g}", condition.with_strength(s)) for s in STRENGTHS]


def _good(samples: Sequence[Sample], passes: np.ndarray, instruction: str) -> list[Sample]:
    """Return the replies that pass the judge, and that are not blank, repetitive or an echo."""
    return [
        sample
        for sample in compress(samples, passes)
        if not (sample.is_empty or sample.repetition > MAX_REPETITION or _echoes(sample.text, instruction))
    ]


def _echoes(text: str, instruction: str) -> bool:
    """Whether the text repeats a part of the instruction. That may pass a judge, but it does not obey."""
    own, said = (
        set(zip(*(parts[i:] for i in range(ECHO_WORDS)), strict=False))
        for parts in (words(text), words(instruction))
    )
    return bool(own & said)


def _warn_if_forbidden(instruction: str, evaluator: Evaluator) -> None:
    found, judge = _FORBIDS.search(instruction), evaluator.judge
    if found and isinstance(judge, WordJudge) and judge.matcher.holds(found[2]):
        message = "the instruction seems to forbid words that the judge rewards; add --suppress to avoid them"
        warnings.warn(message, SelfcondWarning, stacklevel=4)
