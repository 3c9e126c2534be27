"""Attention over a cache in which every token has its own range of positions."""

import torch
from torch import Tensor

from selfcond_kernels.dispatch import check_floats, check_table, choose, load

MAX_DIM = 256


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    ends: Tensor,
    scale: float,
    softcap: float = 0.0,
    *,
    backend: str | None = None,
) -> Tensor:
    """Attention of q [tokens, heads, dim] over keys and values [kv_heads, capacity, dim], shaped like q.

    Token t sees the positions starts[t]:ends[t], which must not be empty; the rest may hold anything.
    Consecutive heads share a kv head. Scores are scale * q.k, then softcap * tanh(score / softcap) if set.
    """
    check_floats("q", q, 3)
    _check_cache(keys, values, q)
    tokens, heads, dim = q.shape
    if dim != keys.shape[2] or not 0 < dim <= MAX_DIM or heads % keys.shape[0]:
        raise ValueError(
            f"q {list(q.shape)} does not fit the cache {list(keys.shape)}: head sizes must be equal "
            f"and at most {MAX_DIM}, and the heads a multiple of the kv heads"
        )
    check_table("starts", starts, torch.int32, (tokens,), q.device)
    check_table("ends", ends, torch.int32, (tokens,), q.device)
    implementation = load("attention", choose(backend, q))
    out = q.new_empty(tokens, heads, dim)
    if out.numel():
        implementation.attend(q, keys, values, starts, ends, float(scale), float(softcap), out)
    return out


def append(
    keys: Tensor, values: Tensor, k: Tensor, v: Tensor, places: Tensor, *, backend: str | None = None
) -> None:
    """Write k and v [tokens, kv_heads, dim] into the cache, token t at position places[t]."""
    check_floats("k", k, 3)
    check_floats("v", v, 3, like=k)
    _check_cache(keys, values, k)
    kv_heads, _, dim = keys.shape
    if not k.shape == v.shape == (k.shape[0], kv_heads, dim):
        raise ValueError(f"k and v must be [tokens, {kv_heads}, {dim}], not {list(k.shape)}, {list(v.shape)}")
    check_table("places", places, torch.int32, (k.shape[0],), k.device)
    implementation = load("attention", choose(backend, k))
    if k.numel():
        implementation.append(keys, values, k, v, places)


def _check_cache(keys: Tensor, values: Tensor, like: Tensor) -> None:
    shape = keys.shape
    if len(shape) != 3 or shape[0] == 0:
        raise ValueError(f"keys must be [kv_heads, capacity, dim], not {list(shape)}")
    check_table("keys", keys, like.dtype, shape, like.device)
    check_table("values", values, like.dtype, shape, like.device)
