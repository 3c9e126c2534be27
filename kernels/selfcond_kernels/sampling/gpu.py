"""Sampling in Triton: a program is one row, which it reads a few times, and never sorts."""

import triton
import triton.language as tl
from torch import Tensor

from selfcond_kernels.sampling import reference
from selfcond_kernels.triton_support import on_device

BLOCK = 4096  # lanes; each keeps a running result over every BLOCK-th token

GAMMA, MIX_1, MIX_2 = (tl.constexpr(n % 2**64) for n in (reference.GAMMA, reference.MIX_1, reference.MIX_2))
COLDEST, HOTTEST = tl.constexpr(reference.COLDEST), tl.constexpr(reference.HOTTEST)
BELOW_ONE = tl.constexpr(reference.BELOW_ONE)
INF = tl.constexpr(float("inf"))
LOWEST, HIGHEST = tl.constexpr(-0x7F800001), tl.constexpr(0x7F800000)  # -inf and +inf in `_order`


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 30)) * MIX_1
    bits = (bits ^ (bits >> 27)) * MIX_2
    return bits ^ (bits >> 31)


@triton.jit
def gumbel_noise(stream: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = _mix(stream + tokens.to(tl.uint64) * GAMMA)
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-63, BELOW_ONE)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))  # -log(1 - u) where 1 - u would round
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@triton.jit
def _order(values: tl.tensor) -> tl.tensor:
    """int32 that compare as the floats do."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """In (low, high], without overflow."""
    return (low >> 1) + (high >> 1) + 1


@triton.jit
def _load(logits: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.where(tokens < VOCAB, tl.load(logits + tokens, tokens < VOCAB).to(tl.float32), -INF)


@triton.jit
def _kth_largest(
    logits: tl.tensor, maxima: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The k-th largest logit in `_order`, given each lane's maximum."""
    # The lanes' k-th maximum is a lower bound, and the answer itself unless two of the top k share a lane.
    lanes = _order(maxima)
    top = tl.max(lanes)
    low, high = tl.full([], LOWEST, tl.int32), top
    while low < high:
        pivot = _middle(low, high)
        enough = tl.sum((lanes >= pivot).to(tl.int32)) >= k
        low, high = tl.where(enough, pivot, low), tl.where(enough, high, pivot - 1)

    # Each pass moves a bound onto a logit: the next one up while few are in excess, else by bisection.
    high, pivot = top, low + 1
    while low < high:
        reached = tl.zeros([BLOCK], tl.int32)
        above, below = tl.full([BLOCK], HIGHEST, tl.int32), tl.full([BLOCK], LOWEST, tl.int32)
        for first in range(0, VOCAB, BLOCK):
            order = _order(_load(logits, first + tl.arange(0, BLOCK), VOCAB))
            reached += (order >= pivot).to(tl.int32)
            above = tl.where(order >= pivot, tl.minimum(above, order), above)
            below = tl.where(order < pivot, tl.maximum(below, order), below)
        excess = tl.sum(reached) - k
        low = tl.where(excess >= 0, tl.min(above), low)
        high = tl.where(excess > 0, high, tl.where(excess == 0, low, tl.max(below)))
        pivot = tl.where((excess > 0) & (excess <= 4), low + 1, _middle(low, high))
    return low


@triton.jit
def _ahead(values: tl.tensor, tokens: tl.tensor, limit: tl.tensor, limit_token: tl.tensor) -> tl.tensor:
    """Whether logits rank before the limit, which is in `_order`."""
    order = _order(values)
    return (order > limit) | ((order == limit) & (tokens < limit_token))


@triton.jit
def _mass(
    logits: tl.tensor,
    peak: tl.tensor,
    cold: tl.tensor,
    limit: tl.tensor,
    limit_token: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The unnormalised probability of the tokens that rank before the limit."""
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCAB, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        values = _load(logits, tokens, VOCAB)
        total += tl.where(_ahead(values, tokens, limit, limit_token), tl.exp((values - peak) * cold), 0.0)
    return tl.sum(total)


@triton.jit
def _draw(
    logits: tl.tensor,
    peak: tl.tensor,
    cold: tl.tensor,
    stream: tl.tensor,
    limit: tl.tensor,
    limit_token: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The token with the largest noisy score among those that rank before the limit."""
    best, winners = tl.full([BLOCK], -INF, tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCAB, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        values = _load(logits, tokens, VOCAB)
        noisy = (values - peak) * cold + gumbel_noise(stream, tokens)
        better = _ahead(values, tokens, limit, limit_token) & (noisy > best)
        best, winners = tl.where(better, noisy, best), tl.where(better, tokens, winners)
    return tl.min(tl.where(best == tl.max(best), winners, VOCAB))


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps", "min_ps", "seeds", "steps"])
def sample_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    steps: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    temperature, top_k, top_p = tl.load(temperatures + row), tl.load(top_ks + row), tl.load(top_ps + row)

    maxima, winners = tl.full([BLOCK], -INF, tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCAB, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        values = _load(logits, tokens, VOCAB)
        values = tl.where(values != values, INF, values)
        maxima, winners = tl.maximum(maxima, values), tl.where(values > maxima, tokens, winners)
    peak = tl.max(maxima)
    token = tl.min(tl.where(maxima == peak, winners, VOCAB))

    if tl.abs(peak) == INF:
        token = tl.full([], -1, tl.int32)
    elif temperature > 0:
        cold = 1 / tl.minimum(tl.maximum(temperature, COLDEST), HOTTEST)
        seed, step = tl.load(seeds + row).to(tl.uint64), tl.load(steps + row).to(tl.int64).to(tl.uint64)
        stream = _mix(_mix(seed + GAMMA) + step * GAMMA)
        limit, token = tl.full([], LOWEST, tl.int32), tl.full([], VOCAB, tl.int32)
        if (top_k > 0) & (top_k < VOCAB):
            limit = _kth_largest(logits, maxima, top_k, VOCAB, BLOCK)
        nucleus = 0.0
        if top_p < 1:
            nucleus = top_p * _mass(logits, peak, cold, limit, token, VOCAB, BLOCK)
        min_p = tl.load(min_ps + row)
        if min_p > 0:
            limit = tl.maximum(limit, _order(tl.minimum(peak + tl.log(min_p) / cold, peak)))
        # A draw outside the nucleus rules out itself and all that rank after it; the noise stays the same.
        outside = True
        while outside:
            token = _draw(logits, peak, cold, stream, limit, token, VOCAB, BLOCK)
            before = 0.0
            if top_p < 1:
                limit = _order(tl.load(logits + token).to(tl.float32))
                before = _mass(logits, peak, cold, limit, token, VOCAB, BLOCK)
            outside = (before > 0) & (before >= nucleus)
    tl.store(out + row, token.to(tl.int64))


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
    rows, vocab = logits.shape
    with on_device(logits):
        sample_kernel[(rows,)](
            *(logits, temperature, top_k, top_p, min_p, seeds, steps, out, logits.stride(0), vocab, BLOCK),
            num_warps=16,
            maxnreg=128,  # all that 16 warps can have
        )
