"""Checksums that are computed on a tensor's own device, and are the same on every device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from selfcond_kernels.dispatch import choose, describe, load

TILE = 1 << 15  # One checksum covers this many words of 8 bytes.
# SplitMix64's constants as int64. Its mixing is one-to-one, so a change of one word always changes the sum.
STEP, FIRST, SECOND = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def checksum(tensors: Sequence[Tensor], *, backend: str | None = None) -> Tensor:
    """int64 [tiles]: for each tile of each tensor in turn, the sum of mix(word + STEP * its index).

    The tensors are contiguous, on one device, and a whole number of words long. On CUDA they must be aligned
    to a word.
    """
    device = tensors[0].device
    for tensor in tensors:
        aligned = tensor.is_cpu or tensor.data_ptr() % 8 == 0
        if tensor.device != device or not tensor.is_contiguous() or tensor.nbytes % 8 or not aligned:
            raise ValueError(f"expected contiguous 8-byte words on {device}, not {describe(tensor)}")
    return load("checksum", choose(backend, tensors[0])).checksum(tensors)


def list_tiles(tensors: Sequence[Tensor]) -> Tensor:
    """int64 [tiles, 2] on the host: each tile's address and length in words."""
    addresses, words = np.array([(tensor.data_ptr(), tensor.nbytes // 8) for tensor in tensors], np.int64).T
    counts = -(-words // TILE)
    owner = np.repeat(np.arange(len(tensors)), counts)
    first = (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * TILE
    return torch.from_numpy(np.stack([addresses[owner] + 8 * first, (words[owner] - first).clip(0, TILE)], 1))
