"""Sampling in plain torch, with a sort. It defines the noise, which the other backends reproduce."""

import torch
from torch import Tensor

# The increment and multipliers of the SplitMix64 generator, as signed integers.
GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)
MIX_1 = 0xBF58476D1CE4E5B9 - (1 << 64)
MIX_2 = 0x94D049BB133111EB - (1 << 64)

# Temperatures are clamped to this range, in which they and their reciprocals are ordinary fp32 numbers.
COLDEST, HOTTEST = 1e-30, 1e30
BELOW_ONE = 1 - 2.0**-24


def _shift_right(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & ((1 << (64 - count)) - 1)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right(bits, 30)) * MIX_1
    bits = (bits ^ _shift_right(bits, 27)) * MIX_2
    return bits ^ _shift_right(bits, 31)


def gumbel_noise(seeds: Tensor, steps: Tensor, vocab: int) -> Tensor:
    """fp32 [rows, vocab]. Large noise comes from small uniforms, where floats are dense: it reaches 44."""
    streams = _mix(_mix(seeds + GAMMA) + steps.long() * GAMMA)
    bits = _mix(streams[:, None] + torch.arange(vocab, device=seeds.device) * GAMMA)
    uniform = ((_shift_right(bits, 1).float() + 0.5) * 2.0**-63).clamp(max=BELOW_ONE)
    return -torch.log(-torch.log1p(-uniform))


@torch.no_grad()
def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    seeds: Tensor,
    steps: Tensor,
    out: Tensor,
) -> None:
    vocab = logits.shape[1]
    ranked, tokens = logits.float().sort(dim=1, descending=True, stable=True)
    scores = (ranked - ranked[:, :1]) / temperature.clamp(COLDEST, HOTTEST)[:, None]

    k = torch.where(top_k > 0, top_k, vocab).clamp(max=vocab).long()
    scores = scores.masked_fill(ranked < ranked.gather(1, k[:, None] - 1), -torch.inf)
    mass_before = torch.nn.functional.pad(scores.softmax(1).cumsum(1), (1, -1))
    outside = (mass_before >= top_p[:, None]) & (mass_before > 0) & (top_p < 1)[:, None]
    scores = scores.masked_fill(outside | (scores < min_p.log()[:, None]), -torch.inf)

    noisy = scores + gumbel_noise(seeds, steps, vocab).gather(1, tokens)
    rank = torch.where(temperature > 0, noisy.argmax(1), 0)
    out.copy_(torch.where(logits.amax(1).isfinite(), tokens.gather(1, rank[:, None])[:, 0], -1))
