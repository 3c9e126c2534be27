"""What the Triton kernels share: launching on a tensor's device, and the gaps in Triton's interpreter."""

import contextlib
import functools
from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# This is a launch's `maxnreg`. Without a limit, ptxas picks its own occupancy and spills registers for it.
ALL_REGISTERS = 255


def on_device(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, which need not be the tensor's."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 to `dtype`, rounded to nearest even, which the interpreter does not do for bf16."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(dtype)
    return result


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b. The interpreter cannot multiply bf16."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def _itself(value: tl.tensor) -> tl.tensor:
    return value


# For range(bound(n)). Only `for` loops are pipelined, but Triton 3.6 cannot interpret one to a run-time n.
bound = (lambda value: value.handle.data.item()) if INTERPRETED else _itself


@functools.cache
def limits(device: torch.device) -> tuple[int, int]:
    """Return the multiprocessor count and a program's bytes of shared memory (an H100's if interpreted)."""
    if device.type != "cuda":
        return 132, 227 * 1024
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the opt-in size
    return properties.multi_processor_count, properties.shared_memory_per_block_optin


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """Whether the device is sm_90, with TMA and wgmma. The interpreter counts as one."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9
