"""How much of a concept a text holds, from 0 to 1."""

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

Judge = Callable[[list[str]], Sequence[float] | np.ndarray]  # texts, none of them blank -> their presence
TEXTS_AT_ONCE, CLASSIFIER_TOKENS = 32, 512


class WordJudge:
    """1 for a text that holds any of the words, whole and in any case. A * at either end leaves it open."""

    def __init__(self, words: Sequence[str]) -> None:
        self.matcher = WordMatcher(words)

    def __call__(self, texts: list[str]) -> np.ndarray:
        return np.array([self.matcher.holds(text) for text in texts], float)


class ClassifierJudge:
    """1 for a text to which a classifier gives a label.

    Args:
        name: a sequence classifier's Hugging Face name or folder, with safetensors weights.
        label: one of its labels, in any case.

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
        held, size = [], TEXTS_AT_ONCE if self.tokenizer.pad_token else 1
        longest = min(self.tokenizer.model_max_length, CLASSIFIER_TOKENS)
        for first in range(0, len(texts), size):
            part = texts[first : first + size]
            batch = self.tokenizer(
                part, padding=size > 1, truncation=True, max_length=longest, return_tensors="pt"
            )
            logits = self.model(**batch).logits
            is_apart = self.model.config.problem_type == "multi_label_classification" or logits.shape[1] == 1
            held += (logits[:, self.label] > 0 if is_apart else logits.argmax(1) == self.label).tolist()
        return np.array(held, float)


class ExpertJudge:
    """Whether `selfcond.score` is nearer to 1 than to 0. A ramp from 0.25 to 0.75 softens the step."""

    def __init__(self, model: torch.nn.Module, tokenizer: Tokenizer, experts: Experts) -> None:
        self.model, self.tokenizer, self.experts = model, tokenizer, experts
        self([])  # refuses a table that cannot score

    def __call__(self, texts: list[str], engine: Engine | None = None) -> np.ndarray:
        """While an engine has the model, the texts are read through that engine."""
        scores = score(
            engine or self.model, self.tokenizer, self.experts, texts, by_token=False, truncate=True
        )
        return (2 * np.nan_to_num(np.asarray(scores)) - 0.5).clip(0, 1)


def given_judge(words: Sequence[str] | None, judge: Judge | None) -> Judge | None:
    if words is not None and judge is not None:
        raise SelfcondError("both words and a judge were given; give one")
    return judge if words is None else WordJudge(words)
