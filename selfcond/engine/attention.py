"""Our attention under a model's own layers, and each layer's attention window.

A config can name a window that its model never applies.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from selfcond.model.anatomy import input_device, text_config
from selfcond.model.patching import inference, patch, wrap_method
from selfcond.model.private_api import ATTENTION_ATTRIBUTE, is_stateful, measured_cache_argument
from selfcond_kernels.attention import MAX_DIM, append

PROBE = "selfcond_reach"
MARK = 2**40 + 1  # no arithmetic on a mask leaves it as it is
# What a model's own code raises when it is fed in a way that it was not written for.
MODEL_ERRORS = (AssertionError, AttributeError, LookupError, TypeError, ValueError, RuntimeError)
SERVED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
RECURRENT_LAYERS = "linear|mamba|conv|recurrent|hybrid"
OWN_CODE = "it computes attention in a way of its own"
OWN_MASK = "its attention has a mask or a bias of its own, such as ALiBi"
STEP: ContextVar[Any] = ContextVar("step", default=None)


class UnsupportedModel(Exception):
    """The model needs something that our attention does not have. The message completes "because ..."."""


class AttentionWindow(NamedTuple):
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


class AttentionLayout(NamedTuple):
    reaches: dict[int, AttentionWindow]  # by the index of the layer
    group: int  # the most query heads that share a key head
    borrowed: dict[int, int]  # a layer with no keys and values of its own -> the one whose it reads
    modules: list[nn.Module]


class _Call(NamedTuple):
    module: nn.Module
    layer: int
    reach: AttentionWindow
    group: int
    key: Tensor
    value: Tensor


def use_attention(stack: ExitStack, model: PreTrainedModel, name: str) -> None:
    patch(stack, text_config(model), ATTENTION_ATTRIBUTE, name)
    # This check reads the tokens back from the device, which would rule out CUDA graphs. Nothing is padded.
    patch(stack, model.base_model, "warn_if_padding_and_no_attention_mask", lambda *_: None)


@contextmanager
def stepping(step: object) -> Iterator[None]:
    """Hand `step` to the attention of this thread's passes. Not every model hands its arguments down."""
    token = STEP.set(step)
    try:
        yield
    finally:
        STEP.reset(token)


def find_attending(model: PreTrainedModel) -> AttentionLayout:
    """Raises Unservable."""
    kinds = set(getattr(text_config(model), "layer_types", None) or ()) - SERVED_LAYERS
    if is_stateful(model) or any(re.search(RECURRENT_LAYERS, kind) for kind in kinds):
        raise UnsupportedModel("it has recurrent or convolutional layers, which keep a state of their own")
    if kinds:
        raise UnsupportedModel("some of its layers choose or compress the tokens that they attend to")
    calls: list[_Call] = []
    with ExitStack() as stack, inference(model), stepping(calls.append):
        use_attention(stack, model, PROBE)
        ids = torch.arange(2, device=input_device(model))[None]
        try:
            model.base_model(input_ids=ids, use_cache=False)
        except MODEL_ERRORS as error:
            raise UnsupportedModel(OWN_CODE) from error
    reaches = {call.layer: call.reach for call in calls}
    if not calls:
        raise UnsupportedModel(OWN_CODE)
    if len(reaches) != len(calls):
        raise UnsupportedModel("some of its layers attend more than once")
    firsts = {(id(call.key), id(call.value)): call.layer for call in reversed(calls)}
    owners = {call.layer: firsts[id(call.key), id(call.value)] for call in calls}
    borrowed = {layer: owner for layer, owner in owners.items() if owner != layer}
    return AttentionLayout(
        reaches, max(call.group for call in calls), borrowed, [call.module for call in calls]
    )


def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **rest: Any) -> Tensor:
    """A stand-in for a mask, whose values spell the rule that would have filled it."""
    size, device = local_size or 0, rest.get("device")
    far = np.array([0, 1, max(size - 1, 0), size, size + 1, 2 * size + 1])
    zero, keys = torch.zeros((), dtype=torch.long, device=device), np.arange(2 * size + 3)
    queries = torch.tensor(far, device=device)[:, None]
    seen = mask_function(zero, zero, queries, torch.tensor(keys, device=device)[None]).cpu().numpy()
    for reach in AttentionWindow(size), AttentionWindow(size, True):
        if (seen == ((reach.first(far)[:, None] <= keys) & (keys <= far[:, None]))).all():
            return torch.tensor([*reach, MARK, MARK], device=device).view(1, 1, 2, 2)
    return torch.zeros(1, 1, 2, 2, dtype=torch.long, device=device)  # it matters only if a layer is given it


def _probe_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **rest: Any
) -> tuple[Tensor, None]:
    rule = attention_mask.flatten().tolist() if isinstance(attention_mask, Tensor) else []
    if rule[2:] != [MARK, MARK]:
        raise UnsupportedModel(OWN_MASK)
    reach, group = AttentionWindow(rule[0], bool(rule[1])), query.shape[1] // key.shape[1]
    STEP.get()(_Call(module, module.layer_idx, reach, group, key, value))
    return value.new_zeros(*query.transpose(1, 2).shape[:3], value.shape[-1]), None


AttentionInterface.register(PROBE, _probe_attention)
AttentionMaskInterface.register(PROBE, _mask)


IMPLEMENTATION = "selfcond"


class ScoreOptions(NamedTuple):
    scale: float
    softcap: float
    sinks: Tensor | None


def use_our_attention(stack: ExitStack, model: PreTrainedModel, attending: AttentionLayout) -> None:
    use_attention(stack, model, IMPLEMENTATION)
    for module in attending.modules:
        if name := measured_cache_argument(module):
            wrap_method(stack, module, "forward", partial(_with_offsets, name))


class _Offsets:
    """The cache for a layer that counts its tokens' positions on from the length of its cache."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions

    def get_seq_length(self, layer: int = 0) -> Tensor:
        """[tokens]: with the index of each token in the pass added, it is that token's place in its row."""
        return self.positions - torch.arange(len(self.positions), device=self.positions.device)

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key, value


def _with_offsets(name: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if (step := STEP.get()) is not None:
        hidden = args[0] if args else kwargs["hidden_states"]
        kwargs[name] = _Offsets(step.positions.to(hidden.device))
    return forward(*args, **kwargs)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    selfcond_step: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """transformers' signature: [1, heads, tokens, dim] in, [1, tokens, heads, dim] out.

    `selfcond_step` is a function that takes the place of the current Step's attention.
    """
    step = selfcond_step or STEP.get()
    if step is None:
        raise UnsupportedModel("its attention ran outside the decode loop")
    if attention_mask is not None or any(
        isinstance(x, Tensor) and x.is_floating_point() for x in rest.values()
    ):
        raise UnsupportedModel(OWN_MASK)
    if max(key.shape[-1], value.shape[-1]) > MAX_DIM:
        raise UnsupportedModel(f"its attention heads are wider than {MAX_DIM}")
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = ScoreOptions(scale, softcap or 0.0, None if s_aux is None else s_aux.float())
    if callable(step):
        return step(module.layer_idx, q, k, v, scoring)[None], None
    owner = step.cache.borrowed.get(module.layer_idx, module.layer_idx)
    keys, values = step.cache.of(owner, k, v)
    if owner == module.layer_idx:
        pages = None if step.cache.pages is None else step.cache.pages.to(q.device)
        append(keys, values, k, v, step.places.to(q.device), pages=pages)
    return step.attend(module.layer_idx, q, keys, values, **scoring._asdict())[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
