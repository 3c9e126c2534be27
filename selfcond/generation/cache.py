"""A key/value cache with a length per row, which the model's own layers reach through AttentionInterface."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from selfcond_kernels.attention import MAX_DIM, append, attend

IMPLEMENTATION = "selfcond"
MEMORY_SHARE = {"cpu": 0.5, "cuda": 0.7}  # of what is free; the rest is for activations and logits


class Unservable(Exception):
    """The model needs something that the decode loop does not have."""


class LongChunk(NamedTuple):
    """A stretch of one prompt, long enough for a flash-attention call of its own."""

    tokens: slice  # in the step
    base: int  # where its row starts in the cache
    position: int  # of its first token


class KVCache:
    """Per layer, keys and values [kv_heads, capacity + 1, dim]. A row owns one stretch of positions.

    The extra position takes the writes of the rows that pad a CUDA graph's batch.
    """

    def __init__(self, capacity: int, windows: Sequence[int | None]) -> None:
        self.capacity = capacity
        self.windows = windows  # per layer: how many tokens it sees, if it slides
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # allocated as the layers first run
        self._taken: dict[int, int] = {}  # start -> size

    def allocate(self, size: int) -> int | None:
        """The start of the first free stretch of `size` positions, if there is one."""
        start = 0
        for other in sorted(self._taken):
            if other - start >= size:
                break
            start = other + self._taken[other]
        if start + size > self.capacity:
            return None
        self._taken[start] = size
        return start

    def free(self, start: int) -> None:
        del self._taken[start]

    def bytes_per_token(self) -> dict[torch.device, int]:
        sizes: dict[torch.device, int] = defaultdict(int)
        for keys, _ in self.layers.values():
            sizes[keys.device] += 2 * keys[:, 0].nbytes
        return sizes


def tokens_that_fit(bytes_per_token: dict[torch.device, int]) -> int:
    def free(device: torch.device) -> float:
        if device.type != "cuda":
            return MEMORY_SHARE["cpu"] * psutil.virtual_memory().available
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return MEMORY_SHARE["cuda"] * (torch.cuda.mem_get_info(device)[0] + cached)

    return min(int(free(device) / size) for device, size in bytes_per_token.items())


class Step:
    """The attention of one forward pass over tokens of many rows, laid end to end, long chunks last."""

    def __init__(self, cache: KVCache, bases: Tensor, positions: Tensor, long: Sequence[LongChunk]) -> None:
        self.cache, self.long = cache, long
        self.bases, self.places = bases, bases + positions  # int32 [tokens]
        self.ends = self.places + 1
        self.layers_run: list[int] = []

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float) -> Tensor:
        """q [tokens, heads, dim], k and v [tokens, kv_heads, dim] -> [tokens, heads, dim]."""
        self.layers_run.append(layer)
        if layer not in self.cache.layers:
            shape = k.shape[1], self.cache.capacity + 1, k.shape[2]
            self.cache.layers[layer] = v.new_empty(shape), v.new_empty(shape)
        keys, values = self.cache.layers[layer]
        q, window = q.to(v.dtype), self.cache.windows[layer]
        append(keys, values, k.to(v.dtype), v, self.places.to(q.device))
        starts = self.bases if window is None else torch.maximum(self.bases, self.ends - window)
        starts, ends = starts.to(q.device), self.ends.to(q.device)
        if softcap or not self.long:  # torch's attention has no soft cap
            return attend(q, keys, values, starts, ends, scale, softcap)
        short = self.long[0].tokens.start
        parts = [attend(q[:short], keys, values, starts[:short], ends[:short], scale)]
        parts += [_attend_long(q[chunk.tokens], keys, values, chunk, window, scale) for chunk in self.long]
        return torch.cat(parts)


def _attend_long(
    q: Tensor, keys: Tensor, values: Tensor, chunk: LongChunk, window: int | None, scale: float
) -> Tensor:
    end = chunk.position + len(q)
    first = max(0, chunk.position + 1 - (window or end))
    q = q.transpose(0, 1)[None]
    k, v = (cache[None, :, chunk.base + first : chunk.base + end] for cache in (keys, values))
    if chunk.position == 0 and end <= (window or end):
        out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    else:
        places = torch.arange(first, end, device=q.device)
        behind = places[chunk.position - first :, None] - places
        # On CUDA the kernel that takes a mask does not take grouped heads.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        out = scaled_dot_product_attention(q, k, v, (behind >= 0) & (behind < (window or end)), scale=scale)
    return out[0].transpose(0, 1)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    selfcond_step: Step | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """transformers' signature: [1, heads, tokens, dim] in, [1, tokens, heads, dim] out."""
    if selfcond_step is None:
        raise Unservable("its attention ran outside the decode loop")
    extras = [name for name, x in rest.items() if isinstance(x, Tensor) and x.is_floating_point()]
    if extras or attention_mask is not None:
        raise Unservable(f"its attention needs {extras[0] if extras else 'a mask of its own'}")
    dim = query.shape[-1]
    if not dim == key.shape[-1] == value.shape[-1] or dim > MAX_DIM:
        raise Unservable(f"its attention heads differ in size or are wider than {MAX_DIM}")
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    scale = dim**-0.5 if scaling is None else scaling
    return selfcond_step.attend(module.layer_idx, q, k, v, scale, softcap or 0.0)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
