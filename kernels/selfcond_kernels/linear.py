"""A linear layer for inference, on the faster of torch's two CPU matmul libraries."""

import torch
from torch import Tensor

# torch sends fp32 matmuls to MKL, which does not tune for AMD cores and is slow on a few rows.
# oneDNN ships in the same wheel, and is what torch.compile would call.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
_LEAST_WEIGHTS = 1 << 16  # below this the call costs more than it saves
# Packing a weight takes about as long as it saves over this many calls; so many rows count as one more.
_CALLS_TO_REPAY, _ROWS_PER_CALL = 24, 256
PACKING_ROWS = 4  # on fewer, a packed weight is hardly faster


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [..., inputs] @ weight [width, inputs].T + bias, with weight in either stride order."""
    if _suits_weight(weight) and _suits_input(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)


class PackingLinear:
    """`linear` on a weight that does not change. Once it is in steady use, a copy is kept in the blocked
    layout that oneDNN would otherwise rebuild in every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, expected_calls: int = 0) -> None:
        self._weight, self._bias = weight, bias
        self._packed: Tensor | None = None
        self._calls = expected_calls if expected_calls >= _CALLS_TO_REPAY else 0

    def __call__(self, x: Tensor) -> Tensor:
        if not _suits_input(x):
            return torch.nn.functional.linear(x, self._weight, self._bias)
        if self._packed is None:
            rows = x.numel() // x.shape[-1]
            self._calls += (rows >= PACKING_ROWS) + rows // _ROWS_PER_CALL
            if self._calls < _CALLS_TO_REPAY or not _suits_weight(self._weight):
                return linear(x, self._weight, self._bias)
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self._weight)
        return torch.ops.mkldnn._linear_pointwise.default(x, self._packed, self._bias, "none", [], "")


def _suits_weight(weight: Tensor) -> bool:
    return _ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS


def _suits_input(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and x.numel() > 0 and not torch.is_grad_enabled()
