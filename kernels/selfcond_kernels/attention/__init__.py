"""Attention over a cache in which every token has its own range of positions."""

from typing import NamedTuple

import torch
from torch import Tensor

from selfcond_kernels.attention.cache import MAX_DIM, PAGE, append, checked_cache, rotate_append
from selfcond_kernels.dispatch import check_alike, check_floats, check_table, choose, load

__all__ = ["MAX_DIM", "PAGE", "append", "attend", "rotate_append", "tile_tokens"]


class Queries(NamedTuple):
    """The tokens that attend, and the settings of their attention scores."""

    q: Tensor
    starts: Tensor
    ends: Tensor
    tiles: Tensor | None
    scale: float
    softcap: float
    sinks: Tensor | None


def tile_tokens(heads: int, kv_heads: int, device: torch.device | str) -> int:
    """The most tokens in one of the `tiles` of `attend`."""
    # The CPU cuts a tile's (token, head) rows into panels of 32, and a GPU program takes up to 64 of them.
    return 32 if torch.device(device).type == "cpu" else max(1, 64 // (heads // kv_heads))


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    ends: Tensor,
    scale: float,
    softcap: float = 0.0,
    *,
    pages: Tensor | None = None,
    tiles: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Attention of q [tokens, heads, dim] over the cache, into out [tokens, heads, value_dim].

    Token t sees the positions starts[t]:ends[t], which must not be empty; the rest may hold anything.
    Consecutive heads share a kv head. Scores are scale * q.k, then softcap * tanh(score / softcap) if set.
    `sinks`, fp32 [heads], gives each head one more score, which has no value. See `cache` for `pages`.

    `tiles`, int32 [n, 2] of (first token, count), covers the tokens with runs that read their keys together.
    A run has up to `tile_tokens` tokens of one sequence, whose ranges leave no gap between them, and a count
    of 0 is padding. A value that is not finite may spread to every token of a tile in which one sees it.
    """
    check_floats("q", q, 3)
    cache = checked_cache(keys, values, pages, q)
    tokens, heads, dim = q.shape
    if dim != keys.shape[2] or heads % keys.shape[0]:
        raise ValueError(
            f"q {list(q.shape)} does not fit the keys {list(keys.shape)}: head sizes must be equal, "
            "and the heads a multiple of the kv heads"
        )
    check_table("starts", starts, torch.int32, (tokens,), q.device)
    check_table("ends", ends, torch.int32, (tokens,), q.device)
    if tiles is not None:
        check_table("tiles", tiles, torch.int32, (*tiles.shape[:1], 2), q.device)
        if tokens and not tiles.numel():
            raise ValueError(f"tiles must cover the {tokens} tokens, but there are none")
    if sinks is not None:
        check_table("sinks", sinks, torch.float32, (heads,), q.device)
    if out is None:
        out = q.new_empty(tokens, heads, values.shape[2])
    else:
        check_alike("out", out, q, (tokens, heads, values.shape[2]))
    implementation = load("attention", choose(backend, q))
    if out.numel():
        implementation.attend(
            Queries(q, starts, ends, tiles, float(scale), float(softcap), sinks), cache, out
        )
    return out
