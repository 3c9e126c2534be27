"""What the study needs of a way to steer."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfcond.errors import SelfcondError
from selfcond.generation.request import Request
from selfcond.model.anatomy import Tokenizer, unwrap

Tokens = Sequence[int]
# k, λ or a step size. Self-conditioning also takes (k, the share of the way to the forced values).
Strength = float | tuple[int, float]


class Method(ABC):
    """Steers one model toward one concept, with a strength for each row. Strength 0 is the plain model."""

    report = ""  # what a user should know of how it was made

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = unwrap(model)

    @property
    @abstractmethod
    def fingerprint(self) -> object:
        """JSON that holds whatever decides its results, besides the model and a call's arguments."""

    @abstractmethod
    def logits(self, prompts: Sequence[Tokens], strengths: Sequence[Strength], tail: Tokens = ()) -> Tensor:
        """What it would sample from after each prompt and then after each token of `tail`.

        [rows, 1 + len(tail), vocabulary]
        """

    @abstractmethod
    def complete(self, requests: Sequence[Request], strengths: Sequence[Strength]) -> None:
        """Run one batch of requests to their end."""


def last_logits(model: PreTrainedModel, count: int, **inputs: Any) -> Tensor:
    """fp32 [rows, count, vocabulary]. Only those positions go through the head, where the model allows."""
    if "logits_to_keep" in arguments(model):
        inputs["logits_to_keep"] = count
    return model(**inputs, return_dict=True).logits[:, -count:].float()


def arguments(model: PreTrainedModel) -> set[str]:
    return set(inspect.signature(type(model).forward).parameters)


def word_tokens(tokenizer: Tokenizer, word: str) -> tuple[int, ...]:
    """The tokens of `word` after a space inside a text; alone, some tokenizers would split it otherwise."""
    before, whole = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in ("a", f"a {word}"))
    tokens = tuple(whole[len(before) :])
    if not tokens or (tokenizer.unk_token_id in tokens and tokenizer.unk_token not in word):
        raise SelfcondError(f"the model's tokenizer cannot spell {word!r}; use another word")
    return tokens


def not_finite() -> SelfcondError:
    return SelfcondError("the logits are not finite; lower the strength, or use bf16 or fp32 instead of fp16")
