"""Numba's kernels on torch's OpenMP threads, and on one thread where that runtime cannot be found."""

import ctypes
import os

import pytest
import torch

from selfcond_kernels import threads
from selfcond_kernels.numba_support import Kernel, claim_scratch, claim_task, longs
from selfcond_kernels.pooling import pool
from tests.kernels.backends import assert_same, int32, randn

THREADS, MUCH = 3, 1 << 20
needs_openmp = pytest.mark.skipif(
    threads._fork is None and os.environ.get("CI") != "true", reason="torch has no GOMP_parallel here"
)


@pytest.fixture(autouse=True)
def several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    yield
    torch.set_num_threads(before)


@Kernel
def sign_in(frame):
    """Each thread that enters takes one place, and writes there the address of its scratch."""
    longs(frame[0])[claim_task(frame)] = claim_scratch(frame)


def scratches(work):
    places = torch.zeros(2 * THREADS, dtype=torch.int64)
    assert sign_in(places.data_ptr(), work=work, scratch_words=20)
    return places[places != 0].sort().values


@needs_openmp
def test_each_of_torchs_threads_enters_with_scratch_of_its_own(monkeypatch):
    assert scratches(MUCH).diff().tolist() == [128] * (THREADS - 1)
    assert len(scratches(work=100)) == 1

    entered, thread = set(), ctypes.CDLL(None).pthread_self
    thread.restype = ctypes.c_void_p
    body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda frame: entered.add(thread()))
    monkeypatch.setattr(sign_in, "_address", ctypes.cast(body, ctypes.c_void_p).value)
    sign_in(work=MUCH)
    assert len(entered) == THREADS and thread() in entered


def test_without_openmp_one_thread_enters(monkeypatch):
    monkeypatch.setattr(threads, "_fork", None)
    assert len(scratches(MUCH)) == 1


@pytest.mark.parametrize("openmp", [pytest.param(True, marks=needs_openmp), False])
def test_either_way_all_tasks_are_done_and_a_refusal_is_heard(monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(threads, "_fork", None)
    z, starts, out = randn(2048, 512), int32(range(0, 2048, 8)), torch.full((256, 512), torch.nan)
    pool(z, starts, starts + 8, out, "max")
    assert_same(out, z.view(256, 8, 512).amax(1))
    with pytest.raises(ValueError):
        pool(z, starts, starts + 9, out, "max")
