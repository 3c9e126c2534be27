"""A cache of what trial runs have shown about a model, and the detection of foreign code in it.

Foreign code is a hook, patch or subclass from outside the libraries that make the model. It can depend on
anything, so results are cached only while the model is unchanged and runs no such code.
"""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import cached_property, partial
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    Cache,
    PretrainedConfig,
    PreTrainedModel,
    cache_utils,
)

from selfcond.model.anatomy import text_config
from selfcond.model.identity import fingerprint
from selfcond.model.private_api import (
    accelerate_hook,
    active_modes,
    attention_implementation,
    forward_hooks,
    forward_pre_hooks,
    global_hooks,
    own_buffers,
    own_parameters,
)

# Code from these packages is part of a model as it is loaded. Any other code is foreign.
OWN = {
    "torch",
    "transformers",
    "transformers_modules",
    "huggingface_hub",
    "safetensors",
    "accelerate",
    "peft",
}
OWN |= {"selfcond", "selfcond_kernels", "numba", "numpy", "triton", "typing_extensions", "packaging"}
OWN |= {"kernels", "einops", "flash_attn", "flash_attn_interface", "mamba_ssm", "causal_conv1d", "fla"}
OWN |= {"liger_kernel", "xformers", "xlstm", "timm", "torchvision", "scipy"}
OWN |= {"bitsandbytes", "torchao", "compressed_tensors", "optimum", "gptqmodel", "awq", "aqlm", "hqq"}
OWN |= sys.stdlib_module_names

T = TypeVar("T")
SMALL_TENSOR = 1024  # A buffer with more elements than this counts as a weight.
_PLAIN = frozenset([bool, int, float, str, type(None)])
_BOOKKEEPING = frozenset(vars(nn.Module()))
_ACCESSORS = property, cached_property, classmethod  # These hold code but are not callable.


def find_foreign(code: Iterable[Any]) -> str:
    """Return the name of the first function, class or object in `code` that is not from OWN, or ""."""
    for value in code:
        if isinstance(value, BuiltinFunctionType):
            continue
        if isinstance(value, partial):
            found = find_foreign(filter(callable, [value.func, *value.args, *value.keywords.values()]))
        elif isinstance(value, MethodType | staticmethod | classmethod):
            found = find_foreign([value.__func__])
        elif isinstance(value, property | cached_property):
            found = find_foreign([value.fget if isinstance(value, property) else value.func])
        elif not isinstance(value, FunctionType):
            kind = value if isinstance(value, type) else type(value)
            is_mock = kind.__module__ == "unittest.mock"  # A mock runs whatever it was given.
            found = "" if _is_own(kind.__module__) and not is_mock else kind.__qualname__
        elif not _is_own(value.__globals__.get("__name__")):  # A decorator can overwrite `__module__`.
            found = value.__code__.co_qualname
        else:
            found = find_foreign([value.__wrapped__]) if hasattr(value, "__wrapped__") else ""
        if found:
            return found
    return ""


@contextmanager
def trace_foreign() -> Iterator[list[str]]:
    """Collect the name of each Python function outside OWN that this thread calls in the block."""
    found: list[str] = []
    seen: set[CodeType] = set()

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if (code := frame.f_code) not in seen:
            seen.add(code)
            if not _is_own(frame.f_globals.get("__name__")):
                found.append(code.co_qualname)

    with ExitStack() as stack:
        if gc.isenabled():  # The collector would run the finalisers of unrelated objects.
            gc.disable()
            stack.callback(gc.enable)
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(on_call)
        yield found


def _is_own(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package in OWN or package.startswith("namedtuple_")  # Python generates a named tuple's code.


class Findings:
    """The results of trial runs on a model in one state."""

    def __init__(self, state: object = None, foreign_code: str = "") -> None:
        self.state = state
        self.foreign_code = foreign_code  # The name of one foreign function or class, or "".
        self.is_in_use = False  # While a runner has the model, nobody else may change it.
        self._results: dict[object, Any] = {}

    def remember(self, name: object, find: Callable[[], T]) -> T:
        """Return what `find` gives, and call it only the first time."""
        if name not in self._results:
            self._results[name] = find()
        return self._results[name]


_found: WeakKeyDictionary[nn.Module, Findings] = WeakKeyDictionary()


def findings(model: PreTrainedModel) -> Findings:
    """Return the model's findings. They start empty if the model has changed or runs foreign code.

    New values of the weights do not count as a change, and neither do our own patches.
    """
    known = _found.get(model)
    if known is not None and known.is_in_use:
        return known
    modules = {module: _attributes(module) for module in model.modules()}
    shared = _shared_code(model, list(modules))
    foreign_code = find_foreign(code for pair in modules.items() for code in _attached_code(*pair))
    configs: dict[int, object] = {}
    state = shared, [_module_state(module, attributes, configs) for module, attributes in modules.items()]
    if foreign_code or known is None or known.foreign_code or known.state != state:
        foreign_code = foreign_code or find_foreign(shared)
        known = _found[model] = Findings(None if foreign_code else state, foreign_code)
    return known


def hold_findings(stack: ExitStack, model: PreTrainedModel) -> Findings:
    """Return the findings of a model that this thread has claimed, and keep them until the stack closes."""
    found = findings(model)
    if not found.is_in_use:
        found.is_in_use = True
        stack.callback(setattr, found, "is_in_use", False)
    return found


def is_unpatched(module: nn.Module) -> bool:
    """Whether a call runs the `forward` of the module's class, and nothing else."""
    if "forward" in vars(module) or forward_pre_hooks(module) or global_hooks():
        return False
    hooks = forward_hooks(module).values()
    # transformers leaves hooks of its own behind, which collect hidden states when asked to.
    # Its others, such as those of tensor parallelism, change what the module gives.
    return all(str(getattr(hook, "__module__", "")).startswith("transformers.utils.") for hook in hooks)


def settings(module: nn.Module) -> dict[str, Any]:
    """Return a copy of the module's attributes by value, without its config, weights and `forward`."""
    return {
        name: by_value(value)
        for name, value in _attributes(module).items()
        if name != "forward" and not isinstance(value, PretrainedConfig)
    }


def by_value(value: Any) -> Any:
    """Return a copy made of plain values, which a later in-place change does not affect.

    It is the same in every process. A function counts by its name, and an unknown object by its class.
    """
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict):
        return [(by_value(key), by_value(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [by_value(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(by_value, value), key=repr)
    if isinstance(value, np.ndarray | np.generic):
        return by_value(value.tolist())
    if isinstance(value, Tensor):
        is_small = type(value) is Tensor and value.numel() <= SMALL_TENSOR and not value.is_meta
        return repr(value.tolist()) if is_small else fingerprint([value]).hex()
    if isinstance(value, PretrainedConfig):
        return by_value(vars(value))
    if isinstance(value, partial):
        return by_value([value.func, value.args, value.keywords])
    if isinstance(value, str | int | float | Enum | torch.dtype):
        return str(getattr(value, "original", value))  # A string that we have patched knows its original.
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that are not torch's bookkeeping, as they were before we patched any."""
    attributes = vars(module)
    if "__getstate__" in attributes:  # `patch` keeps the originals there, and marks those that were absent.
        originals = attributes["__getstate__"].args[1]
        attributes = {k: v for k, v in (attributes | originals).items() if v is not originals["__getstate__"]}
    return {name: value for name, value in attributes.items() if name not in _BOOKKEEPING}


def _module_state(module: nn.Module, attributes: dict[str, Any], configs: dict[int, object]) -> object:
    """Describe a module for later comparison. `configs` holds the shared configs that are already copied."""
    values = {}
    for name, value in attributes.items():
        if type(value) in _PLAIN:
            values[name] = value
        elif isinstance(value, PretrainedConfig):
            if id(value) not in configs:
                values[name] = configs[id(value)] = by_value(value)
        else:
            values[name] = by_value(value), callable(value) and id(value)
    tensors = [*own_parameters(module).values(), *own_buffers(module).values()]
    return (
        id(module),
        type(module),
        values,
        [*forward_pre_hooks(module), *forward_hooks(module)],
        [t is not None and (type(t), t.dtype, t.device, t.shape) for t in tensors],
        [by_value(t) for t in own_buffers(module).values() if t is not None and t.numel() <= SMALL_TENSOR],
    )


def _attached_code(module: nn.Module, attributes: dict[str, Any]) -> Iterator[Any]:
    """Yield the hooks and callable attributes of this one module."""
    yield from (*forward_pre_hooks(module).values(), *forward_hooks(module).values())
    yield from filter(callable, attributes.values())
    pending = [] if (hook := accelerate_hook(module)) is None else [hook]  # These hooks can nest.
    while pending:
        yield (hook := pending.pop())
        pending += getattr(hook, "hooks", ())


def _shared_code(model: PreTrainedModel, modules: list[nn.Module]) -> list[Any]:
    """Return the code that a monkeypatch or a global setting can replace."""
    kinds = dict.fromkeys(map(type, modules))
    name = str(by_value(attention_implementation(text_config(model))))
    attention = [table()[name] for table in (AttentionInterface, AttentionMaskInterface) if name in table()]
    files = dict.fromkeys(sys.modules.get(getattr(code, "__module__", "")) for code in (*kinds, *attention))
    # The decode loop does not use transformers' caches, so it would miss a patch of their classes.
    caches = [value for value in vars(cache_utils).values() if isinstance(value, type)]
    for file in filter(None, files):
        caches += [v for v in list(vars(file).values()) if isinstance(v, type) and Cache in v.__mro__]
    classes = dict.fromkeys(base for kind in (*kinds, Tensor, *caches) for base in kind.__mro__)
    members = (value for kind in classes for value in vars(kind).values())
    tensors = (
        t for module in modules for t in (*own_parameters(module).values(), *own_buffers(module).values())
    )
    return [
        *global_hooks(),
        *map(type, active_modes()),
        *dict.fromkeys(map(type, tensors)),
        *classes,
        *attention,
        *(value for value in members if callable(value) or isinstance(value, _ACCESSORS)),
        *(
            value
            for file in (*filter(None, files), nn.functional, torch)
            for value in list(vars(file).values())
            if callable(value) and not isinstance(value, type)
        ),
    ]
