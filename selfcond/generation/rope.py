"""Long RoPE by row. Left to itself, a model would choose for all rows by the longest."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfcond.generation.pages import Pages
from selfcond.generation.request import Request
from selfcond.generation.schedule import Row
from selfcond.model.patching import wrap_method
from selfcond.model.reach import STEP


class LongRope:
    """A text of more than `switch` tokens turns all of them, the early ones too, by other angles."""

    def __init__(self, stack: ExitStack, model: PreTrainedModel, switch: int, pages: Pages) -> None:
        self.switch, self._span = switch, pages.span
        self._marks = [False] * (pages.spare_base // pages.span + 1)
        self._is_long = pages.table.new_zeros(len(self._marks))  # the same, where a CUDA graph can read it
        for module in model.modules():
            if "longrope" in str(vars(module).get("rope_type")):
                wrap_method(stack, module, "forward", self._angles)

    def follow(self, rows: Mapping[Request, Row]) -> None:
        """Before a step. A row that has just passed the switch is read again from its start."""
        for request, row in rows.items():
            number, is_long = row.base // self._span, request.length > self.switch
            if is_long != self._marks[number]:
                self._marks[number] = is_long
                self._is_long[number].fill_(is_long)
                if request.tokens and request.length == self.switch + 1:
                    row.cached = 0

    def _angles(
        self, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if (step := STEP.get()) is None:
            return forward(x, position_ids, *args, **kwargs)
        beyond = torch.nn.functional.pad(position_ids, (0, 1), value=self.switch)
        long = forward(x, beyond, *args, **kwargs)
        short = forward(x, position_ids.clamp(max=self.switch - 1), *args, **kwargs)
        is_long = self._is_long[step.places // self._span, None].to(x.device) != 0  # [tokens, 1]
        return tuple(torch.where(is_long, a[..., :-1, :], b) for a, b in zip(long, short, strict=True))
