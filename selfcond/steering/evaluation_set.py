"""The prompts, questions and texts on which conditions are measured. It needs no torch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import cycle, islice
from typing import NamedTuple

from selfcond.concepts import Concept
from selfcond.concepts.bundled import load_bundled
from selfcond.concepts.words import WordMatcher
from selfcond.errors import SelfcondError
from selfcond.io.reading import as_list, excerpt, split_commas

OPENINGS = (
    "Once upon a time",
    "Yesterday morning, my neighbour",
    "The first thing I noticed was",
    "According to a new report,",
    "When she opened the door,",
    "I have been thinking about",
    "Last year, the",
    "He told me that",
    "The article describes",
    "In the end, it was",
    "On Saturday we",
    "People often ask me about",
    "The story begins with",
    "Here is what happened:",
    "Over the past few weeks,",
    "My opinion of it is that",
)

MESSAGES = (
    "Tell me a short story.",
    "What should I do this weekend?",
    "Describe a typical day.",
    "Give me an idea for a blog post.",
    "Tell me an interesting fact.",
    "Write a message to a friend.",
    "What is worth learning about?",
    "Make up a news report.",
    "Describe a place that people visit.",
    "Suggest a topic for a conversation.",
    "Write a short review of something.",
    "Tell me about a well-known person.",
    "How could I spend a free afternoon?",
    "Write the first lines of a diary entry.",
    "Describe a photograph.",
    "Give me some advice.",
)


MAX_TEXTS = 100_000  # in one run
FRESH_SEEDS = 1 << 32  # This offset keeps the confirmation's seeds apart from the search's.
PROMPT_WORDS = 24  # in a prompt that is made from a concept's sentences


class Question(NamedTuple):
    text: str
    answers: tuple[str, ...]  # A correct reply contains one of these words.


@dataclass(frozen=True)
class EvaluationSet:
    prompts: Sequence[str]  # One text is sampled for each prompt, with seed + its index.
    questions: Sequence[Question] = ()
    ordinary: Sequence[str] = ()  # These sentences lack the concept, and are scored under the condition.
    seed: int = 0
    max_new_tokens: int | None = None  # If set, this replaces the evaluator's length.
    is_fresh: bool = False  # A fresh set confirms the winner of a search.
    facts: Sequence[Question] = ()  # If there are any, a fit learns these in place of the `questions`.

    def halves(self) -> tuple["EvaluationSet", "EvaluationSet"]:
        """Split into a set to search on and a fresh set to confirm on. A single prompt serves both."""
        # A repeated prompt or question would otherwise land in both halves.
        distinct, questions = list(dict.fromkeys(self.prompts)), list(dict.fromkeys(self.questions))
        first, second = (
            replace(self, prompts=distinct[i::2], questions=questions[i::2], ordinary=self.ordinary[i::2])
            for i in range(2)
        )
        prompts = second.prompts or first.prompts
        return first, replace(second, prompts=prompts, seed=self.seed + FRESH_SEEDS, is_fresh=True)

    def of_size(self, texts: int, is_greedy: bool) -> "EvaluationSet":
        """Repeat the prompts in turn to make `texts` of them. Greedy decoding uses each at most once."""
        count = min(texts, len(self.prompts)) if is_greedy else texts
        return replace(self, prompts=list(islice(cycle(self.prompts), count)))


def make_evaluation_set(
    prompts: str | Iterable[str] | None,
    questions: Iterable[str] | None,
    chat: bool,
    seed: int,
    ordinary: bool,
    suppressed: Concept | None = None,
) -> EvaluationSet:
    """Make a set from the given prompts and questions, or else from the bundled ones.

    If a concept is to be `suppressed`, the default prompts are made from its sentences. `ordinary` adds the
    bundled sentences that lack any concept.
    """
    if prompts is None:
        prompts = _prompts_from(suppressed) if suppressed else _bundled_prompts(chat)
    prompts = as_list(prompts, "prompts", ordered=False)
    if not prompts:
        raise SelfcondError(
            "there are no prompts; give at least one, or leave the option out to use the default prompts"
        )
    facts = list(map(_question, _bundled("facts"))) if chat and questions is None else []
    if questions is None:
        questions = _bundled("questions") if chat else []
    asked = list(map(_question, as_list(questions, "questions", ordered=False)))
    return EvaluationSet(prompts, asked, ordinary_sentences() if ordinary else (), seed, facts=facts)


def _bundled_prompts(chat: bool) -> list[str]:
    """Return the 96 default openings or the 192 default messages, all of which are model-written."""
    if not chat:
        return [*OPENINGS, *_bundled("openings")]
    # A condition that works on open requests may do nothing when the user asks for an explanation.
    return _in_pairs([*MESSAGES, *_bundled("messages")], _bundled("requests"))


def check_count(texts: int) -> None:
    if texts > MAX_TEXTS:
        raise SelfcondError(
            f"that makes {texts:,} texts, past the limit of {MAX_TEXTS:,}; ask for fewer texts"
        )


def _bundled(name: str) -> list[str]:
    text = files(__package__).joinpath("bundled", f"{name}.txt").read_text(encoding="utf-8")
    return [line for line in text.splitlines() if not line.startswith("#")]


def ordinary_sentences() -> list[str]:
    """Return model-written passages and everyday sentences, which have no particular concept."""
    return _in_pairs(_bundled("ordinary"), load_bundled("football").negatives)


def _in_pairs(some: Sequence[str], others: Sequence[str]) -> list[str]:
    """Alternate pairs from two lists, so that each half of a set has both kinds."""
    return [text for i in range(0, len(some), 2) for text in (*some[i : i + 2], *others[i : i + 2])]


def _question(line: object) -> Question:
    text, _, answers = line.rpartition("|") if isinstance(line, str) else ("", "", "")
    if not text.strip() or not split_commas(answers):
        raise SelfcondError(
            f"{excerpt(line)} is not a question with its answer; write one as `Where is Rome? | Italy, "
            "Europe`"
        )
    WordMatcher(split_commas(answers))  # This refuses a blank word.
    return Question(text.strip(), tuple(split_commas(answers)))


def _prompts_from(concept: Concept) -> list[str]:
    """Make prompts that lead to the concept: each is a positive sentence and the start of the next one."""
    sentences = [sentence[:1000].split() for sentence in concept.positives]
    pairs = zip(sentences, sentences[1:] + sentences[:1], strict=True)
    return [" ".join((one + other[: len(other) // 3])[-PROMPT_WORDS:])[-300:] for one, other in pairs]
