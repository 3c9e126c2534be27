"""The tanh GELU in Numba, as x * sigmoid(2u): an exponential that vectorises replaces the tanh."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfcond_kernels.numba_support import Kernel, claim_task, exp, floats

BLOCK = 16384  # elements in a task
LINEAR = np.float32(2 * math.sqrt(2 / math.pi))
CUBIC = np.float32(0.044715 * LINEAR)


@Kernel
def _gelu(frame: Any) -> None:
    count = frame[2]
    while True:
        first = claim_task(frame) * BLOCK
        if first >= count:
            return
        source, target = floats(frame[0] + 4 * first), floats(frame[1] + 4 * first)
        for i in range(min(BLOCK, count - first)):
            x = source[i]
            small = exp(-abs(x * (LINEAR + CUBIC * x * x)))
            target[i] = x * (small if x < 0 else np.float32(1)) / (np.float32(1) + small)


def gelu_tanh(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _gelu(x.data_ptr(), out.data_ptr(), x.numel(), work=x.numel())
    return out
