"""Chooses an op's backend, and checks its arguments before a kernel gets their raw addresses."""

import functools
import importlib
import importlib.util
import os
import struct
from types import ModuleType

import torch
from torch import Tensor

# The kernels' float types, with the code by which the CPU kernels know them.
FLOATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
BACKENDS = ("numba", "triton", "reference")  # Every op has these, and scoring also has "cpp".
ON_CPU = ("cpp", "numba")
_MODULES = {"cpp": "cpp_backend", "numba": "cpu", "triton": "gpu", "reference": "reference"}
# These are the modules that a backend may be missing, each with its error message.
_NEEDS = {
    "cpp": ("selfcond_kernels._scoring", "the C++ extension is not built; reinstall with a C++ compiler"),
    "triton": ("triton", "the triton package is not installed; install it"),
}


@functools.cache
def _installed(backend: str) -> bool:
    return backend not in _NEEDS or importlib.util.find_spec(_NEEDS[backend][0]) is not None


@functools.cache
def fastest(device_type: str, offered: tuple[str, ...] = BACKENDS) -> str:
    """Return the fastest installed backend that an op offers for a kind of device."""
    native = {"cpu": ON_CPU, "cuda": ("triton",)}.get(device_type, ())
    return next((backend for backend in native if backend in offered and _installed(backend)), "reference")


def choose(backend: str | None, tensor: Tensor, offered: tuple[str, ...] = BACKENDS) -> str:
    """Return the named backend if it can take the tensor, or the fastest one if none is named."""
    if backend is None:
        return fastest("cpu" if tensor.is_cpu else tensor.device.type, offered)
    if backend not in offered:
        raise ValueError(f"unknown backend {backend!r}: use one of {', '.join(offered)}")
    if not _installed(backend):
        raise ValueError(f"{_NEEDS[backend][1]}, or leave backend unset")
    if backend in ON_CPU and not tensor.is_cpu:
        raise ValueError(f"the {backend} backend takes CPU tensors, not {tensor.device}: leave backend unset")
    if backend == "triton" and not tensor.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            f"Triton takes CUDA tensors, not {tensor.device}: move them or set TRITON_INTERPRET=1"
        )
    return backend


@functools.cache
def load(op: str, backend: str) -> ModuleType:
    """Import an op's module for a backend. This waits for first use, since Triton and Numba load slowly."""
    return importlib.import_module(f"selfcond_kernels.{op}.{_MODULES[backend]}")


def check_floats(name: str, tensor: Tensor, dims: int, like: Tensor | None = None) -> None:
    """Require a supported float type, a contiguous last dimension, and the dtype and device of `like`."""
    if tensor.ndim != dims or tensor.dtype not in FLOATS:
        raise ValueError(f"{name} must be {dims}-D fp32, fp16 or bf16, not {describe(tensor)}")
    if tensor.stride()[-1] != 1 and tensor.shape[-1] > 1 and tensor.numel():
        raise ValueError(f"{name} must have stride 1 in its last dimension: call .contiguous()")
    if like is not None and (tensor.dtype != like.dtype or tensor.device != like.device):
        raise ValueError(f"{name} must be {like.dtype} on {like.device}, not {describe(tensor)}")


def check_table(
    name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> None:
    """Require a contiguous tensor of exactly this dtype, shape and device."""
    if (
        tensor.dtype != dtype
        or tensor.shape != shape
        or tensor.device != device
        or not tensor.is_contiguous()
    ):
        raise ValueError(
            f"{name} must be contiguous {dtype} {list(shape)} on {device}, not {describe(tensor)}"
        )


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def check_alike(name: str, tensor: Tensor, like: Tensor, shape: tuple[int, ...] | None = None) -> None:
    """Do `check_floats`, and require the given shape or else that of `like`."""
    shape = like.shape if shape is None else shape
    check_floats(name, tensor, len(shape), like)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}")


def address(tensor: Tensor | None) -> int:
    """Return an optional tensor's address for a CPU kernel, or 0 for None."""
    return 0 if tensor is None else tensor.data_ptr()


def rows_of(tensor: Tensor | None) -> tuple[int, int]:
    """The address and row stride of an optional matrix."""
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0))


def float_bits(value: float) -> int:
    """Return the bits of an fp32 argument, which a CPU kernel reads with `from_bits`."""
    return struct.unpack("i", struct.pack("f", value))[0]
