"""Every use of a private name of torch, transformers or accelerate.

These names can change in any release. Each has a test of its own in tests/model/test_private_api.py, which
also keeps such names out of the other modules.
"""

import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _python_dispatch
from transformers.utils import cached_file

Hooks = dict[int, Callable[..., Any]]
TorchDispatchMode = _python_dispatch.TorchDispatchMode

# These attributes are patched or looked up by name.
PARAMETERS_ATTRIBUTE = "_parameters"  # of a module
HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks")  # of a module
CHECKPOINT_ATTRIBUTE = "_gradient_checkpointing_func"  # It is called with a block's forward and its inputs.
ATTENTION_ATTRIBUTE = "_attn_implementation_internal"  # of a config
NAME_ATTRIBUTE = "_name_or_path"  # of a config


def uncompiled(module: Any) -> Any:
    """Return the module inside torch.compile's wrapper, or the module itself if it is not wrapped."""
    return getattr(module, "_orig_mod", module)


def is_compile_wrapper(module: Any) -> bool:
    return uncompiled(module) is not module


def uncompiled_name(path: str) -> str:
    """Return the dotted path of a module or weight as it would be without torch.compile's wrappers."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the parameters of this module alone. An absent one, such as a bias, is None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def forward_hooks(module: nn.Module) -> Hooks:
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> Hooks:
    return module._forward_pre_hooks


def global_hooks() -> list[Callable[..., Any]]:
    """Return the forward hooks and pre-hooks that run for every module."""
    return [*torch_module._global_forward_pre_hooks.values(), *torch_module._global_forward_hooks.values()]


def accelerate_hook(module: nn.Module) -> Any:
    """Return the hook by which accelerate moves this module's inputs or weights, or None."""
    return vars(module).get("_hf_hook")


def active_modes() -> list[Any]:
    """Return the function modes and dispatch modes that this thread has entered."""
    return [*_get_current_function_mode_stack(), *_python_dispatch._get_current_dispatch_mode_stack()]


def cpu_has_bf16() -> bool:
    """Whether the CPU has AVX-512's instructions for bf16."""
    return torch.cpu._is_avx512_bf16_supported()


def called_module(frame: FrameType) -> Any:
    """Return the module whose call is running in this stack frame, or None."""
    return frame.f_locals.get("self") if frame.f_code.co_name in ("forward", "_call_impl") else None


def checkpoint_frames() -> Iterator[FrameType]:
    """Yield this thread's frames in torch.utils.checkpoint, innermost first. torch keeps no other record."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            yield frame
        frame = frame.f_back


def is_recomputing(frame: FrameType) -> bool:
    """Whether one of the `checkpoint_frames` runs its function again for a backward pass."""
    return frame.f_code.co_name in ("backward", "recompute_fn")


def checkpoint_node(frame: FrameType) -> Any:
    """Return the autograd node of a reentrant checkpoint from one of the `checkpoint_frames`, or None."""
    node = frame.f_locals.get("ctx")
    return node if isinstance(node, torch.autograd.function.BackwardCFunction) else None


def attention_implementation(config: Any) -> Any:
    """Return the name of the attention function that the config selects, such as "sdpa"."""
    return config._attn_implementation


def supports_attention_backend(model: Any) -> bool:
    """Whether the model hands its keyword arguments down to a registered attention function."""
    return model._supports_attention_backend


def is_stateful(model: nn.Module) -> bool:
    """Whether transformers 5.17 marks the model as recurrent. In 5.27 only its `layer_types` show that."""
    return getattr(model, "_is_stateful", False)


def next_generation_arguments(model: Any, output: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the cache, mask and positions that `generate` would pass to the step after `output`."""
    return model._update_model_kwargs_for_generation(output, arguments)


def measured_cache_argument(attention: nn.Module) -> str | None:
    """Return the name of the cache argument if this layer's `forward` asks the cache for its length."""
    code = inspect.unwrap(type(attention).forward).__code__
    names = [name for name in ("cache", "past_key_values") if name in code.co_varnames]
    return names[0] if names and "get_seq_length" in code.co_names else None


def optional_file(name: str, file: str, revision: str | None, raises_http_errors: bool = False) -> str | None:
    """Return the local path of a checkpoint's file, downloading it if necessary, or None if there is none.

    An HTTP error from the hub counts as a missing file unless `raises_http_errors` is set.
    """
    return cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=raises_http_errors,
    )
