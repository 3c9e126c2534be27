"""Runs selfcond's attention inside a model's own layers, and finds each layer's attention window.

The windows are read from the masks that the model applies, because a config can name a window that is unused.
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

IMPLEMENTATION = "selfcond"
PROBE = "selfcond_probe"
MARK = 2**40 + 1  # Any arithmetic on a mask changes this value, and so is noticed.
# A model's own code raises these errors when it gets inputs that it was not written for.
MODEL_ERRORS = (AssertionError, AttributeError, LookupError, TypeError, ValueError, RuntimeError)
SERVED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
RECURRENT_LAYERS = "linear|mamba|conv|recurrent|hybrid"
OWN_CODE = "it computes attention in a way of its own"
OWN_MASK = "its attention has a mask or a bias of its own, such as ALiBi"
STEP: ContextVar[Any] = ContextVar("step", default=None)


class UnsupportedModel(Exception):
    """The decode loop cannot run the model. The message completes a sentence after "because"."""


class AttentionWindow(NamedTuple):
    size: int = 0  # the tokens in the window or chunk; 0 means full attention
    is_chunked: bool = False

    def first(self, positions: np.ndarray) -> np.ndarray:
        """Return the first position that each of `positions` attends to."""
        if not self.size:
            return np.zeros_like(positions)
        return (
            positions // self.size * self.size
            if self.is_chunked
            else np.maximum(positions + 1 - self.size, 0)
        )


class AttentionLayout(NamedTuple):
    """How a model's layers attend."""

    windows: dict[int, AttentionWindow]  # by the index of the layer
    group: int  # the most query heads that share a key head
    borrowed: dict[int, int]  # maps a layer that shares keys and values to the layer that computes them
    modules: list[nn.Module]


class ScoreOptions(NamedTuple):
    """How a layer turns the products of queries and keys into attention scores."""

    scale: float
    softcap: float
    sinks: Tensor | None


class _Call(NamedTuple):
    module: nn.Module
    layer: int
    window: AttentionWindow
    group: int
    key: Tensor
    value: Tensor


def use_attention(stack: ExitStack, model: PreTrainedModel, name: str) -> None:
    """Switch the model to the attention implementation `name` until `stack` closes."""
    patch(stack, text_config(model), ATTENTION_ATTRIBUTE, name)
    # This check reads the tokens back from the device, which would rule out CUDA graphs. Nothing is padded.
    patch(stack, model.base_model, "warn_if_padding_and_no_attention_mask", lambda *_: None)


@contextmanager
def stepping(step: object) -> Iterator[None]:
    """Make `step` this thread's current step, since not every model passes its arguments to attention."""
    token = STEP.set(step)
    try:
        yield
    finally:
        STEP.reset(token)


def find_attention_layout(model: PreTrainedModel) -> AttentionLayout:
    """Find how the layers attend by running two tokens. It raises `UnsupportedModel` if we cannot do so."""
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
    windows = {call.layer: call.window for call in calls}
    if not calls:
        raise UnsupportedModel(OWN_CODE)
    if len(windows) != len(calls):
        raise UnsupportedModel("some of its layers attend more than once")
    firsts = {(id(call.key), id(call.value)): call.layer for call in reversed(calls)}
    owners = {call.layer: firsts[id(call.key), id(call.value)] for call in calls}
    borrowed = {layer: owner for layer, owner in owners.items() if owner != layer}
    return AttentionLayout(
        windows, max(call.group for call in calls), borrowed, [call.module for call in calls]
    )


def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **rest: Any) -> Tensor:
    """Return a placeholder for the attention mask, whose values encode the window of `mask_function`."""
    size, device = local_size or 0, rest.get("device")
    far = np.array([0, 1, max(size - 1, 0), size, size + 1, 2 * size + 1])
    zero, keys = torch.zeros((), dtype=torch.long, device=device), np.arange(2 * size + 3)
    queries = torch.tensor(far, device=device)[:, None]
    seen = mask_function(zero, zero, queries, torch.tensor(keys, device=device)[None]).cpu().numpy()
    for window in AttentionWindow(size), AttentionWindow(size, True):
        if (seen == ((window.first(far)[:, None] <= keys) & (keys <= far[:, None]))).all():
            return torch.tensor([*window, MARK, MARK], device=device).view(1, 1, 2, 2)
    # This mask is refused only if a layer really receives it.
    return torch.zeros(1, 1, 2, 2, dtype=torch.long, device=device)


def _probe_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **rest: Any
) -> tuple[Tensor, None]:
    """Report the layer's window and heads to the current step, and compute nothing."""
    rule = attention_mask.flatten().tolist() if isinstance(attention_mask, Tensor) else []
    if rule[2:] != [MARK, MARK]:
        raise UnsupportedModel(OWN_MASK)
    window, group = AttentionWindow(rule[0], bool(rule[1])), query.shape[1] // key.shape[1]
    STEP.get()(_Call(module, module.layer_idx, window, group, key, value))
    return value.new_zeros(*query.transpose(1, 2).shape[:3], value.shape[-1]), None


AttentionInterface.register(PROBE, _probe_attention)
AttentionMaskInterface.register(PROBE, _mask)


def use_our_attention(stack: ExitStack, model: PreTrainedModel, layout: AttentionLayout) -> None:
    """Make the model's layers attend over the current step's cache until `stack` closes."""
    use_attention(stack, model, IMPLEMENTATION)
    for module in layout.modules:
        if name := measured_cache_argument(module):
            wrap_method(stack, module, "forward", partial(_with_offsets, name))


class _Offsets:
    """A placeholder cache for a layer that derives its tokens' positions from the length of its cache."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions

    def get_seq_length(self, layer: int = 0) -> Tensor:
        """Return offsets [tokens]. A token's offset plus its index in the pass is its position in its row."""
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
    """Map [1, heads, tokens, dim] to [1, tokens, heads, dim], as transformers' attention functions do.

    During a trace, `selfcond_step` is a function that replaces the current step's attention.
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
