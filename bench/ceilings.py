"""Measures this machine's peak matmul rate and bandwidths, which the benchmarks use as their ceilings."""

from collections.abc import Callable
from functools import partial

import torch

from selfcond.bench.timing import seconds
from selfcond_kernels.linear import PackingLinear, linear, pack


def fastest(work: Callable[[], object], tries: int = 6) -> float:
    return min(seconds(work) for _ in range(tries))


@torch.inference_mode()
def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the best library and weight layout on the best of several large shapes."""
    shapes = [(8192, 8192, 8192)] if device.type == "cuda" else [(1024, 768, 3072), (2048, 2048, 2048)]
    rates = []
    for rows, inputs, width in shapes:
        x, weight = (torch.randn(n, inputs, device=device, dtype=dtype) for n in (rows, width))
        for layout in (weight, weight.t().contiguous().t()):
            for matmul in (torch.nn.functional.linear, linear):
                rates.append(2 * rows * inputs * width / fastest(partial(matmul, x, layout)))
        packed = PackingLinear(weight)
        if packed.suits:
            (packed.packed,) = pack([weight], 2 * weight.nbytes)
        rates.append(2 * rows * inputs * width / fastest(partial(packed, x)))
        if packed.suits and torch.backends.mkldnn.is_available():
            blocked, onednn = (
                torch.ops.mkldnn._reorder_linear_weight(weight),
                torch.ops.mkldnn._linear_pointwise,
            )
            rates.append(
                2 * rows * inputs * width / fastest(partial(onednn, x, blocked, None, "none", [], ""))
            )
    return max(rates)


def memory_bandwidth(device: torch.device) -> float:
    """Bytes/s of a large copy, counting those read and those written."""
    source = torch.rand(1 << (28 if device.type == "cuda" else 25), device=device)
    return 2 * source.nbytes / fastest(partial(torch.empty_like(source).copy_, source))


def host_to_device(device: torch.device) -> float:
    """Bytes/s from pinned memory."""
    source = torch.rand(1 << 27).pin_memory()
    return source.nbytes / fastest(partial(torch.empty_like(source, device=device).copy_, source))
