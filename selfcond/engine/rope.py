"""Long and dynamic RoPE for each row. A model's own code would pick all rows' angles by the longest row."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfcond.engine.attention import STEP
from selfcond.engine.pages import Pages
from selfcond.engine.request import Request
from selfcond.engine.scheduler import Row
from selfcond.model.anatomy import has_dynamic_rope
from selfcond.model.patching import rotary_modules, wrap_method


class LongRope:
    """Gives each row the rotary angles for its own length, which change past `switch` tokens.

    Long RoPE then rotates all of a text's tokens, including the early ones, by other angles. Dynamic RoPE
    rotates a prompt by the angles for its length, and each new token by those for the length so far.
    """

    def __init__(self, stack: ExitStack, model: PreTrainedModel, switch: int, pages: Pages) -> None:
        self.switch, self._span, self._is_dynamic = switch, pages.span, has_dynamic_rope(model)
        # A row's mark is its prompt's length under dynamic RoPE, and otherwise whether it is past the switch.
        self._marks = [0] * (pages.spare_base // pages.span + 1)
        self._device_marks = pages.table.new_zeros(len(self._marks))  # a copy that a CUDA graph can read
        for module in rotary_modules(model, "dynamic" if self._is_dynamic else "longrope"):
            wrap_method(stack, module, "forward", self._dynamic_angles if self._is_dynamic else self._angles)

    def follow(self, rows: Mapping[Request, Row]) -> None:
        """Update the marks before a step. Under long RoPE, a row just past the switch is prefilled again."""
        for request, row in rows.items():
            number = row.base // self._span
            mark = len(request.prompt) if self._is_dynamic else int(request.length > self.switch)
            if mark != self._marks[number]:
                self._marks[number] = mark
                self._device_marks[number].fill_(mark)
                if not self._is_dynamic and request.tokens and request.length == self.switch + 1:
                    row.cached = 0

    def _dynamic_angles(
        self, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if (step := STEP.get()) is None:
            return forward(x, position_ids, *args, **kwargs)
        angles = forward(x, position_ids.clamp(max=self.switch - 1), *args, **kwargs)
        lengths = torch.maximum(self._device_marks[step.places // self._span], step.positions + 1).to(
            x.device
        )
        for length in lengths[lengths > self.switch].unique().tolist():
            tokens = lengths == length
            with_last = torch.nn.functional.pad(position_ids[..., tokens], (0, 1), value=length - 1)
            for whole, part in zip(angles, forward(x, with_last, *args, **kwargs), strict=True):
                whole[..., tokens, :] = part[..., :-1, :]
        return angles

    def _angles(
        self, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if (step := STEP.get()) is None:
            return forward(x, position_ids, *args, **kwargs)
        beyond = torch.nn.functional.pad(position_ids, (0, 1), value=self.switch)
        long = forward(x, beyond, *args, **kwargs)
        short = forward(x, position_ids.clamp(max=self.switch - 1), *args, **kwargs)
        is_long = self._device_marks[step.places // self._span, None].to(x.device) != 0  # [tokens, 1]
        return tuple(torch.where(is_long, a[..., :-1, :], b) for a, b in zip(long, short, strict=True))
