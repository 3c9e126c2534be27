import pytest
import torch

from selfcond.model.identity import fingerprint
from selfcond_kernels.checksum import TILE, checksum
from tests.kernels.aot import compile_launches
from tests.kernels.backends import needs_triton


def by_hand(words):
    total = 0
    for place, word in enumerate(words):
        word = (word + 0x9E3779B97F4A7C15 * place) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        total += word ^ word >> 31
    return total % 2**64


@pytest.mark.parametrize("backend", ["numba", "triton", "reference"])
def test_every_backend_gives_the_same_checksums(backend, device):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randint(-(2**63), 2**63 - 1, (n,), generator=generator) for n in (1, 0, TILE + 77, 300)]
    expected = [by_hand(tile.tolist()) for tensor in tensors for tile in tensor.split(TILE) if len(tile)]
    placed = [tensor.to("cpu" if backend == "numba" else device) for tensor in tensors]
    assert [total % 2**64 for total in checksum(placed, backend=backend).tolist()] == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_any_change_swap_or_sign_shows(dtype):
    values = torch.arange(1, 38).to(dtype)  # not a whole number of words
    seen = [fingerprint([values])]
    for i in range(len(values)):
        for j in range(i + 1):
            swapped, flipped = values.clone(), values.clone()
            swapped[[i, j]], flipped[[i, j]] = values[[j, i]] + (i == j), -values[[i, j]]
            seen += [fingerprint([swapped]), fingerprint([flipped])]
    assert len(set(seen)) == len(seen)


def test_shape_dtype_order_and_layout_count_and_the_address_does_not():
    a, b = torch.arange(16.0).view(4, 4), torch.ones(2 * TILE + 1)
    lists = [[a, b], [b, a], [a.T, b], [a.view(-1), b], [a.view(torch.int32), b], [a[:, ::2], b], [a], []]
    assert len({fingerprint(tensors) for tensors in lists}) == len(lists)
    assert fingerprint([b[1:], a[0, 1]]) == fingerprint([b[1:].clone(), torch.tensor(1.0)])


def test_loading_tensors_in_turns_gives_the_same(monkeypatch):
    tensors = [torch.arange(n) for n in (5, 300, 7)]
    whole = fingerprint(tensors)
    monkeypatch.setattr("selfcond.model.identity.BYTES_AT_ONCE", 100)
    assert fingerprint(iter(tensors)) == whole


def test_a_gpu_gives_the_same_in_one_launch(pretend_gpu):
    tensors = [torch.arange(64.0).view(8, 8).T, torch.arange(6.0)]
    there = [tensor.to("cuda") for tensor in tensors]
    with pretend_gpu.watch() as seen:
        assert fingerprint(there) == fingerprint(tensors)
    assert seen.launches.names.count("checksum_kernel") == len(seen.syncs) == 1


def launches():
    from selfcond_kernels.checksum import gpu

    gpu.checksum([torch.empty(4096, 4096)])


@needs_triton
def test_compiles_without_spills():
    kernels = compile_launches(launches)
    assert kernels and not [k for k in kernels if k.spilled_bytes]
