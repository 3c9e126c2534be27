"""CUDA graphs. As on a GPU, a capture changes no memory, and a replay uses the addresses that it recorded."""

import copy
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.pretend_gpu.device import Calls, storage_of, tensors_in, unobserved


class _Address:
    """A tensor's place in memory. It keeps the bytes alive, but does not count as a user of them."""

    def __init__(self, tensor):
        self.storage, self.dtype = tensor.untyped_storage(), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        return torch.empty(0, dtype=self.dtype).set_(self.storage, *self.layout)


def _convert(values, kind, convert):
    def leaf(value):
        if isinstance(value, TensorDescriptor):
            value = copy.copy(value)
            value.base = convert(value.base)
        return convert(value) if isinstance(value, kind) else value

    return tree_map(leaf, values)


class Graph:
    def __init__(self, device):
        self.launches, self.replays = Calls(), 0
        self._device, self._steps = device, []
        self._own, self._borrowed, self._before = set(), set(), {}  # by storage

    def pool(self):
        return 0, 1

    def reset(self):
        self._steps = None

    def capture_begin(self, *args, **kwargs):
        self._steps, self._device.thread.capturing = [], self
        self._device.graphs.append(self)

    def capture_end(self):
        """Undo the captured ops' results. The ops ran only so that later ones had valid inputs."""
        self._device.thread.capturing = None
        with unobserved():
            for storage, before in self._before.items():
                storage.copy_(before)
            for storage in self._own:
                storage.fill_(0xFF)  # NaN, or -1
        self._before.clear()

    @contextmanager
    def capture(self, *args, **kwargs):
        self.capture_begin()
        try:
            yield
        finally:
            self.capture_end()

    def allocate(self, tensors):
        self._own.update(map(storage_of, tensors))

    def record(self, function, args, kwargs, used, written):
        """Run a launch, and keep it."""

        def frozen(tensor):  # A host scalar goes to the kernel by value.
            return _Address(tensor if tensor.ndim or self._device.holds(tensor) else tensor.clone())

        with unobserved():
            storages = {storage_of(t) for t in used if t.ndim or self._device.holds(t)}
            self._borrowed |= storages - self._own
            for storage in set(map(storage_of, written)) - self._own - self._before.keys():
                self._before[storage] = storage.clone()
            inputs = _convert((args, kwargs), torch.Tensor, frozen)
            result = function(*args, **kwargs)
            outputs = [t if storage_of(t) not in storages else None for t in tensors_in(result)]
            self.allocate(t for t in outputs if t is not None)
            self._steps.append((function, inputs, _convert(outputs, torch.Tensor, _Address)))
        return result

    def replay(self):
        if any(s.nbytes() and torch._C._storage_Use_Count(s._cdata) == 1 for s in self._borrowed):
            raise RuntimeError("a CUDA graph was replayed on memory that has been freed")
        self._device.launch("graph")
        self.replays += 1
        with unobserved(), torch.inference_mode():
            for function, inputs, outputs in self._steps:
                args, kwargs = _convert(inputs, _Address, _Address.tensor)
                for output, value in zip(outputs, tensors_in(function(*args, **kwargs)), strict=True):
                    if output is not None:
                        output.tensor().copy_(value)
