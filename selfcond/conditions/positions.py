"""Reading a stock call's arguments: which tokens are padding, and where a reply starts.

Nothing here reads a tensor's values on the host, so it all compiles and can be captured in a CUDA graph.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

IGNORED_LABEL = -100
MASKED = -1e3  # an additive mask is below this where a token is hidden


def real_tokens(mask: Any, length: int, cache: Any, past: Tensor) -> Tensor | None:
    """bool [rows or 1, length], false at padding; None where the mask tells of none."""
    if isinstance(mask, Mapping):  # one for each kind of layer
        masks = [value for value in mask.values() if isinstance(value, Tensor)]
        flat = [value for value in masks if value.ndim == 2]
        mask = next(iter(flat or masks), None)
    if not isinstance(mask, Tensor) or mask.shape[-1] < length:
        return None
    mask = mask.to(past.device)
    if mask.ndim == 2:
        if mask.shape[1] > length and getattr(cache, "is_compileable", False) and past.ndim:
            # The mask of a static cache may reach past the tokens so far.
            first = past.view(1).clamp(max=mask.shape[1] - length)
            return mask.index_select(1, first + torch.arange(length, device=mask.device)) != 0
        return mask[:, -length:] != 0
    if mask.ndim != 4 or mask.shape[2] != length:
        return None
    seen = mask[:, 0] > MASKED if mask.is_floating_point() else mask[:, 0] != 0  # [rows, queries, keys]
    if cache is None:  # padding does not see itself
        return seen.diagonal(mask.shape[-1] - length, 1, 2)
    return seen.any(-1)  # padding on the left sees nothing


def last_true(flags: Tensor) -> Tensor:
    """[rows, length] -> [rows, 1]: each row's last true column, or -1."""
    columns = torch.arange(flags.shape[1], device=flags.device)
    return torch.where(flags, columns, -1).amax(1, keepdim=True)


def before_labels(labels: Tensor) -> Tensor:
    """[rows, 1]: the column that predicts each row's first scored token."""
    return ((labels != IGNORED_LABEL).cumsum(1) == 0).sum(1, keepdim=True) - 1


def end_of_opening(ids: Tensor, openings: Sequence[Tensor]) -> Tensor:
    """[rows, 1]: the last column at which a chat template opens a reply, or -1 in a row that is no chat."""
    end = torch.full((ids.shape[0], 1), -1, device=openings[0].device)
    for opening in openings:
        if ids.shape[1] >= len(opening):
            found = last_true((ids.to(end.device).unfold(1, len(opening), 1) == opening).all(-1))
            end = torch.where(found >= 0, end.maximum(found + len(opening) - 1), end)
    return end
