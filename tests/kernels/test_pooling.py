from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from selfcond_kernels.pooling import MODES, pool
from tests.kernels.aot import compile_launches
from tests.kernels.backends import (
    assert_same,
    every_backend,
    every_dtype,
    every_kernel,
    far_rows,
    home,
    int32,
    needs_triton,
    non_finite,
    randn,
    variants,
)

pytestmark = non_finite
every_mode = pytest.mark.parametrize("mode", MODES)
RANGES = [(1, 2), (3, 11), (11, 30), (32, 35)]


def pooled(z, ranges, mode, backend):
    """Pools into the middle of a wider buffer, whose other columns must not change."""
    buffer = z.new_full((len(ranges), z.shape[1] + 5), 7)
    starts, ends = int32(ranges, z.device).T.contiguous()
    pool(z, starts, ends, buffer[:, 3:-2], mode, backend=backend)
    assert (buffer[:, :3] == 7).all() and (buffer[:, -2:] == 7).all()
    return buffer[:, 3:-2].cpu()


def exact(z, ranges, mode):
    reduce = {
        "max": lambda rows: rows.amax(0),
        "mean": lambda rows: rows.mean(0),
        "last": lambda rows: rows[-1],
    }
    return torch.stack([reduce[mode](z[start:end].cpu().double()) for start, end in ranges]).to(z.dtype)


@every_backend
@every_dtype
@every_mode
@pytest.mark.parametrize("width", [1, 4133])
def test_pools_each_sentence_and_no_padding(backend, device, dtype, mode, width):
    z = (randn(36, width + 2) - 3).to(home(backend, device), dtype)[:, 1:-1]
    z[[0, 2, 30, 31, 35]] = torch.nan
    check = torch.testing.assert_close if mode == "mean" else assert_same
    check(pooled(z, RANGES, mode, backend), exact(z, RANGES, mode))


@every_backend
@every_dtype
@every_mode
def test_nan_and_inf_propagate_from_any_row(backend, device, dtype, mode):
    z = torch.ones(10, 31, dtype=dtype, device=home(backend, device))
    for first, value in enumerate([torch.nan, torch.inf, -torch.inf]):
        z[:, 10 * first : 10 * first + 10].diagonal().fill_(value)
    z[:, 30] = -torch.inf
    assert_same(pooled(z, [(0, 10)], mode, backend), exact(z, [(0, 10)], mode))


@every_backend
def test_mean_accumulates_in_fp32(backend, device):
    z = torch.full((300, 2), 60000, dtype=torch.float16, device=home(backend, device))
    assert (pooled(z, [(0, 300)], "mean", backend) == 60000).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_survives_the_cpu_kernel(dtype):
    z = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[None]
    assert_same(pooled(z, [(0, 1)], "max", "numba"), z)


@every_kernel
def test_offsets_past_32_bits(backend, device):
    z = far_rows(3, 8, home(backend, device)).copy_(randn(3, 8))
    assert_same(pooled(z, [(0, 3), (2, 3)], "max", backend), exact(z, [(0, 3), (2, 3)], "max"))


def test_calls_from_several_threads_keep_apart():
    inputs = [randn(36, 5000, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as threads:
        for z, result in zip(
            inputs, threads.map(lambda z: pooled(z, RANGES, "max", None), inputs), strict=True
        ):
            assert_same(result, exact(z, RANGES, "max"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mode": "min"}, "unknown pooling"),
        ({"backend": "cuda"}, "unknown backend"),
        ({"z": torch.zeros(4, 3).double()}, "fp32, fp16 or bf16"),
        ({"z": torch.zeros(3, 4).T}, "stride 1"),
        ({"out": torch.zeros(1, 2)}, "as wide"),
        ({"out": torch.zeros(1, 3).half()}, "out must be torch.float32"),
        ({"starts": torch.tensor([0])}, "starts must be contiguous torch.int32"),
        ({"ends": int32([0])}, "start < end"),
        ({"ends": int32([5])}, "start < end"),
    ],
)
def test_bad_input_is_refused(change, message):
    good = {"z": torch.zeros(4, 3), "starts": int32([0]), "ends": int32([4]), "out": torch.zeros(1, 3)}
    with pytest.raises(ValueError, match=message):
        pool(**{**good, "mode": "max", **change})


def test_triton_refuses_cpu_tensors_without_its_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        pooled(randn(2, 2), [(0, 1)], "max", "triton")


def launches():
    from selfcond_kernels.pooling import gpu

    for mode, dtype in variants(MODES, [torch.bfloat16, torch.float32, torch.float16]):
        z = torch.empty(64, 4096, dtype=dtype)
        gpu.pool(z, int32([0]), int32([64]), z[:1], mode)


@needs_triton
def test_compiles_without_spills():
    kernels = compile_launches(launches)
    assert len(kernels) >= 6 and not [k for k in kernels if k.spilled_bytes]
