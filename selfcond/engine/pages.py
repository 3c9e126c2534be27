"""The paged key/value cache's allocator, which hands out pages as rows grow."""

import numpy as np
import torch

from selfcond.engine.step import KVCache
from selfcond.model.memory import free_memory
from selfcond_kernels.attention import PAGE

# the fraction of free memory for the cache; activations and logits need the rest
MEMORY_SHARE = {"cpu": 0.5, "cuda": 0.7}
MAX_ADDRESSES = 2**31 - 1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def tokens_that_fit(bytes_per_token: dict[torch.device, int]) -> int:
    """Return how many tokens of cache the free memory of every device can hold."""
    return min(
        int(MEMORY_SHARE.get(device.type, MEMORY_SHARE["cpu"]) * free_memory(device) / size)
        for device, size in bytes_per_token.items()
    )


class Pages:
    """The page table. Each row has `span` virtual addresses, and `table` maps each PAGE of them to a page.

    There are addresses for twice the batch's rows, because a preempted row may keep its pages. One more row
    has the spare page, which takes the writes of the tokens that pad a CUDA graph's batch.
    """

    def __init__(self, tokens: int, rows: int, longest: int, device: torch.device) -> None:
        self.count, rows = pages_for(tokens), 2 * rows
        self.span = PAGE * min(pages_for(longest), self.count, MAX_ADDRESSES // PAGE // (rows + 1))
        self.spare_base = rows * self.span
        self.table = torch.full((self.spare_base // PAGE + 1,), self.count, dtype=torch.int32, device=device)
        self._bases = [row * self.span for row in reversed(range(rows))]
        self._held: dict[int, list[int]] = {}  # base -> its pages
        # These are reused first, because untouched pages cost a CPU no memory.
        self._returned: list[int] = []
        self._untouched = 0
        self._sharers: dict[int, int] = {}  # page -> how many rows hold it besides the first
        self._changes: dict[int, int] = {}
        self._copies: dict[int, int] = {}  # target page -> the page to copy into it

    @property
    def free(self) -> int:
        return self.count - self._untouched + len(self._returned)

    @property
    def can_open(self) -> bool:
        return bool(self._bases)

    def open(self) -> int:
        """Open a row that has no pages yet, and return its first address."""
        self._held[base := self._bases.pop()] = []
        return base

    def fork(self, source: int, tokens: int) -> int:
        """Open a row that shares the first tokens of `source`. Only a partly filled page is copied."""
        base, whole = self.open(), tokens // PAGE
        for page in self._held[source][:whole]:  # Neither row writes to these pages again.
            self._sharers[page] = self._sharers.get(page, 0) + 1
            self._give(base, page)
        if tokens % PAGE:
            self.grow(base, tokens)
            original = self._held[source][whole]
            self._copies[self._held[base][whole]] = self._copies.get(original, original)
        return base

    def missing(self, base: int, tokens: int) -> int:
        """Return how many more pages a row needs to hold this many tokens."""
        return max(0, pages_for(tokens) - len(self._held[base]))

    def grow(self, base: int, tokens: int) -> bool:
        """Give a row the pages for this many tokens. Return False if too few pages are free."""
        if (missing := self.missing(base, tokens)) > self.free:
            return False
        for _ in range(missing):
            if not self._returned:
                self._returned.append(self._untouched)
                self._untouched += 1
            self._give(base, self._returned.pop())
        return True

    def shrink(self, base: int, tokens: int) -> None:
        held, kept = self._held[base], pages_for(tokens)
        for page in held[kept:]:
            if page not in self._sharers:
                self._returned.append(page)
            elif (others := self._sharers.pop(page)) > 1:
                self._sharers[page] = others - 1
        del held[kept:]

    def close(self, base: int) -> None:
        self.shrink(base, 0)
        del self._held[base]
        self._bases.append(base)

    def upload(self, cache: KVCache) -> None:
        """Apply the pending changes to the table and the cache, before a pass."""
        if self._changes:
            where, pages = self._to_device(self._changes)
            self.table[where] = pages
        if self._copies:
            copies = self._to_device(self._copies)
            for tensor in (tensor for layer in cache.layers.values() for tensor in layer):
                by_page, (targets, originals) = tensor.unflatten(1, (-1, PAGE)), copies.to(tensor.device)
                by_page[:, targets] = by_page[:, originals]

    def _give(self, base: int, page: int) -> None:
        self._changes[base // PAGE + len(self._held[base])] = page
        self._held[base].append(page)

    def _to_device(self, pairs: dict[int, int]) -> torch.Tensor:
        """Return the pairs as int32 [2, pairs] on the table's device, and clear them."""
        array = np.array(list(pairs.items()), np.int32)
        pairs.clear()
        return torch.from_numpy(array).to(self.table.device, non_blocking=True).T
