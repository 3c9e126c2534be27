"""Judges, which rate the presence of a concept in a text from 0 to 1."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from selfcond.concepts.words import WordMatcher
from selfcond.engine.base import Engine
from selfcond.errors import SelfcondError
from selfcond.generation.samples import Sample
from selfcond.io.reading import as_list, excerpt
from selfcond.model.anatomy import Tokenizer
from selfcond.steering.detector.probe import Detector, Probe
from selfcond.steering.detector.scoring import score
from selfcond.steering.options import check_judge_options

# A judge takes texts, none of which is blank, and returns the concept's presence in each.
Judge = Callable[[list[str]], Sequence[float] | np.ndarray]
TEXTS_AT_ONCE, CLASSIFIER_TOKENS = 32, 512
SHOWN_WORDS = 6  # in the description of a list of words
TOKENS_PER_WORD = 2  # Few texts need more, so a text of this length can show that it has too many words.


class BuiltInJudge:
    """A judge that describes itself, and that can work while an engine is open on the model."""

    description: str  # It completes the sentence "The texts were judged by ...".
    is_exact = False  # An exact judge defines the goal, so no other judge can take its place in a search.
    min_tokens = 0  # It cannot judge texts whose limit on new tokens is lower.

    def __call__(self, texts: list[str]) -> np.ndarray:
        raise NotImplementedError

    def rate(self, samples: Sequence[Sample], engine: Engine | None) -> np.ndarray:
        """Rate generated texts. A judge that needs the model must use the engine, if one is open."""
        return self([sample.text for sample in samples])

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `given_judge` that make this judge again, if there are any."""
        return {}


class _ExactJudge(BuiltInJudge):
    """It checks the form of what the user is shown, so it does not read a model's reasoning."""

    is_exact = True

    def rate(self, samples: Sequence[Sample], engine: Engine | None) -> np.ndarray:
        answers = [sample.text if sample.answer is None else sample.answer for sample in samples]
        return self(answers) * [bool(answer.strip()) for answer in answers]


class PatternJudge(_ExactJudge):
    """Gives 1 to a text in which `re.search` finds the pattern. Space around the text is ignored."""

    def __init__(self, pattern: str) -> None:
        self.pattern, self.description = re.compile(pattern), f"the pattern {pattern}"

    def __call__(self, texts: list[str]) -> np.ndarray:
        return np.array([bool(self.pattern.search(text.strip())) for text in texts], float)

    @property
    def options(self) -> dict[str, Any]:
        return {"pattern": self.pattern.pattern}


class LengthJudge(_ExactJudge):
    """Gives 1 to a text of at most `max_words` words that the model ended itself. Spaces separate words."""

    def __init__(self, max_words: int) -> None:
        self.max_words, self.min_tokens = int(max_words), TOKENS_PER_WORD * (int(max_words) + 1)
        self.description = f"their length, which must be at most {max_words} words without being cut off"

    def __call__(self, texts: list[str]) -> np.ndarray:
        return np.array([len(text.split()) <= self.max_words for text in texts], float)

    def rate(self, samples: Sequence[Sample], engine: Engine | None) -> np.ndarray:
        return super().rate(samples, engine) * [not sample.is_cut for sample in samples]

    @property
    def options(self) -> dict[str, Any]:
        return {"max_words": self.max_words}


class WordJudge(BuiltInJudge):
    """Gives 1 to a text that has any of the words, whole and in any case. A * at an end is a wildcard."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words: list[str] = as_list(words, "words", ordered=False)
        self.matcher = WordMatcher(self.words)
        self.description = f"the words {', '.join(self.words[:SHOWN_WORDS])}"
        if len(self.words) > SHOWN_WORDS:
            self.description += f" and {len(self.words) - SHOWN_WORDS} more"

    @property
    def options(self) -> dict[str, Any]:
        return {"words": self.words}

    def __call__(self, texts: list[str]) -> np.ndarray:
        return np.array([self.matcher.holds(text) for text in texts], float)


class ClassifierJudge(BuiltInJudge):
    """Gives 1 to a text that a classifier assigns to a label, and 0 to any other text.

    Args:
        name: The Hugging Face name or the folder of a sequence classifier with safetensors weights.
        label: One of the classifier's labels, in upper or lower case.

    Example:
        judge = ClassifierJudge("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "positive")
    """

    def __init__(self, name: str, label: str) -> None:
        self.description = f"the label {label} of the classifier {name}"
        name = os.path.expanduser(name)
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(name)
            loaded: Any = AutoModelForSequenceClassification.from_pretrained(
                name, use_safetensors=True, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise SelfcondError(f"cannot load the classifier {name!r}; check its name ({cause})") from error
        self.model, info = loaded
        if info["missing_keys"]:  # transformers would fill them with random numbers
            raise SelfcondError(f"{name!r} is not a trained classifier; give one with a classification head")
        labels = {str(own).casefold(): int(i) for i, own in self.model.config.id2label.items()}
        if label.casefold() not in labels:
            raise SelfcondError(f"{name!r} has no label {label!r}; use one of {', '.join(labels)}")
        self.label = labels[label.casefold()]

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> np.ndarray:
        has_label, size = [], TEXTS_AT_ONCE if self.tokenizer.pad_token else 1
        longest = min(self.tokenizer.model_max_length, CLASSIFIER_TOKENS)
        for first in range(0, len(texts), size):
            part = texts[first : first + size]
            batch = self.tokenizer(
                part, padding=size > 1, truncation=True, max_length=longest, return_tensors="pt"
            )
            logits = self.model(**batch).logits
            is_multi_label = (
                self.model.config.problem_type == "multi_label_classification" or logits.shape[1] == 1
            )
            has_label += (
                logits[:, self.label] > 0 if is_multi_label else logits.argmax(1) == self.label
            ).tolist()
        return np.array(has_label, float)


class DetectorJudge(BuiltInJudge):
    """Rates a text with `selfcond.score`: 0 below a score of 0.25, 1 above 0.75, and linearly in between."""

    def __init__(
        self, model: torch.nn.Module, tokenizer: Tokenizer, detector: Detector, description: str = ""
    ) -> None:
        self.model, self.tokenizer, self.detector = model, tokenizer, detector
        kind = "linear probe" if isinstance(detector, Probe) else "experts"
        self.description = description or f"the concept's {kind}"
        self([])  # This refuses a table that cannot score texts.

    def __call__(self, texts: list[str], engine: Engine | None = None) -> np.ndarray:
        """Rate the texts. While an engine is open on the model, it must be passed here."""
        scores = score(
            engine or self.model, self.tokenizer, self.detector, texts, by_token=False, truncate=True
        )
        return (2 * np.nan_to_num(np.asarray(scores)) - 0.5).clip(0, 1)

    def rate(self, samples: Sequence[Sample], engine: Engine | None) -> np.ndarray:
        return self([sample.text for sample in samples], engine)


def given_judge(
    words: Sequence[str] | None = None,
    judge: Judge | None = None,
    pattern: str | None = None,
    max_words: int | None = None,
) -> Judge | None:
    """Return the judge that the caller chose with one of these arguments, if any."""
    check_judge_options(words, judge, pattern, max_words)
    if not (judge is None or callable(judge)):
        raise SelfcondError(
            f"the judge is {excerpt(judge)}; give a function of a list of texts, such as a ClassifierJudge"
        )
    if pattern is not None:
        return PatternJudge(pattern)
    if max_words is not None:
        return LengthJudge(max_words)
    return judge if words is None else WordJudge(words)


def describe(judge: Judge) -> str:
    return judge.description if isinstance(judge, BuiltInJudge) else "the caller's own function"


def text_length(default: int, judge: Judge | None) -> int:
    """Return the default number of new tokens, or more if the judge needs more."""
    return max(default, judge.min_tokens) if isinstance(judge, BuiltInJudge) else default
