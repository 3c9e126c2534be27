"""The overwrite in plain torch."""

import torch
from torch import Tensor


def overwrite_reference(
    z: Tensor, slots: Tensor, spans: Tensor, units: Tensor, scale: Tensor, shift: Tensor
) -> Tensor:
    """`overwrite_` out of place and differentiable. No shape depends on the data, so it also compiles."""
    width, entries = z.shape[1], units.shape[0]
    if entries == 0 or spans.shape[0] == 0:
        return z.clone()
    # [slots, width + 1]: the entry that forces each unit, or -1. The spare column takes what is past a span.
    listed = spans[:, :1].long() + torch.arange(width, device=z.device)
    columns = torch.where(listed < spans[:, 1:], units[listed.clamp(max=entries - 1)].long(), width)
    table = listed.new_full((spans.shape[0], width + 1), -1).scatter(1, columns, listed)

    entry = table[slots.clamp(min=0), :width]  # [tokens, width]
    forced = (entry >= 0) & (slots >= 0)[:, None]
    entry = entry.clamp(min=0)
    a, b = scale[entry], shift[entry]
    return torch.where(forced, torch.where(a == 0, b, a * z + b).to(z.dtype), z)


def overwrite_(
    z: Tensor,
    slots: Tensor,
    spans: Tensor,
    units: Tensor,
    scale: Tensor,
    shift: Tensor,
    parts: Tensor | None = None,
) -> None:
    if parts is None:
        z.copy_(overwrite_reference(z, slots, spans, units, scale, shift))
        return
    for site, first, count, column in parts.tolist():
        whole = torch.nn.functional.pad(z[:, column : column + count], (first, 0))
        result = overwrite_reference(whole, slots, spans[site], units.clamp(max=first + count), scale, shift)
        z[:, column : column + count] = result[:, first:].detach()
