"""What was found out about a model by trying it, kept for as long as its code and settings stay the same."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers import PreTrainedModel

_SETTINGS = frozenset([bool, int, float, str, type(None)])
_found: WeakKeyDictionary[nn.Module, tuple[object, dict[Any, Any]]] = WeakKeyDictionary()


def findings(model: PreTrainedModel) -> dict[Any, Any]:
    """A dictionary to keep them in. Take it before patching the model. Weights' values take no part."""
    state = _state(model)
    if model not in _found or _found[model][0] != state:
        _found[model] = state, {}
    return _found[model][1]


def is_stock(module: nn.Module) -> bool:
    """Whether a call runs the `forward` of the module's class, and nothing else."""
    if (
        "forward" in vars(module)
        or module._forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    ):
        return False
    hooks = module._forward_hooks.values()
    # transformers leaves hooks of its own behind, which collect hidden states when asked to.
    # Its others, such as those of tensor parallelism, change what the module gives.
    return all(str(getattr(hook, "__module__", "")).startswith("transformers.utils.") for hook in hooks)


def _function(value: object) -> object:
    """Tells functions apart without holding them, since one may refer to the model."""
    return id(value), getattr(value, "__code__", None)


def _state(model: PreTrainedModel) -> object:
    modules = list(model.modules())
    own = [
        (
            id(module),
            type(module),
            is_stock(module),
            [value for value in vars(module).values() if type(value) in _SETTINGS],
            [_function(value) for value in filter(callable, vars(module).values())],
            [p is not None and (type(p), p.dtype, p.device, p.shape) for p in module._parameters.values()],
        )
        for module in modules
    ]
    # A monkeypatch replaces a method of a class, or a function of the file that defines it or of torch's.
    classes = dict.fromkeys(map(type, modules))
    files = dict.fromkeys(sys.modules.get(kind.__module__) for kind in classes)
    code = [
        value
        for owner in (*classes, *filter(None, files), nn.functional)
        for value in vars(owner).values()
        if callable(value)
    ]
    modes = [
        type(mode) for mode in (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack())
    ]
    return own, code, modes, repr(vars(model.config))
