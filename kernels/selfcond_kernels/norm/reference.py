"""The residual add and norm in plain torch."""

import torch
from torch import Tensor


def normalised(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """The RMS norm of fp32 x along its last dimension."""
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


@torch.no_grad()
def add_norm(
    x: Tensor,
    delta: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    out: Tensor | None,
    multiplier: float,
) -> None:
    if delta is not None:
        x.copy_(x.float() + multiplier * delta.float())
    if out is not None:
        rows = x.float()
        rows = normalised(rows - rows.mean(1, keepdim=True) if centred else rows, weight, eps)
        out.copy_(rows if bias is None else rows + bias)
