"""The cache as the Numba kernels see it: the first eight arguments of their frames."""

from typing import Any

from torch import Tensor

from selfcond_kernels.attention.cache import PAGE, Cache
from selfcond_kernels.dispatch import address
from selfcond_kernels.numba_support import ints
from selfcond_kernels.vectors import inlined

KEYS, VALUES, PAGES, POSITIONS, KV_HEADS, CAPACITY, DIM, VALUE_DIM = range(8)


def cache_arguments(cache: Cache) -> tuple[int, ...]:
    return *map(address, cache), cache.positions, *cache.keys.shape, cache.values.shape[2]


def heads_of(tensor: Tensor | None) -> tuple[int, ...]:
    """The address, token stride and head stride of an optional [tokens, heads, dim]."""
    return (0, 0, 0) if tensor is None else (tensor.data_ptr(), *tensor.stride()[:2])


@inlined
def locate(frame: Any, position: int) -> int:
    """Where a position lies in the cache, or -1 if it or its page is out of range."""
    if not 0 <= position < frame[POSITIONS]:
        return -1
    if not frame[PAGES]:
        return position
    first = ints(frame[PAGES])[position // PAGE] * PAGE
    return first + position % PAGE if 0 <= first <= frame[CAPACITY] - PAGE else -1
