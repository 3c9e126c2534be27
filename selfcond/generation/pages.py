"""Handing out the cache a page at a time, as rows grow."""

import numpy as np
import torch

from selfcond.model.memory import free_memory
from selfcond_kernels.attention import PAGE

MEMORY_SHARE = {"cpu": 0.5, "cuda": 0.7}  # of what is free; the rest is for activations and logits
MOST_ADDRESSES = 2**31 - 1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def tokens_that_fit(bytes_per_token: dict[torch.device, int]) -> int:
    return min(
        int(MEMORY_SHARE.get(device.type, MEMORY_SHARE["cpu"]) * free_memory(device) / size)
        for device, size in bytes_per_token.items()
    )


class Pages:
    """Each row has `span` addresses to itself, and `table` says which page lies behind each PAGE of them.

    One more row has the spare page, which takes the writes of the tokens that pad a CUDA graph's batch.
    """

    def __init__(self, tokens: int, rows: int, longest: int, device: torch.device) -> None:
        self.count = pages_for(tokens)
        self.span = PAGE * min(pages_for(longest), self.count, MOST_ADDRESSES // PAGE // (rows + 1))
        self.spare_base = rows * self.span
        self.table = torch.full((self.spare_base // PAGE + 1,), self.count, dtype=torch.int32, device=device)
        self._bases = [row * self.span for row in reversed(range(rows))]
        self._held: dict[int, list[int]] = {}  # base -> its pages
        self._returned: list[int] = []  # taken first, since untouched pages cost a CPU no memory
        self._untouched = 0
        self._changes: dict[int, int] = {}

    @property
    def free(self) -> int:
        return self.count - self._untouched + len(self._returned)

    def open(self) -> int:
        """The first address of a new row, which has no page yet."""
        self._held[base := self._bases.pop()] = []
        return base

    def lacking(self, base: int, tokens: int) -> int:
        return max(0, pages_for(tokens) - len(self._held[base]))

    def grow(self, base: int, tokens: int) -> bool:
        """Give a row room for so many tokens, if there is enough."""
        if (lacking := self.lacking(base, tokens)) > self.free:
            return False
        for _ in range(lacking):
            if not self._returned:
                self._returned.append(self._untouched)
                self._untouched += 1
            self._changes[base // PAGE + len(self._held[base])] = page = self._returned.pop()
            self._held[base].append(page)
        return True

    def close(self, base: int) -> None:
        self._returned += self._held.pop(base)
        self._bases.append(base)

    def upload(self) -> None:
        if self._changes:
            changes, self._changes = np.array(list(self._changes.items()), np.int32), {}
            where, pages = torch.from_numpy(changes).to(self.table.device, non_blocking=True).T
            self.table[where] = pages
