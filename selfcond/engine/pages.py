"""The paged key/value cache's allocator, which hands out pages as rows grow."""

import numpy as np
import torch

from selfcond.engine.step import KVCache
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

    There are addresses for twice the batch's rows, since a row that waits may keep its pages.
    One more row has the spare page, which takes the writes of the tokens that pad a CUDA graph's batch.
    """

    def __init__(self, tokens: int, rows: int, longest: int, device: torch.device) -> None:
        self.count, rows = pages_for(tokens), 2 * rows
        self.span = PAGE * min(pages_for(longest), self.count, MOST_ADDRESSES // PAGE // (rows + 1))
        self.spare_base = rows * self.span
        self.table = torch.full((self.spare_base // PAGE + 1,), self.count, dtype=torch.int32, device=device)
        self._bases = [row * self.span for row in reversed(range(rows))]
        self._held: dict[int, list[int]] = {}  # base -> its pages
        self._returned: list[int] = []  # taken first, since untouched pages cost a CPU no memory
        self._untouched = 0
        self._sharers: dict[int, int] = {}  # page -> how many rows hold it besides the first
        self._changes: dict[int, int] = {}
        self._copies: dict[int, int] = {}  # page -> the one whose content it is to get

    @property
    def free(self) -> int:
        return self.count - self._untouched + len(self._returned)

    @property
    def can_open(self) -> bool:
        return bool(self._bases)

    def open(self) -> int:
        """The first address of a new row, which has no page yet."""
        self._held[base := self._bases.pop()] = []
        return base

    def fork(self, source: int, tokens: int) -> int:
        """A new row that starts with another's first tokens. It takes one page, unless they fill theirs."""
        base, whole = self.open(), tokens // PAGE
        for page in self._held[source][:whole]:  # neither row writes to these again
            self._sharers[page] = self._sharers.get(page, 0) + 1
            self._give(base, page)
        if tokens % PAGE:
            self.grow(base, tokens)
            original = self._held[source][whole]
            self._copies[self._held[base][whole]] = self._copies.get(original, original)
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
        """Bring the table and the cache up to date, before a pass."""
        if self._changes:
            where, pages = self._sent(self._changes)
            self.table[where] = pages
        if self._copies:
            copies = self._sent(self._copies)
            for tensor in (tensor for layer in cache.layers.values() for tensor in layer):
                by_page, (targets, originals) = tensor.unflatten(1, (-1, PAGE)), copies.to(tensor.device)
                by_page[:, targets] = by_page[:, originals]

    def _give(self, base: int, page: int) -> None:
        self._changes[base // PAGE + len(self._held[base])] = page
        self._held[base].append(page)

    def _sent(self, pairs: dict[int, int]) -> torch.Tensor:
        """int32 [2, pairs] on the table's device. The pairs are forgotten."""
        array = np.array(list(pairs.items()), np.int32)
        pairs.clear()
        return torch.from_numpy(array).to(self.table.device, non_blocking=True).T
