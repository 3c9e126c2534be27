"""Sampling a chat model's replies, and turning the good ones into examples that shifts are fitted to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, cycle, islice
from random import Random

import numpy as np
import torch

from selfcond.concepts.words import WordMatcher, words
from selfcond.conditions.condition import Condition
from selfcond.generation.prompts import Prompt
from selfcond.generation.requests import RequestBuilder
from selfcond.generation.samples import Sample, generate_samples
from selfcond.sampling import Sampling
from selfcond.steering.evaluation_set import Question
from selfcond.steering.fitting import Example, Targets, teacher_targets
from selfcond.steering.instruction import NEUTRAL, ended, with_instruction
from selfcond.steering.judges import PatternJudge, WordJudge
from selfcond.steering.measures import ANSWER_TOKENS, Evaluator, Reword

FLUENT = Sampling(temperature=0.9, top_k=20, frequency_penalty=0.3)  # for the replies that are fitted to
# A reply may be begun with any of these marks that a pattern asks for, such as that of a list.
MARKS = ("-", "*", "•", "1.", "1)", "#", "##", "**", ">", '"', "{", "[", "|", "```")
WORD_BIAS = 5.5  # This is added to the logit of a word that both the instruction and the judge ask for.
MATCH_TOKENS = 4  # A match is a run of at most so many tokens that passes a pattern or a word list.
MATCHES = 2  # Only a reply's first matches are taught. Teaching more would teach repetition.
FIRST_TOKENS = 3  # These set the course of a reply.
KEY_WEIGHT = 2.0  # A match counts so many times in the loss, and so do the first tokens.
# Each target is partly the sampled token, and otherwise the teacher's distribution. A fit to sampled tokens
# alone feeds on its own faults from round to round, until the replies repeat the judge's words.
BEFORE_MATCH, AFTER_MATCH, WITHOUT_MATCH = 0.4, 0.1, 0.9  # the share of the sampled token
ANSWER_END, ANSWER_WEIGHT = 2, 3.0  # The last tokens of an answer hold the fact, and count so many times.


class Replies:
    """Samples and judges the replies of a chat model.

    Args:
        evaluator: It gives the model and the judge.
        suppress: Whether a good reply is one that the judge does not count.
        random: It gives the seeds.
    """

    def __init__(self, evaluator: Evaluator, suppress: bool, random: Random) -> None:
        self.evaluator, self.suppress, self.random = evaluator, suppress, random
        self.builder, judge = RequestBuilder(evaluator.model, evaluator.tokenizer), evaluator.judge
        # The matcher tells which part of a reply makes it good. Only a pattern or a word list can do that.
        self._matcher = judge if isinstance(judge, PatternJudge | WordJudge) and not suppress else None
        self.avoided: list[int] = []  # These tokens are words to avoid.
        if suppress and isinstance(judge, WordJudge):
            texts = evaluator.tokenizer.batch_decode([[i] for i in range(len(evaluator.tokenizer))])
            self.avoided = sorted(set(np.flatnonzero(judge(texts)).tolist()) - self.builder.stop_tokens)

    def marks(self) -> list[str]:
        """Return the marks with which a line, or each of several lines, passes the judge."""
        lists = {mark: "\n".join(f"{mark.replace('1', n)} Text" for n in "123") for mark in MARKS}
        if self._matches("Text") or self._matches("\n".join(["Text Text"] * 3)):  # No mark is needed.
            return []
        return [mark for mark, text in lists.items() if self._matches(text)]

    def biases(self, instruction: str) -> dict[int, float]:
        """Return logit biases against the words to avoid, and for the instruction's words that pass."""
        forms = (own for w in words(instruction) for own in (f" {w.lower()}", f" {w.title()}", w.title()))
        wanted = [ids[0] for form in forms if self._is_match(form) and len(ids := self.encode(form)) == 1]
        return dict.fromkeys(wanted, WORD_BIAS) | dict.fromkeys(self.avoided, -100.0)

    def retry(
        self,
        failed: Sequence[Sample],
        reword: Reword,
        condition: Condition | None,
        tokens: int,
        marks: Sequence[str],
        instruction: str,
    ) -> list[Sample]:
        """Sample a second reply, with more help, in place of each that failed.

        A reply begins with one of the marks, if there are any. Otherwise, if the judge wants a word, most
        replies keep their first sentence. The shifts then learn to answer first, which spares the facts.
        """
        prompts, biases = [sample.prompt for sample in failed], self.biases(instruction)
        starts: list[Sequence[int]] = list(map(self.encode, islice(cycle(marks or [""]), len(failed))))
        if isinstance(self._matcher, WordJudge) and not marks:
            starts = [s.ids[: self._first_sentence(s.ids)] if i % 3 else [] for i, s in enumerate(failed)]
        if self.suppress or not biases:
            return self.write(prompts, reword, condition, tokens, starts, biases)
        # A word is favoured only until it has come. After that, the bias would make the reply repeat it.
        begun = self.write(prompts, reword, condition, tokens // 2 + 1, starts, biases)
        matches = [next(self._find_matches(sample.ids), None) for sample in begun]
        starts = [sample.ids[: match.stop] for sample, match in zip(begun, matches, strict=True) if match]
        return self.write(list(compress(prompts, matches)), reword, condition, tokens // 2 + 1, starts)

    def _first_sentence(self, ids: Sequence[int]) -> int:
        """Count the tokens before the first full stop, or none if there is none or the judge passes them."""
        count = next((i for i, token in enumerate(ids) if self._text([token]).strip() == "."), 0)
        return 0 if self._matches(self._text(ids[:count])) else count

    def write(
        self,
        prompts: Sequence[str],
        reword: Reword,
        condition: Condition | None,
        tokens: int,
        starts: Sequence[Sequence[int]] = (),
        biases: Mapping[int, float] | None = None,
    ) -> list[Sample]:
        """Sample a reply to each prompt. A reply begins with its start, if there are any."""
        starts = starts or [[] for _ in prompts]
        chats = [[*self.builder.encode(reword(p), True), *s] for p, s in zip(prompts, starts, strict=True)]
        written = self.sample(chats, condition, tokens, replace(FLUENT, logit_bias=biases or None))
        return list(map(self._joined, prompts, starts, written))

    def _joined(self, prompt: str, start: Sequence[int], rest: Sample) -> Sample:
        if not start:
            return replace(rest, prompt=prompt)
        ids = [*start, *rest.ids]
        return Sample(prompt, self._text(ids), rest.prompt_ids, ids, rest.is_cut)

    def sample(
        self, chats: Sequence[Prompt], condition: Condition | None, tokens: int, sampling: Sampling
    ) -> list[Sample]:
        """Sample replies of `tokens` new tokens, or of as many as the context length allows."""
        if not chats:
            return []
        room = self.builder.limit - max(len(self.builder.encode(chat, True)) for chat in chats)
        (samples,) = generate_samples(
            *(self.evaluator.model, self.evaluator.tokenizer, [condition], chats),
            chat=True,
            max_new_tokens=max(1, min(tokens, room)),
            sampling=sampling,
            seed=self.random.getrandbits(48),
        )
        return samples

    def passes(self, samples: list[Sample]) -> np.ndarray:
        return (np.array(self.evaluator.presences(samples, self.evaluator.judge)) > 0.5) != self.suppress

    def examples(self, samples: Sequence[Sample], teacher: Reword) -> list[Example]:
        """Turn good replies into examples with no instruction. Those that suit the teacher come first.

        The teacher is the plain model, with its prompts reworded by `teacher`.
        """
        replies = [ended(self.builder, s.prompt_ids, s.ids, s.is_cut) for s in samples]
        prompts = [self.builder.encode(teacher(sample.prompt), True) for sample in samples]
        taught = [Example(p, r[: self.builder.limit - len(p)]) for p, r in zip(prompts, replies, strict=True)]
        targets = teacher_targets(self.evaluator.model, taught, self.avoided)
        examples = list(map(self._example, samples, [own.reply for own in taught], targets))
        # A token that the teacher would not write is often a judge's word in a place where it does not fit.
        odd = [
            int((own.ids != torch.tensor(example.reply)[:, None]).all(1).sum())
            for own, example in zip(targets, examples, strict=True)
        ]
        return [examples[i] for i in np.argsort(odd, kind="stable")]

    def _example(self, sample: Sample, reply: Sequence[int], teacher: Targets) -> Example:
        stops = torch.tensor(sorted(self.builder.stop_tokens), dtype=torch.long)
        matches = list(islice(self._find_matches(reply), MATCHES))
        is_key = torch.zeros(len(reply), dtype=torch.bool)
        sampled = torch.full((len(reply),), AFTER_MATCH if matches or self.avoided else WITHOUT_MATCH)
        shares = teacher.shares
        if matches:
            # The teacher may want to stop before the first match, where the reply would not pass.
            first = matches[0].start
            is_early_stop = torch.isin(teacher.ids, stops) & (torch.arange(len(reply)) < first)[:, None]
            is_key, shares = is_early_stop[:, 0].clone(), shares * ~is_early_stop
            sampled[:first] = BEFORE_MATCH
        elif not (sample.is_cut or self.suppress):
            is_key[-1] = True  # The end of the reply may be what the judge liked.
        for match in matches:
            is_key[match] = True
        sampled[is_key] = 1
        weights = torch.where(is_key, KEY_WEIGHT, 1.0)
        weights[:FIRST_TOKENS] *= KEY_WEIGHT
        others = torch.nn.functional.normalize(shares[:, :-1], p=1) * (1 - sampled[:, None])
        targets = Targets(
            torch.column_stack([torch.tensor(reply), teacher.ids[:, :-1]]),
            torch.column_stack([sampled, others]),
        )
        return Example(self.builder.encode(sample.prompt, True), reply, weights.tolist(), targets)

    def _find_matches(self, ids: Sequence[int]) -> Iterator[slice]:
        """Yield the shortest runs of tokens that make a reply pass, from left to right."""
        start = 0
        for end in range(1, len(ids) + 1 if self._matcher else 0):
            for first in range(end - 1, max(start, end - MATCH_TOKENS) - 1, -1):
                if self._is_match(self._text(ids[first:end])):
                    yield slice(first, end)
                    start = end
                    break

    def right_answers(self, questions: Sequence[Question]) -> list[tuple[str, str]]:
        """Return the questions that the model answers correctly, each with its answer.

        An answer is cut after the word that makes it right, so that it says nothing about the style of the
        rest. Words to avoid are deleted, because a model that may not sample them often declines to answer.
        """
        # A small model answers more directly under a short system prompt than under its template's own.
        neutral, answers = with_instruction(self.evaluator.tokenizer, NEUTRAL), []
        replies = self.sample([neutral(q.text) for q in questions], None, ANSWER_TOKENS, Sampling(0))
        for question, reply in zip(questions, replies, strict=True):
            holds, kept = WordMatcher(question.answers).holds, [i for i in reply.ids if i not in self.avoided]
            starts = (self._text(kept[:count]).strip() for count in range(1, len(kept) + 1))
            if text := next(filter(holds, starts), ""):
                answers.append((question.text, text[0].upper() + text[1:]))
        return answers

    def answer_example(self, question: str, answer: str) -> Example:
        reply = self.encode(answer)
        weights = np.ones(len(reply))
        weights[-ANSWER_END:] = ANSWER_WEIGHT
        return Example(self.builder.encode(question, True), reply, (weights / weights.mean()).tolist())

    def encode(self, text: str) -> list[int]:
        return self.builder.tokenizer.encode(text, add_special_tokens=False)

    def _text(self, ids: Sequence[int]) -> str:
        return str(self.builder.tokenizer.decode(list(ids), skip_special_tokens=True))

    def _is_match(self, text: str) -> bool:
        """Whether the text passes alone and amid other text. A pattern for a whole reply has no matches."""
        return self._matches(text) and self._matches(f"Text\n{text} Text")

    def _matches(self, text: str) -> bool:
        return bool(self._matcher and self._matcher([text])[0])
