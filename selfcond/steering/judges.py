"""Judges, which rate the presence of a concept in a text from 0 to 1."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from selfcond.concepts.words import WordMatcher
from selfcond.engine.base import Engine
from selfcond.errors import SelfcondError
from selfcond.experts.table import Experts
from selfcond.model.anatomy import Tokenizer
from selfcond.steering.detector.scoring import score

# A judge takes texts, none of which is blank, and returns the concept's presence in each.
Judge = Callable[[list[str]], Sequence[float] | np.ndarray]
TEXTS_AT_ONCE, CLASSIFIER_TOKENS = 32, 512


class WordJudge:
    """Gives 1 to a text that has any of the words, whole and in any case. A * at an end is a wildcard."""

    def __init__(self, words: Sequence[str]) -> None:
        self.matcher = WordMatcher(words)

    def __call__(self, texts: list[str]) -> np.ndarray:
        return np.array([self.matcher.holds(text) for text in texts], float)


class ClassifierJudge:
    """Gives 1 to a text that a classifier assigns to a label, and 0 to any other text.

    Args:
        name: The Hugging Face name or the folder of a sequence classifier with safetensors weights.
        label: One of the classifier's labels, in upper or lower case.

    Example:
        judge = ClassifierJudge("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "positive")
    """

    def __init__(self, name: str, label: str) -> None:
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
            raise SelfcondError(f"{name!r} is no trained classifier; give one with a classification head")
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


class ExpertJudge:
    """Rates a text with `selfcond.score`: 0 below a score of 0.25, 1 above 0.75, and linearly in between."""

    def __init__(self, model: torch.nn.Module, tokenizer: Tokenizer, experts: Experts) -> None:
        self.model, self.tokenizer, self.experts = model, tokenizer, experts
        self([])  # This refuses a table that cannot score texts.

    def __call__(self, texts: list[str], engine: Engine | None = None) -> np.ndarray:
        """Rate the texts. While an engine is open on the model, it must be passed here."""
        scores = score(
            engine or self.model, self.tokenizer, self.experts, texts, by_token=False, truncate=True
        )
        return (2 * np.nan_to_num(np.asarray(scores)) - 0.5).clip(0, 1)


def given_judge(words: Sequence[str] | None, judge: Judge | None) -> Judge | None:
    """Return the judge that the caller chose with either argument, if any."""
    if words is not None and judge is not None:
        raise SelfcondError("both words and a judge were given; give one")
    return judge if words is None else WordJudge(words)
