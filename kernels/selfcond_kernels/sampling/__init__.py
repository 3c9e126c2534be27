"""Sampling of one token per row by the Gumbel-max trick.

A row takes the token, among those that top-k, top-p and min-p keep, with the largest
logit / temperature + noise. The noise is a function of (seed, step, token) alone, so no state is kept and
rows cannot affect each other.
"""

import torch
from torch import Tensor

from selfcond_kernels.dispatch import check_floats, check_table, choose, load


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    seeds: Tensor,
    steps: Tensor,
    *,
    min_p: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Sample int64 [rows] from logits [rows, vocab]. A row with NaN, +inf or nothing finite gets -1.

    The settings are [rows]. temperature fp32: 0 is greedy. top_k int32: 0 is off; tokens that tie with the
    k-th stay. top_p fp32: 1 is off; it acts after top-k and keeps the fewest best tokens that sum to p.
    min_p fp32: 0 is off; it acts last, and keeps the tokens with that share of the best one's probability.
    Among equal logits, greedy and top-p take the lowest index first. seeds is int64 and steps int32.
    """
    check_floats("logits", logits, 2)
    if logits.shape[1] == 0:
        raise ValueError("logits must have at least one column")
    rows, device = logits.shape[:1], logits.device
    check_table("temperature", temperature, torch.float32, rows, device)
    check_table("top_k", top_k, torch.int32, rows, device)
    check_table("top_p", top_p, torch.float32, rows, device)
    min_p = torch.zeros_like(top_p) if min_p is None else min_p
    check_table("min_p", min_p, torch.float32, rows, device)
    check_table("seeds", seeds, torch.int64, rows, device)
    check_table("steps", steps, torch.int32, rows, device)
    implementation = load("sampling", choose(backend, logits))
    out = torch.empty(rows, dtype=torch.int64, device=device)
    if out.numel():
        implementation.sample(logits, temperature, top_k, top_p, min_p, seeds, steps, out)
    return out
