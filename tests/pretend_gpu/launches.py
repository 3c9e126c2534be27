"""The work that is sent to the device: torch's ops and Triton's kernels."""

import functools
import threading

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.pretend_gpu.device import storage_of, tensors_in, unobserved
from tests.pretend_gpu.placement import Placement

_FUSED_ON_CUDA = {"rms_norm", "scaled_dot_product_attention"}
_INTERPRET = GridExecutor.__call__
_interpreting = threading.Lock()  # Triton's interpreter keeps its state in globals.


class Ops(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    # The base class also saves and restores global flags, which threads would leave in disorder.
    def __enter__(self):
        _push_mode(self)

    def __exit__(self, *error):
        _pop_mode()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        device, kwargs, name = self.device, kwargs or {}, op.overloadpacket.__name__
        inputs = tensors_in((args, kwargs))
        if not (device.present and (device.thread.computing or any(map(device.holds, inputs)))):
            return op(*args, **kwargs)
        if op.namespace == "selfcond":  # A custom op launches whatever its body launches.
            with Placement(device), self:
                return OPDEFS[op._schema.name]._init_fn(*args, **kwargs)
        if name not in _FUSED_ON_CUDA:
            with self:  # Inference mode passes composite ops without decomposing them.
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if _waits(op, name, args, kwargs) and any(map(device.holds, inputs)):
            device.sync(name)

        graph = device.thread.capturing
        if op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view":
            return op(*args, **kwargs)
        if "empty" in name:
            result = device.take(op(*args, **kwargs))
            if graph:
                graph.allocate([result])
            return result
        computes = op._schema.is_mutable or any("Tensor" in str(value.type) for value in op._schema.returns)
        if not computes or name == "scalar_tensor":
            return op(*args, **kwargs)
        device.launch(name)
        if graph:
            result = graph.record(op, args, kwargs, inputs, _written(op, args, kwargs))
        else:
            result = op(*args, **kwargs)
        given = set(map(storage_of, inputs))
        device.take([tensor for tensor in tensors_in(result) if storage_of(tensor) not in given])
        return result


def _written(op, args, kwargs):
    parameters = op._schema.arguments
    values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return tensors_in([values.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write])


def _waits(op, name, args, kwargs):
    """Whether the host needs values from the device, for the result or for its shape."""
    if name in ("index", "index_put", "index_put_"):
        # torch turns this case into masked_fill_.
        fills = name != "index" and len(args[1]) == 1 and args[2].ndim == 0
        return not fills and any(index.dtype == torch.bool for index in tensors_in(args[1]))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _interpret(executor, /, *args, **kwargs):
    with _interpreting:
        _INTERPRET(executor, *args, **kwargs)


def triton_launcher(device):
    """Replaces the launcher of Triton's interpreter."""

    def launch(executor, /, *args, **kwargs):
        leaves = tree_leaves((args, kwargs))
        tensors = tensors_in([leaf.base if isinstance(leaf, TensorDescriptor) else leaf for leaf in leaves])
        if not all(map(device.holds, tensors)):
            raise ValueError(f"the Triton kernel {executor.fn.__name__} was given a CPU tensor")
        device.launch(executor.fn.__name__)
        run = functools.partial(_interpret, executor)
        if graph := device.thread.capturing:
            graph.record(run, args, kwargs, tensors, tensors)
        else:
            with unobserved():
                run(*args, **kwargs)

    return launch
