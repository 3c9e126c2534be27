"""The small ops of a transformer block compile for real GPUs."""

import torch

from selfcond_kernels.activation import KINDS, activate
from selfcond_kernels.attention import append, rotate_append
from selfcond_kernels.norm import add_norm
from selfcond_kernels.overwrite import overwrite_merged_
from tests.kernels.aot import compile_launches
from tests.kernels.backends import int32, launching, needs_triton, variants
from tests.kernels.test_overwrite_merged import bank

DTYPES = [torch.bfloat16, torch.float32, torch.float16]


@launching()
def launches():
    for kind, dtype in variants(KINDS, DTYPES):
        z = torch.empty(8, 14336, dtype=dtype)
        activate(z, kind, z, z if kind == "silu" else None, backend="triton")
    for (width, centred), dtype in variants([(4096, False), (768, True), (16384, True)], DTYPES):
        x, weight = torch.empty(8, width, dtype=dtype), torch.empty(width)
        add_norm(x, x, weight, weight if centred else None, 1e-5, centred, x, backend="triton")
    add_norm(x, x, None, None, 0.0, False, None, backend="triton")
    overwrite_merged_(x, *bank(), backend="triton")
    for (dim, r, interleaved), dtype in variants(
        [(128, 64, False), (80, 20, True), (512, 128, False)], DTYPES
    ):
        q, cache = torch.empty(1, 32, dim, dtype=dtype), torch.empty(8, 64, dim, dtype=dtype)
        k, places, angles, weight = (
            q[:, :8],
            int32([0]),
            torch.empty(1, r),
            torch.empty(dim) if dim > 80 else None,
        )
        options = {"q_norm": weight, "k_norm": weight, "pages": places, "backend": "triton"}
        rotate_append(q, k, k, cache, cache, places, angles, angles, interleaved=interleaved, **options)
    append(cache, cache, k, k, places, backend="triton")


@needs_triton
def test_compile_without_spills():
    kernels = compile_launches(launches)
    assert {k.name for k in kernels} == {
        "activate_kernel",
        "add_norm_kernel",
        "overwrite_kernel",
        "append_kernel",
    }
    assert not [k for k in kernels if k.spilled_bytes]
