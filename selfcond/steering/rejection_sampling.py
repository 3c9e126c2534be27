"""The shifts that `steer` fits to a chat model: it samples replies, fits to the good ones, and repeats."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, cycle, islice
from random import Random
from typing import NamedTuple

import numpy as np

from selfcond.concepts import Concept
from selfcond.concepts.words import words
from selfcond.conditions.condition import Condition
from selfcond.generation.prompts import Prompt
from selfcond.generation.samples import Sample
from selfcond.io.printing import progress_bar
from selfcond.steering.detector.probe import Probe, find_probe
from selfcond.steering.evaluation_set import EvaluationSet
from selfcond.steering.examples import Exchange
from selfcond.steering.fitting import Example, Fitter
from selfcond.steering.instruction import EMPTY_ORDER, NEUTRAL, LikelihoodJudge, ended, with_instruction
from selfcond.steering.judges import BuiltInJudge, Judge, WordJudge, describe, text_length
from selfcond.steering.measures import Evaluator, Reword, Trial
from selfcond.steering.options import NothingWorks
from selfcond.steering.replies import Replies
from selfcond.steering.search import Sweep

REPLIES, REPLY_TOKENS = 40, 40  # A round samples so many replies, of this length unless the judge needs more.
MAX_ROUNDS = 7
ENOUGH = 0.9  # The rounds end when this share of the replies passes with no instruction in the prompt.
# A round samples its first and second replies under stronger shifts than were fitted, so the rounds advance.
SAMPLING_STRENGTHS = 1.2, 1.3
MIN_GOOD = 2  # With a judge, this many replies must pass it before any shift is fitted.
MIN_AFFECTED = 0.5  # With no judge, this share of the replies under the system prompt must count.
LONGER = 3  # If too few replies pass, the first round is repeated with replies this many times as long.
MAX_REPETITION = 0.1  # A reply with a larger share of repeated token pairs is not good.
ECHO_WORDS = 4  # Nor is a reply that has so many words of the instruction in a row.
KEPT_SHARE, MIN_KEPT = 0.75, 8  # A round keeps those of its good replies that suit the teacher best.
EXAMPLES = 24  # Earlier rounds fill a round's examples up to so many.
STEPS, BATCH, LEARNING_RATE = 8, 10, 0.03  # of a round
DECAY = 0.88  # Each round multiplies the learning rate by this.
ANSWERS, ANSWER_SHARE = 0.4, 0.5  # Right answers are this share of a batch, and this share of its loss.
EXAMPLE_STEPS = 40, 80  # A user's examples get a step for every two of them, within these bounds.
PROBE_REPLIES = 48, 200  # The probe is fitted to so many plain replies, and at most so many examples.
STRENGTHS = (0.75, 0.88, 1.0, 1.15, 1.3)


class Proposal(NamedTuple):
    """The prompt and the condition under which a reply is sampled."""

    reword: Reword
    condition: Condition | None = None


class RoundResult(NamedTuple):
    first: list[Sample]  # the first reply to each prompt
    passes: np.ndarray  # whether each of those passes the judge
    good: list[Sample]  # There is at most one for each prompt.


class ReplyFitter:
    """Fits shifts to a chat model's replies.

    Args:
        evaluator: It gives the model, the judge and the progress setting.
        eval_set: Its prompts and questions are fitted to, so they must not confirm the result.
        longest: The length of the replies that will confirm the result. A round asks for no longer ones.
        positions: As for `Fitter`.
        suppress: Whether a good reply is one that the judge does not count.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        eval_set: EvaluationSet,
        longest: int,
        positions: str,
        suppress: bool = False,
    ) -> None:
        self.evaluator, self.eval_set, self.longest = evaluator, eval_set, longest
        self.random = Random(eval_set.seed)
        self.fitter = Fitter(evaluator.model, positions=positions, seed=self.random.getrandbits(32))
        self.replies = Replies(evaluator, suppress, self.random)
        self.tokens = min(longest, text_length(REPLY_TOKENS, evaluator.judge))
        self._prompts = cycle(self.random.sample(eval_set.prompts, len(eval_set.prompts)))
        self._marks: Sequence[str] = ()

    def fit_instruction(self, instruction: str, name: str) -> Sweep:
        """Fit to replies that the model writes under an instruction."""
        system = with_instruction(self.evaluator.tokenizer, instruction)

        def repeated(prompt: str) -> Prompt:
            """A small model heeds the user's message more than the system prompt."""
            return system(f"{prompt}\n\n{instruction}")

        # The likelihood is defined by the system prompt, so that judge gets no other help.
        second = system if isinstance(self.evaluator.judge, LikelihoodJudge) else repeated
        return self._fit_rounds(name, instruction, system, Proposal(system), Proposal(second))

    def fit_concept(self, name: str, weak: Condition, strong: Condition, ask: Reword | None) -> Sweep:
        """Fit to replies that the model writes under a strong condition, or under a weak one when asked."""
        neutral, judge = with_instruction(self.evaluator.tokenizer, NEUTRAL), self.evaluator.judge
        wanted = " ".join(judge.words) if isinstance(judge, WordJudge) else ""
        return self._fit_rounds(name, wanted, neutral, Proposal(str, strong), Proposal(ask or str, weak))

    def _fit_rounds(
        self, name: str, instruction: str, teacher: Reword, first: Proposal, second: Proposal
    ) -> Sweep:
        for reword in teacher, second.reword:
            self.evaluator.check(replace(self.eval_set, max_new_tokens=self.tokens), reword)
        examples: list[Example] = []
        with progress_bar("fitting", MAX_ROUNDS, "round", self.evaluator.progress) as bar:
            found = self._first_round(name, instruction, first, second)
            answers = self.replies.right_answers(self.eval_set.facts or self.eval_set.questions)
            for number in range(MAX_ROUNDS):
                if number:
                    fitted, helped = map(self.fitter.condition().with_strength, SAMPLING_STRENGTHS)
                    found = self._round(instruction, Proposal(str, fitted), Proposal(second.reword, helped))
                new = self.replies.examples(found.good, teacher)
                new = new[: max(MIN_KEPT, math.ceil(KEPT_SHARE * len(new)))]
                examples = (new + examples)[: max(EXAMPLES, len(new))]
                self._fit(examples, answers, min(STEPS, 2 * len(examples)), LEARNING_RATE * DECAY**number)
                bar.set_postfix_str(
                    f"{found.passes.sum()} of {REPLIES} first tries passed the judge", refresh=False
                )
                if number and found.passes.mean() >= ENOUGH:
                    bar.total = number + 1
                bar.update()
                if bar.total == number + 1:
                    break
        return self._sweep(name)

    def _round(self, instruction: str, first: Proposal, second: Proposal) -> RoundResult:
        """Sample a reply to each prompt, and a second one, with more help, where the first is not good.

        Without the second, the shifts would learn only from the prompts on which they work already.
        """
        replies, prompts = self.replies, list(islice(self._prompts, REPLIES))
        samples = replies.write(prompts, *first, self.tokens)
        passes, echoes = replies.passes(samples), _echoes(instruction, self.evaluator.judge)
        is_good = passes & [_is_sound(sample, echoes) for sample in samples]
        again = replies.retry(
            list(compress(samples, ~is_good)), *second, self.tokens, self._marks, instruction
        )
        more = [sample for sample in compress(again, replies.passes(again)) if _is_sound(sample, echoes)]
        return RoundResult(samples, passes, [*compress(samples, is_good), *more])

    def _first_round(self, name: str, instruction: str, first: Proposal, second: Proposal) -> RoundResult:
        """Sample with no fitted shifts, and fail at once if that leaves too little to fit to."""
        judge, self._marks = self.evaluator.judge, self.replies.marks()
        assert judge is not None
        found, tried = self._round(instruction, first, second), REPLIES
        if isinstance(judge, LikelihoodJudge):
            affected = list(compress(found.first, found.passes))
            count = int(judge.rate(affected, None, EMPTY_ORDER).sum()) if affected else 0
            needed = math.ceil(MIN_AFFECTED * REPLIES)
            cause = "the instruction barely changes what the model writes"
            advice = "give a judge such as --words, --pattern or --max-words, which can still teach it"
        else:
            if len(found.good) < MIN_GOOD:
                self.tokens = max(self.tokens, min(LONGER * self.tokens, self.longest))
                longer = self._round(instruction, first, second)
                found, tried = longer._replace(good=found.good + longer.good), 2 * REPLIES
            count, needed, cause = len(found.good), MIN_GOOD, "the model does not follow the instruction"
            advice = "check the judge against the replies, reword the instruction, or use --examples"
        if count >= needed and found.good:
            return found
        error = NothingWorks(
            f"no condition was found for {name}: {cause}, since its replies to {count} of {tried} prompts "
            f"were usable, and {needed} are needed (they were judged by {describe(judge)}); {advice}"
        )
        error.prompted = Trial("prompted", samples=found.first)
        raise error

    def fit_examples(self, exchanges: Sequence[Exchange], name: str) -> Sweep:
        """Fit to a user's replies, and to the model's own right answers."""
        builder, examples = self.replies.builder, []
        for messages, reply in exchanges:
            prompt = builder.encode(messages, True)
            examples.append(Example(prompt, ended(builder, prompt, self.replies.encode(reply), False)))
        answers = self.replies.right_answers(self.eval_set.facts or self.eval_set.questions)
        steps = int(np.clip(len(exchanges) // 2, *EXAMPLE_STEPS))
        self._fit(examples, answers, steps, LEARNING_RATE, self.evaluator.progress)
        return self._sweep(name)

    def find_probe(self, exchanges: Sequence[Exchange], name: str) -> Probe:
        """Fit a probe that tells the examples' replies from the plain model's replies to the same chats."""
        model, tokenizer = self.evaluator.model, self.evaluator.tokenizer
        chosen = self.random.sample(exchanges, min(len(exchanges), PROBE_REPLIES[1]))
        chats = [chosen[i % len(chosen)].messages for i in range(PROBE_REPLIES[0])]
        samples = self.replies.sample(chats, None, self.longest, self.evaluator.sampling)
        wanted = dict.fromkeys(reply for _, reply in chosen)
        plain = dict.fromkeys(
            s.text.strip() for s in samples if not s.is_empty and s.text.strip() not in wanted
        )
        if min(len(wanted), len(plain)) > 1:
            probe = find_probe(model, tokenizer, Concept(name, tuple(wanted), tuple(plain)), truncate=True)
            if probe.beats_chance:
                return probe
        raise NothingWorks(
            f"no condition was found for the {name}: a probe cannot tell their replies from the plain "
            "model's; give more and varied examples, or a judge such as --pattern"
        )

    def _fit(
        self,
        examples: Sequence[Example],
        answers: Sequence[tuple[str, str]],
        steps: int,
        learning_rate: float,
        progress: bool | None = False,
    ) -> None:
        """Fit to the examples and to right answers, which keep the facts from being lost."""
        mixed = list(examples)
        if answers:
            # The steps use each item once, so the examples are repeated to fill their share of them.
            mixed = list(islice(cycle(examples), max(len(examples), round(steps * BATCH * (1 - ANSWERS)))))
            count = round(len(mixed) * ANSWERS / (1 - ANSWERS))
            some = [
                # An answer that began as the plain model's does would work against a list or a heading.
                self.replies.answer_example(
                    question, f"{self.random.choice(self._marks or [''])} {text}".strip()
                )
                for question, text in islice(cycle(self.random.sample(answers, len(answers))), count)
            ]
            own, theirs = (sum(example.token_weights.sum() for example in group) for group in (mixed, some))
            weight = own / theirs * ANSWER_SHARE / (1 - ANSWER_SHARE)
            mixed += [answer._replace(weight=(weight * answer.token_weights).tolist()) for answer in some]
        self.fitter.fit(
            mixed,
            steps,
            learning_rate=learning_rate,
            batch_size=BATCH,
            avoided=self.replies.avoided,
            progress=progress,
        )

    def _sweep(self, name: str) -> Sweep:
        condition = self.fitter.condition(name)
        return [Trial(self.fitter.label(s), condition.with_strength(s)) for s in STRENGTHS]


def _echoes(instruction: str, judge: Judge | None) -> set[tuple[str, ...]]:
    """Return the instruction's phrases that a good reply lacks. Quotes and the judge's phrases are wanted."""
    wanted = str(judge.options) if isinstance(judge, BuiltInJudge) else ""
    return set().union(*map(_phrases, re.split(r'["“].*?["”]', instruction))) - _phrases(wanted)


def _phrases(text: str) -> set[tuple[str, ...]]:
    parts = words(text)
    return set(zip(*(parts[i:] for i in range(ECHO_WORDS)), strict=False))


def _is_sound(sample: Sample, echoes: set[tuple[str, ...]]) -> bool:
    """Whether a reply is not blank or repetitive, and does not just repeat a part of the instruction."""
    return not (sample.is_empty or sample.repetition > MAX_REPETITION or echoes & _phrases(sample.text))
