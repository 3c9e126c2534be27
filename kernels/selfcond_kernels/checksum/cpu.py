"""Checksums in Numba: a task is one tile."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfcond_kernels.checksum import FIRST, SECOND, STEP, list_tiles
from selfcond_kernels.numba_support import Kernel, claim_task, helper, longs
from selfcond_kernels.vectors import prefetch

STRETCH, AHEAD = 64, 512  # words that are summed between prefetches, and how far ahead those read


@helper
def _fold(word: Any, shift: int) -> Any:
    return word ^ (word >> np.uint64(shift))


@helper
def _sum(address: int, first: int, count: int) -> Any:
    words, total = longs(address + 8 * first), np.uint64(0)
    for i in range(count):  # unsigned, so that overflow is defined
        word = np.uint64(words[i]) + np.uint64(STEP) * np.uint64(first + i)
        total += _fold(_fold(_fold(word, 30) * np.uint64(FIRST), 27) * np.uint64(SECOND), 31)
    return total


@Kernel
def _checksum(frame: Any) -> None:
    tiles, count, sums = longs(frame[0]), frame[1], longs(frame[2])
    while True:
        task = claim_task(frame)
        if task >= count:
            return
        address, length, total = tiles[2 * task], tiles[2 * task + 1], np.uint64(0)
        whole = length - length % STRETCH
        for first in range(0, whole, STRETCH):
            for i in range(0, STRETCH, 8):
                prefetch(address + 8 * (first + AHEAD + i))
            total += _sum(address, first, STRETCH)
        total += _sum(address, whole, length - whole)
        sums[task] = np.int64(total)


def checksum(tensors: Sequence[Tensor]) -> Tensor:
    tiles = list_tiles(tensors)
    sums = tiles.new_empty(len(tiles))
    _checksum(tiles.data_ptr(), len(tiles), sums.data_ptr(), work=sum(map(torch.numel, tensors)))
    return sums
