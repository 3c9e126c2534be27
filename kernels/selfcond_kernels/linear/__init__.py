"""Linear layers for fp32 inference on a CPU: in C++ where it is built, else on oneDNN."""

from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from selfcond_kernels.dispatch import check_floats, describe
from selfcond_kernels.linear import cpp
from selfcond_kernels.linear.cpp import Packed

__all__ = ["HAS_KERNEL", "Packed", "PackingLinear", "linear", "merged_linear", "pack", "suits_weight"]

HAS_KERNEL = find_spec("selfcond_kernels._linear") is not None
# torch sends fp32 matmuls to MKL, which does not tune for AMD cores and is slow on a few rows.
# oneDNN ships in the same wheel, and is what torch.compile would call.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_LEAST_WEIGHTS = 1 << 16  # below this a call to oneDNN costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [..., inputs] @ weight [width, inputs].T + bias, with weight in either stride order."""
    return PackingLinear(weight, bias)(x)


def suits_weight(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.ndim == 2 and weight.numel() > 0


class PackingLinear:
    """Calls `linear` with one weight, which is read in place until `packed` is set to a copy from `pack`."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight, self.bias = weight, None if bias is None else bias.contiguous()
        self.packed: Packed | None = None
        self.suits = suits_weight(weight) and (
            bias is None or (bias.is_cpu and bias.dtype == torch.float32 and bias.shape == weight.shape[:1])
        )

    def __call__(self, x: Tensor) -> Tensor:
        if self.suits and x.is_cpu and x.dtype == torch.float32 and x.numel() and not torch.is_grad_enabled():
            if HAS_KERNEL:
                width, inputs = self.weight.shape[0], x.shape[-1]
                out = x.new_empty(*x.shape[:-1], width)
                merged_linear(x.contiguous().view(-1, inputs), [self], out.view(-1, width))
                return out
            if _ONEDNN and self.weight.numel() >= _LEAST_WEIGHTS:
                return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return torch.nn.functional.linear(x, self.weight, self.bias)


def merged_linear(x: Tensor, layers: Sequence[PackingLinear], out: Tensor) -> None:
    """out [rows, widths] = each layer on x [rows, inputs], side by side, in one launch. It needs the C++."""
    check_floats("x", x, 2)
    check_floats("out", out, 2, like=x)
    rows, inputs = x.shape
    if not (x.is_cpu and x.dtype == torch.float32):
        raise ValueError(f"x must be fp32 on the CPU, not {describe(x)}")
    if not all(layer.suits and layer.weight.shape[1] == inputs for layer in layers):
        raise ValueError(f"every weight must be fp32 [width, {inputs}] on the CPU")
    if out.shape != (rows, sum(layer.weight.shape[0] for layer in layers)):
        raise ValueError(f"out must have {rows} rows and a column for each unit, not {describe(out)}")
    if rows:
        cpp.multiply(x, [(layer.weight, layer.bias, layer.packed) for layer in layers], out)


def pack(weights: Sequence[Tensor], room: int, int8: bool = False) -> list[Packed | None]:
    """Return a copy of each weight that is faster to read, or None for those that exceed `room` bytes.

    A copy is in bf16 or fp16 where that holds every value exactly, and gives the same bits as its weight.
    With `int8` it is rounded, with a scale for every 128 inputs of a unit, and a product with it rounds each
    row of x to 16 bits. A weight that is not finite then gets None too.
    """
    if not all(map(suits_weight, weights)):
        raise ValueError("only fp32 matrices on the CPU can be packed")
    return cpp.pack(weights, room, int8) if HAS_KERNEL else [None] * len(weights)
