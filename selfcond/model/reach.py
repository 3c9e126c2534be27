"""How far back each layer attends, read from the masks that the model really hands to it.

A config can name a window that its model never applies.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from selfcond.model.anatomy import input_device, text_config
from selfcond.model.patching import inference, patch

PROBE = "selfcond_reach"
MARK = 2**40 + 1  # no arithmetic on a mask leaves it as it is
# What a model's own code raises when it is fed in a way that it was not written for.
MODEL_ERRORS = (AssertionError, AttributeError, LookupError, TypeError, ValueError, RuntimeError)


class Unservable(Exception):
    """The model needs something that our attention does not have. The message completes "because ..."."""


class Reach(NamedTuple):
    size: int = 0  # of the window or chunk; 0 reaches the start of the text
    is_chunked: bool = False

    def first(self, positions: np.ndarray) -> np.ndarray:
        """The first position that each of `positions` sees."""
        if not self.size:
            return np.zeros_like(positions)
        return (
            positions // self.size * self.size
            if self.is_chunked
            else np.maximum(positions + 1 - self.size, 0)
        )


def use_attention(stack: ExitStack, model: PreTrainedModel, name: str) -> None:
    patch(stack, text_config(model), "_attn_implementation_internal", name)
    # This check reads the tokens back from the device, which would rule out CUDA graphs. Nothing is padded.
    patch(stack, model.base_model, "warn_if_padding_and_no_attention_mask", lambda *_: None)


def find_reaches(model: PreTrainedModel) -> dict[int, Reach]:
    """By the index of the layer. Raises Unservable."""
    config = text_config(model)
    if not model._supports_attention_backend:
        raise Unservable("its attention cannot be replaced")
    kinds = set(getattr(config, "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention"}:
        raise Unservable("it has layers other than full and sliding attention")
    reaches: list[tuple[int, Reach]] = []
    with ExitStack() as stack, inference(model):
        use_attention(stack, model, PROBE)
        ids = torch.arange(2, device=input_device(model))[None]
        try:
            model.base_model(input_ids=ids, use_cache=False, selfcond_note=reaches.append)
        except MODEL_ERRORS as error:
            raise Unservable(f"its attention cannot be replaced ({type(error).__name__}: {error})") from error
    if not reaches or len(dict(reaches)) != len(reaches):
        raise Unservable("its layers do not each attend once")
    return dict(reaches)


def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **rest: Any) -> Tensor:
    """A stand-in for a mask, whose values spell the rule that would have filled it."""
    size, device = local_size or 0, rest.get("device")
    far = np.array([0, 1, max(size - 1, 0), size, size + 1, 2 * size + 1])
    zero, keys = torch.zeros((), dtype=torch.long, device=device), np.arange(2 * size + 3)
    queries = torch.tensor(far, device=device)[:, None]
    seen = mask_function(zero, zero, queries, torch.tensor(keys, device=device)[None]).cpu().numpy()
    for reach in Reach(size), Reach(size, True):
        if (seen == ((reach.first(far)[:, None] <= keys) & (keys <= far[:, None]))).all():
            return torch.tensor([*reach, MARK, MARK], device=device).view(1, 1, 2, 2)
    raise Unservable("its attention has a mask of its own")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **rest: Any
) -> tuple[Tensor, None]:
    rule = attention_mask.flatten().tolist() if isinstance(attention_mask, Tensor) else []
    if rule[2:] != [MARK, MARK] or "selfcond_note" not in rest:
        raise Unservable("its attention has a mask of its own, or cannot be given arguments")
    rest["selfcond_note"]((module.layer_idx, Reach(rule[0], bool(rule[1]))))
    return value.new_zeros(*query.transpose(1, 2).shape[:3], value.shape[-1]), None


AttentionInterface.register(PROBE, _attention)
AttentionMaskInterface.register(PROBE, _mask)
