"""Pooling of token rows into one response per sentence."""

import torch
from torch import Tensor

from selfcond_kernels.dispatch import check_floats, check_table, choose, load

MODES = ("max", "mean", "last")


def pool(
    z: Tensor, starts: Tensor, ends: Tensor, out: Tensor, mode: str, *, backend: str | None = None
) -> None:
    """Set out[i] to the max, mean or last of the rows z[starts[i]:ends[i]], which must not be empty.

    z is [tokens, width]; out is [sentences, width] and may be a column slice. NaN propagates.
    """
    if mode not in MODES:
        raise ValueError(f"unknown pooling {mode!r}: use one of {', '.join(MODES)}")
    check_floats("z", z, 2)
    check_floats("out", out, 2, like=z)
    if out.shape[1] != z.shape[1]:
        raise ValueError(f"out must be as wide as z ({z.shape[1]}), not {out.shape[1]}")
    check_table("starts", starts, torch.int32, out.shape[:1], z.device)
    check_table("ends", ends, torch.int32, out.shape[:1], z.device)
    implementation = load("pooling", choose(backend, z))
    if out.numel():
        implementation.pool(z, starts, ends, out, mode)
