"""What Python sees of the device: where tensors are, copies to and from it, and errors on mixing devices."""

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.pretend_gpu.device import is_pinned, pin, tensors_in, unobserved

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_PROPERTIES = {"device": GPU, "is_cuda": True, "is_cpu": False}
_ANY_DEVICES = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "view_as", "expand_as"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Placement(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        device, kwargs, name = self.device, dict(kwargs or {}), getattr(function, "__name__", "")
        if not device.present or name in _ANY_DEVICES:
            return function(*args, **kwargs)
        if name == "__get__":
            wanted = getattr(function.__self__, "__name__", "")
            return _PROPERTIES[wanted] if wanted in _PROPERTIES and device.holds(args[0]) else function(*args)
        if special := getattr(self, f"_on_{name}", None):
            return special(*args, **kwargs)

        tensors = tensors_in((args, kwargs))
        there = any(map(device.holds, tensors))
        if there and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if there and name == "tolist":
            device.sync(name)
        if name in ("__getitem__", "__setitem__") and device.holds(args[0]):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(part, list | np.ndarray) or self._is_host(part) for part in index):
                device.sync("host index")
            tensors = tensors_in(args[2:])
        if there and any(map(self._is_host, tensors)):
            if name != "__setitem__" or tensors_in(args[1]):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
            return self._on_copy_(args[0][args[1]], args[2])

        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type in ("cpu", "cuda"):
            if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
                return self._on_to(args[0], **kwargs)
            there, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
        if there and name in _FROM_DATA and not isinstance(args[-1], Tensor):
            with unobserved():
                result = function(*args, **kwargs)
            return self._on_cuda(result)
        pinned = kwargs.pop("pin_memory", False)
        result = self._call(there, function, *args, **kwargs)
        return pin(result) if pinned else result

    def _is_host(self, value):
        """A host scalar may join any op."""
        return isinstance(value, Tensor) and value.ndim > 0 and not self.device.holds(value)

    def _call(self, there, function, /, *args, **kwargs):
        thread = self.device.thread
        before, thread.computing = thread.computing, there
        try:
            result = function(*args, **kwargs)
        finally:
            thread.computing = before
        if there:
            given = {id(tensor) for tensor in tree_leaves((args, kwargs))}
            self.device.take([tensor for tensor in tensors_in(result) if id(tensor) not in given])
        return result

    def _on_to(self, tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (GPU if self.device.holds(args[0]) else args[0].device, args[0].dtype, *args[1:])
        target, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if target is not None and target.type == "meta":
            return tensor.to(target, dtype)
        here = self.device.holds(tensor)
        there, dtype = here if target is None else target.type == "cuda", dtype or tensor.dtype
        if there == here:
            return self._call(here, tensor.to, dtype, copy=copy, memory_format=memory_format)
        with unobserved():
            moved = torch.empty_like(tensor, dtype=dtype, memory_format=memory_format)
        if there:
            self.device.take(moved)
            if graph := self.device.thread.capturing:
                graph.allocate([moved])
        elif non_blocking:
            pin(moved)
        return self._on_copy_(moved, tensor, non_blocking)

    def _on_cpu(self, tensor, **kwargs):
        return self._on_to(tensor, CPU, **kwargs)

    def _on_cuda(self, tensor, device=None, non_blocking=False):
        return self._on_to(tensor, GPU, non_blocking=non_blocking)

    def _on_type_as(self, tensor, other):
        return self._on_to(tensor, other)

    def _on_copy_(self, target, source, non_blocking=False):
        up = self.device.holds(target)
        if isinstance(source, Tensor) and up != self.device.holds(source) and source.numel():
            # The driver stages an upload from pageable memory, which it cannot do in a graph.
            staged = up and not self.device.thread.capturing
            if not (non_blocking and (staged or is_pinned(source if up else target))):
                self.device.sync("copy")
        return target.copy_(source)

    def _on_pin_memory(self, tensor):
        if self.device.holds(tensor):
            raise RuntimeError("only dense CPU tensors can be pinned")
        return tensor if is_pinned(tensor) else pin(tensor.clone())

    def _on_is_pinned(self, tensor):
        return is_pinned(tensor)

    def _on_get_device(self, tensor):
        return 0 if self.device.holds(tensor) else -1
