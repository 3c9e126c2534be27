"""Telling that a caller's gradient checkpointing will run the code under way again in the backward pass."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor


def will_run_again() -> bool:
    return not torch.is_inference_mode_enabled() and any(_checkpoints())


def is_second_run() -> bool:
    return torch.is_grad_enabled() and not all(map(_is_first_run, _frames()))


def on_backward(output: Any, hook: Callable[[Any], None]) -> None:
    """Call `hook` when a gradient reaches a model's `output`, or the checkpoint that is computing it."""
    for value in output.values() if isinstance(output, Mapping) else output:
        if isinstance(value, Tensor) and value.requires_grad:
            value.register_hook(hook)
    for frame in _checkpoints():  # a reentrant one records no graph, and stands in the caller's as one node
        if isinstance(node := frame.f_locals.get("ctx"), torch.autograd.function.BackwardCFunction):
            node.register_prehook(hook)


def _checkpoints() -> Iterator[FrameType]:
    return takewhile(_is_first_run, _frames())


def _is_first_run(frame: FrameType) -> bool:
    return frame.f_code.co_name not in ("backward", "recompute_fn")


def _frames() -> Iterator[FrameType]:
    """torch keeps no public record of the checkpoints that are open, so they are found on the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            yield frame
        frame = frame.f_back
