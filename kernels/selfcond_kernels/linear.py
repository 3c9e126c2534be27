"""A linear layer for inference, on the faster of torch's two CPU matmul libraries."""

import torch

# torch sends fp32 matmuls to MKL, which does not tune for AMD cores and is slow on a few rows.
# oneDNN ships in the same wheel, and is what torch.compile would call.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_LEAST_WEIGHTS = 1 << 16  # below this the call costs more than it saves


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """x [..., inputs] @ weight [width, inputs].T + bias, with weight in either stride order."""
    if (
        _ONEDNN
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and weight.numel() >= _LEAST_WEIGHTS
        and x.numel()
        and not torch.is_grad_enabled()
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)
