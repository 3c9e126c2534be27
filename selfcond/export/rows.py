"""Changing the weights of some units in place, with a way back."""

from contextlib import ExitStack

import torch
from torch import Tensor

from selfcond.errors import SelfcondError


def change_rows(
    undo: ExitStack, name: str, target: Tensor, units: Tensor, a: Tensor, b: Tensor | None
) -> Tensor:
    """target[units] <- a * target[units] + b, for a and b [units]. Returns the values before rounding."""

    def write(values: Tensor) -> None:
        with torch.inference_mode(target.is_inference()):
            target.detach()[units] = values.to(target.device)

    old, column = target.detach()[units], (-1, *[1] * (target.ndim - 1))
    a = a.view(column)
    new = torch.where(a == 0, 0, a * old) + (0.0 if b is None else b.view(column))  # 0 * inf would be NaN
    if not new.to(old.dtype).isfinite().all():
        raise SelfcondError(
            f"the condition overflows {old.dtype} at {name}; lower its strength, or use bf16 or fp32"
        )
    undo.callback(write, old.cpu())  # AurA changes half of all rows, too many for a GPU to keep
    write(new.to(old.dtype))
    return new
