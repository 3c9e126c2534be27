"""The activations in plain torch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda z: F.relu(z).square(),
}


@torch.no_grad()
def activate(z: Tensor, kind: str, out: Tensor, up: Tensor | None) -> None:
    result = FUNCTIONS[kind](z.float())
    out.copy_(result if up is None else result * up)
