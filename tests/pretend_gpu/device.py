"""The device's state: which memory is on it, and what was asked of it."""

import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

_PLUMBING = (str(Path(__file__).parent), str(Path(torch.__file__).parent))


@dataclass(frozen=True)
class Call:
    name: str  # The name of the op or kernel.
    where: str  # folder/file.py:line
    callers: frozenset[str] = field(repr=False)  # the qualified names of the functions on the stack

    @classmethod
    def here(cls, name):
        frame, where, callers = sys._getframe(), "", set()
        while frame:
            file = frame.f_code.co_filename
            if not where and not file.startswith(_PLUMBING) and "/triton/" not in file:
                where = f"{'/'.join(file.split('/')[-2:])}:{frame.f_lineno}"
            callers.add(frame.f_code.co_qualname)
            frame = frame.f_back
        return cls(name, where, frozenset(callers))


class Calls(list):
    def within(self, function):
        """Return the calls made inside a function of this qualified name, such as "LlamaMLP.forward"."""
        return Calls(call for call in self if function in call.callers)

    @property
    def names(self):
        return [call.name for call in self]


@dataclass(eq=False)
class Seen:
    launches: Calls = field(default_factory=Calls)  # A graph's launches are in the graph's own `launches`.
    syncs: Calls = field(default_factory=Calls)


class _Thread(threading.local):
    capturing = None  # a Graph
    computing = False  # It is true inside a torch function whose results are on the device.


class Device:
    def __init__(self):
        self.present = True
        self.graphs = []  # in the order of capture
        self.sync_debug_mode = 0
        self.thread = _Thread()
        self._watchers = []
        self._mark = object()  # Memory that outlives a test then belongs to the host in the next test.

    @contextmanager
    def watch(self):
        """Collect every thread's launches and host syncs."""
        self._watchers.append(seen := Seen())
        try:
            yield seen
        finally:
            self._watchers.remove(seen)

    def holds(self, tensor):
        return getattr(storage_of(tensor), "resides", None) is self._mark

    def take(self, values):
        for tensor in tensors_in(values):
            if (storage := storage_of(tensor)) is not None:
                storage.resides = self._mark
        return values

    def launch(self, name):
        if self.thread.capturing:
            self.thread.capturing.launches.append(Call.here(name))
        elif self._watchers:
            call = Call.here(name)
            for seen in self._watchers:
                seen.launches.append(call)

    def sync(self, name):
        call = Call.here(name)
        if self.thread.capturing:
            raise RuntimeError(f"operation not permitted when stream is capturing: {call}")
        if self.sync_debug_mode == 2:
            raise RuntimeError(f"called a synchronizing CUDA operation: {call}")
        for seen in self._watchers:
            seen.syncs.append(call)


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def pin(tensor):
    storage_of(tensor).pinned = True
    return tensor


def is_pinned(tensor):
    return getattr(storage_of(tensor), "pinned", False)


@contextmanager
def unobserved():
    """Plain torch on the CPU."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield
