"""Our attention under a model's own layers, which reach it through transformers' AttentionInterface."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from selfcond.model.patching import wrap_method
from selfcond.model.reach import OWN_MASK, STEP, Attending, Unservable, use_attention
from selfcond_kernels.attention import MAX_DIM, append

IMPLEMENTATION = "selfcond"


class Scoring(NamedTuple):
    scale: float
    softcap: float
    sinks: Tensor | None


def use_our_attention(stack: ExitStack, model: PreTrainedModel, attending: Attending) -> None:
    use_attention(stack, model, IMPLEMENTATION)
    for module in attending.modules:
        code = inspect.unwrap(type(module).forward).__code__
        names = [name for name in ("cache", "past_key_values") if name in code.co_varnames]
        if names and "get_seq_length" in code.co_names:
            wrap_method(stack, module, "forward", partial(_with_offsets, names[0]))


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
        raise Unservable("its attention ran outside the decode loop")
    if attention_mask is not None or any(
        isinstance(x, Tensor) and x.is_floating_point() for x in rest.values()
    ):
        raise Unservable(OWN_MASK)
    if max(key.shape[-1], value.shape[-1]) > MAX_DIM:
        raise Unservable(f"its attention heads are wider than {MAX_DIM}")
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, softcap or 0.0, None if s_aux is None else s_aux.float())
    if callable(step):
        return step(module.layer_idx, q, k, v, scoring)[None], None
    owner = step.cache.borrowed.get(module.layer_idx, module.layer_idx)
    keys, values = step.cache.of(owner, k, v)
    if owner == module.layer_idx:
        pages = None if step.cache.pages is None else step.cache.pages.to(q.device)
        append(keys, values, k, v, step.places.to(q.device), pages=pages)
    return step.attend(module.layer_idx, q, keys, values, **scoring._asdict())[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
