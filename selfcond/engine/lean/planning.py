"""Finds which blocks of a model can be lean."""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from selfcond.engine.attention import IMPLEMENTATION, MODEL_ERRORS, UnsupportedModel, use_attention
from selfcond.engine.lean.trace import TOKENS, Tracer, Unrecognised, find_angles
from selfcond.engine.lean.wiring import Wiring, find_wiring, require
from selfcond.model.anatomy import embedding_weight
from selfcond.model.findings import is_unpatched, trace_foreign
from selfcond.model.patching import inference, patch
from selfcond.model.private_api import supports_attention_backend
from selfcond.model.sites import Layout
from selfcond_kernels.dispatch import FLOATS
from selfcond_kernels.linear import HAS_KERNEL


class LeanPlan(NamedTuple):
    wirings: dict[nn.Module, tuple[Wiring, int]]  # each with the index of the cos and sin that it gets
    is_whole: bool  # whether every block that runs is lean
    lasts: Collection[nn.Module] = ()  # the lean blocks whose output goes to the model's own code


def plan_blocks(model: PreTrainedModel, layout: Layout) -> LeanPlan:
    """Trace each block of a model, which must be in eval mode and not yet patched."""
    like = embedding_weight(model)
    has_kernels = (like.is_cuda and like.dtype in FLOATS) or (
        like.is_cpu and like.dtype == torch.float32 and HAS_KERNEL
    )
    if not has_kernels or not supports_attention_backend(model):
        return LeanPlan({}, False)
    tracer, wirings = Tracer(list(layout.sites.values())), {}
    ran, angles, returned = list[nn.Module](), list[Any](), list[Tensor]()

    def trace_block(block: nn.Module, forward: Any, is_own: bool, *args: Any, **kwargs: Any) -> Any:
        ran.append(block)
        alike = all((p.dtype, p.device) == (like.dtype, like.device) for p in block.parameters())
        with suppress(Unrecognised, UnsupportedModel, *MODEL_ERRORS):
            require(is_own and alike and args[0].shape[:-1] == (1, TOKENS))
            with trace_foreign() as patches:  # Patches may act only on texts longer than the trace.
                trace = tracer.trace(block, forward, args, kwargs)
            require(not patches)
            wiring = find_wiring(trace)
            angles.append(next(iter(find_angles([*args, *kwargs.values()])), None))
            wirings[block] = wiring, [id(cos) for cos in angles].index(id(angles[-1]))
            # Lean blocks share one buffer. NaN reveals a model that reuses an earlier block's output.
            returned.append(args[0].clone())
            for earlier in returned[-2:-1]:
                earlier.fill_(torch.nan)
            return as_returned(returned[-1], wiring)
        return forward(*args, **kwargs | {"selfcond_step": _attend_to_nothing})

    with ExitStack() as stack, inference(model):
        use_attention(stack, model, IMPLEMENTATION)
        for blocks in (child for trunk in layout.trunks for child in trunk.children()):
            for block in blocks if isinstance(blocks, nn.ModuleList) else ():
                patch(
                    stack, block, "forward", partial(trace_block, block, block.forward, is_unpatched(block))
                )
        ids = torch.arange(TOKENS, device=like.device)[None]
        try:  # The positions are far enough apart that the slowest rotation shows.
            hidden = model.base_model(input_ids=ids, position_ids=ids * 7, use_cache=False)[0]
        except (UnsupportedModel, *MODEL_ERRORS):
            return LeanPlan({}, False)
    lasts = {block for block, after in pairwise([*ran, model]) if after not in wirings}
    return LeanPlan({}, False) if hidden.isnan().any() else LeanPlan(wirings, len(wirings) == len(ran), lasts)


def _attend_to_nothing(layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: object) -> Tensor:
    return v.new_zeros(*q.shape[:2], v.shape[2])


def as_returned(hidden: Tensor, wiring: Wiring) -> Any:
    """Wrap the hidden states as the block's own code returns them: bare, or in a tuple."""
    return (hidden, *[None] * (wiring.tuple_length - 1)) if wiring.tuple_length else hidden
