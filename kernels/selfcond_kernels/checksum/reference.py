"""Checksums in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from selfcond_kernels.checksum import FIRST, SECOND, STEP, TILE


def _fold(words: Tensor, shift: int) -> Tensor:
    return words ^ ((words >> shift) & ((1 << 64 - shift) - 1))  # torch's shift keeps the sign


def checksum(tensors: Sequence[Tensor]) -> Tensor:
    steps = torch.arange(TILE, device=tensors[0].device) * STEP
    sums = [steps[:0]]
    for tensor in filter(torch.numel, tensors):
        for part in tensor.view(-1).view(torch.uint8).split(8 * TILE * 64):
            words = part.clone().view(torch.int64)
            whole = len(words) // TILE * TILE
            for tiles in filter(torch.numel, (words[:whole].view(-1, TILE), words[None, whole:])):
                mixed = _fold(_fold(tiles + steps[: tiles.shape[1]], 30) * FIRST, 27) * SECOND
                sums.append(_fold(mixed, 31).sum(1))
    return torch.cat(sums)
