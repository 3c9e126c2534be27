"""Launching a CPU kernel on torch's own threads, and replaying recorded launches as a CUDA graph does.

A kernel is a C function that every thread enters with the same frame of int64 arguments, and in which it
claims tasks until none is left. The threads are those of torch's OpenMP runtime, which are still spinning
after the previous op; a pool of our own would compete with them for the cores.
"""

import ctypes
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# A frame's arguments lie at frame[0:], and this bookkeeping before them.
NEXT_TASK, NEXT_SCRATCH, SCRATCH_BYTES, REFUSED = range(-4, 0)

# Below this many elements, waking other threads costs more than it saves.
PARALLEL_WORK = 1 << 15

# Looked up through torch's library, so it is the runtime that torch links. Builds without it get one thread.
_fork = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _fork is not None:
    _fork.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    _fork.restype = None


class _Caller(threading.local):
    tape: "Tape | None" = None
    scratch = torch.empty(0, dtype=torch.uint8, device="cpu")  # one launch runs at a time, so all share it


_caller = _Caller()


def _scratch(size: int) -> torch.Tensor:
    if size > _caller.scratch.numel():
        _caller.scratch = torch.empty(size, dtype=torch.uint8, device="cpu")
    return _caller.scratch


def threads_for(work: int) -> int:
    return torch.get_num_threads() if work >= PARALLEL_WORK and _fork is not None else 1


class Launcher:
    """Calls the kernel at `address` without the GIL."""

    def __init__(self, address: int) -> None:
        self._address = address
        self._call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)

    def __call__(self, *arguments: int, work: int, scratch_words: int = 0) -> bool:
        """Run on about `work` elements with 4-byte words of scratch per thread. False if the body refused."""
        threads = threads_for(work)
        size = (4 * scratch_words + 63) & -64  # whole cache lines, so that threads share none
        scratch = _scratch(threads * size)
        frame = array("q", (0, scratch.data_ptr(), size, 0, *arguments))
        address = frame.buffer_info()[0] + 4 * 8
        if (tape := _caller.tape) is not None:
            tape.launches.extend((self._address, address, threads, 0))
            tape.frames.append(frame)
            tape.scratch_bytes = max(tape.scratch_bytes, threads * size)
        if threads > 1 and _fork is not None:
            _fork(self._address, address, threads, 0)
        else:
            self._call(address)
        return not frame[4 + REFUSED]


class Tape:
    """Records launches, to replay them in one call. Their tensors must outlive it. It omits torch's ops."""

    def __init__(self) -> None:
        from selfcond_kernels._linear import replay

        self.launches = array("q")  # kernel, frame, threads and scratch of each
        self.frames: list[object] = []
        self.scratch_bytes = 0
        self._scratch: torch.Tensor | None = None  # The recorded launches point into this.
        self._replay, self._fork = replay, ctypes.cast(_fork or 0, ctypes.c_void_p).value or 0

    def __len__(self) -> int:
        return len(self.launches) // 4

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record this thread's launches during the block. They also run as usual."""
        _caller.tape, self._scratch = self, None
        try:
            yield
        finally:
            _caller.tape = None

    def replay(self) -> None:
        if self._scratch is not _caller.scratch:  # the thread that recorded may be using its own by now
            self._scratch = _scratch(self.scratch_bytes)
            self.launches[3::4] = array("q", [self._scratch.data_ptr()]) * len(self)
        if not self._replay(self.launches.buffer_info()[0], len(self), self._fork):
            raise ValueError("a replayed kernel met an index that is out of range")
