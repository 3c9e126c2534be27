"""Our attention under a model's own layers, which reach it through transformers' AttentionInterface."""

from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface

from selfcond.model.reach import Unservable
from selfcond_kernels.attention import MAX_DIM, append

IMPLEMENTATION = "selfcond"


class Scoring(NamedTuple):
    scale: float
    softcap: float
    sinks: Tensor | None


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

    `selfcond_step` is a Step, or a function that takes the place of its attention.
    """
    step = selfcond_step
    if step is None:
        raise Unservable("its attention ran outside the decode loop")
    if attention_mask is not None or any(
        isinstance(x, Tensor) and x.is_floating_point() for x in rest.values()
    ):
        raise Unservable("its attention adds a bias or a mask of its own to the scores")
    if max(key.shape[-1], value.shape[-1]) > MAX_DIM:
        raise Unservable(f"its attention heads are wider than {MAX_DIM}")
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, softcap or 0.0, None if s_aux is None else s_aux.float())
    if callable(step):
        return step(module.layer_idx, q, k, v, scoring)[None], None
    keys, values = step.cache.of(module.layer_idx, k, v)
    pages = None if step.cache.pages is None else step.cache.pages.to(q.device)
    append(keys, values, k, v, step.places.to(q.device), pages=pages)
    return step.attend(module.layer_idx, q, keys, values, **scoring._asdict())[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
