"""Attention in plain torch, a token at a time."""

import torch
from torch import Tensor


@torch.no_grad()
def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    ends: Tensor,
    scale: float,
    softcap: float,
    out: Tensor,
) -> None:
    grouped = q.float().unflatten(1, (keys.shape[0], -1))  # [tokens, kv_heads, group, dim]
    for token, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        scores = scale * grouped[token] @ keys[:, start:end].float().mT
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        out[token] = (scores.softmax(-1) @ values[:, start:end].float()).flatten(0, 1)


@torch.no_grad()
def append(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, places: Tensor) -> None:
    keys[:, places] = k.transpose(0, 1)
    values[:, places] = v.transpose(0, 1)
