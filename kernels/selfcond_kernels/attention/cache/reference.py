"""The write into the cache in plain torch."""

import torch
from torch import Tensor

from selfcond_kernels.attention.cache import PAGE, Cache, Rotation
from selfcond_kernels.norm.reference import normalised


def locate(positions: Tensor, pages: Tensor | None) -> Tensor:
    return positions if pages is None else pages[positions // PAGE] * PAGE + positions % PAGE


def _rotated(heads: Tensor, weight: Tensor | None, rotation: Rotation) -> Tensor:
    x, r = heads.to(torch.float32, copy=True), rotation.pairs
    if weight is not None:
        x = normalised(x, weight, rotation.eps)
    if rotation.cos is not None and rotation.sin is not None:
        cos, sin, pairs = rotation.cos[:, None], rotation.sin[:, None], x[..., : 2 * r]
        a, b = (
            (pairs[..., ::2], pairs[..., 1::2]) if rotation.interleaved else (pairs[..., :r], pairs[..., r:])
        )
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return x.to(heads.dtype)


@torch.no_grad()
def write(q: Tensor | None, k: Tensor, v: Tensor, cache: Cache, places: Tensor, rotation: Rotation) -> None:
    places = locate(places, cache.pages)
    cache.keys[:, places] = _rotated(k, rotation.k_norm, rotation).transpose(0, 1)
    cache.values[:, places] = v.transpose(0, 1)
    if q is not None:
        q.copy_(_rotated(q, rotation.q_norm, rotation))
