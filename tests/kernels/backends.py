"""Parameters shared by the tests of the model-side ops."""

import importlib.util
import itertools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
every_backend = pytest.mark.parametrize(
    "backend", ["numba", pytest.param("triton", marks=needs_triton), "reference"]
)
every_kernel = pytest.mark.parametrize("backend", ["numba", pytest.param("triton", marks=needs_triton)])
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# NumPy warns of the inf and NaN that these tests feed to Triton's interpreter.
non_finite = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def variants(configurations, options):
    """Pairs to compile: each configuration with one option in turn, or with all under ALL_VARIANTS=1."""
    if os.environ.get("ALL_VARIANTS") == "1":
        return list(itertools.product(configurations, options))
    return list(zip(configurations, itertools.cycle(options)))


def launching():
    """For `compile_launches`: lets a public op hand CPU tensors to Triton, which only compiles."""
    environment = SimpleNamespace(environ={"TRITON_INTERPRET": "1"})
    return mock.patch("selfcond_kernels.dispatch.os", environment)


def home(backend, device):
    """The device on which a backend is tested."""
    return torch.device("cpu") if backend == "numba" else device


def int32(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def randn(*shape, seed=0, dtype=torch.float32, device="cpu"):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def far_rows(rows, width, device, dtype=torch.bfloat16):
    """[rows, width] whose last row lies 2**31 elements in. On the CPU only the pages touched take memory."""
    stride = -(-(2**31) // (rows - 1))
    return torch.empty_strided((rows, width), (stride, 1), dtype=dtype, device=device)


def captured(work):
    """A CUDA graph of `work`, and what it returns. Capture fails if the work waits for the host."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result
