"""The baseline: transformers' `model.generate`, with conditions as plain forward hooks at their best."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfcond.bench.loops import TOP_K
from selfcond.conditions.condition import Condition

Hooks = dict[str, Callable[..., None]]


def make_hooks(model: Any, rows: Sequence[Condition]) -> Hooks:
    """One indexed write per site for the whole batch, whose rows all force the same positions."""
    entries = defaultdict(list)
    for row, condition in enumerate(rows):
        for layer, units, scale, shift in condition.by_site():
            entries[layer].append((np.full(len(units), row), units.astype(np.int64), scale, shift))
    first = -1 if rows[0].positions == "reply" else 0
    return {layer: _hook(model, layer, parts, len(rows), first) for layer, parts in entries.items()}


def _hook(model: Any, layer: str, parts: list[Any], batch: int, first: int) -> Callable[..., None]:
    device = next(model.get_submodule(layer).parameters()).device
    device = model.device if device.type == "meta" else device  # offloaded
    row, unit, scale, shift = (
        torch.from_numpy(np.concatenate(p)).to(device) for p in zip(*parts, strict=True)
    )
    scale, shift = (values.to(model.dtype)[:, None] for values in (scale, shift))
    blends = bool(scale.any())

    def write(module: Any, inputs: Any, output: Tensor) -> None:
        z = output.view(batch, -1, output.shape[-1])[:, first:]  # some models flatten rows and tokens
        z[row, :, unit] = z[row, :, unit] * scale + shift if blends else shift

    return write


@torch.inference_mode()
def run_stock(model: Any, prompts: Tensor, new: int, hooks: Hooks, top_k: int = TOP_K) -> Tensor:
    with ExitStack() as stack:
        for layer, hook in hooks.items():
            stack.enter_context(model.get_submodule(layer).register_forward_hook(hook))
        return model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=new,
            min_new_tokens=new,
            do_sample=True,
            num_beams=1,
            top_k=top_k,
            top_p=1.0,
            temperature=1.0,
            pad_token_id=0,
        )
