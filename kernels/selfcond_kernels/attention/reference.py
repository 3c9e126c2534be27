"""Attention in plain torch. It works one token at a time, so it ignores tiles."""

import torch
from torch import Tensor

from selfcond_kernels.attention import Queries
from selfcond_kernels.attention.cache import Cache
from selfcond_kernels.attention.cache.reference import locate


@torch.no_grad()
def attend(queries: Queries, cache: Cache, out: Tensor) -> None:
    q, starts, ends, _, scale, softcap, sinks = queries
    keys, values, pages = cache
    grouped = q.float().unflatten(1, (keys.shape[0], -1))  # [tokens, kv_heads, group, dim]
    for token, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        seen = (
            slice(start, end) if pages is None else locate(torch.arange(start, end, device=q.device), pages)
        )
        scores = scale * grouped[token] @ keys[:, seen].float().mT
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(keys.shape[0], -1, 1)], -1)
        out[token] = (scores.softmax(-1)[..., : end - start] @ values[:, seen].float()).flatten(0, 1)
