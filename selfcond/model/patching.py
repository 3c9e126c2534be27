"""Changing a caller's model for a while, and keeping other calls out of it until that is undone."""

import inspect
import operator
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.activations import FastGELUActivation, NewGELUActivation

from selfcond.errors import SelfcondError
from selfcond.model.anatomy import has_dynamic_rope, input_device
from selfcond.model.private_api import called_module
from selfcond.model.sites import Site
from selfcond_kernels.activation import gelu_tanh

# cuDNN's attention is left out. It builds a plan for every new shape, and nearly every batch has a new one.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
PATIENCE = 10.0  # Seconds to wait for a call that another thread has already begun.

_users: WeakKeyDictionary[nn.Module, tuple[int, str]] = WeakKeyDictionary()  # model -> (thread, purpose)
_users_lock = threading.RLock()  # It is reentrant, since the garbage collector may end a block at any time.
_stance, _eager_users = ExitStack(), list[None]()
_inference_state = threading.local()  # Its `model` is the one that this thread runs under `inference`.
_ABSENT = object()
Change = Callable[[Tensor], Tensor]


def patch(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Shadow an attribute on the instance. The module tree, hooks and state_dict are not touched.

    A copy or pickle made meanwhile has the attribute as it was.
    """
    attributes = vars(owner)
    if isinstance(owner, nn.Module):
        earlier = attributes.get("__getstate__")
        originals = {name: attributes.get(name, _ABSENT), "__getstate__": _ABSENT}
        originals |= earlier.args[1] if earlier else {}
        _shadow(stack, attributes, "__getstate__", partial(_unpatched_state, owner, originals))
    # A config writes all its attributes as JSON, so it cannot hold a `__getstate__`.
    elif isinstance(value, str):
        value = _PatchedString(value)
        value.original = getattr(owner, name, None)
    _shadow(stack, attributes, name, value)


class _PatchedString(str):
    """A patched string, which is copied and pickled as the value that it shadows."""

    original: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((self.original,), 0)


def _unpatched_state(module: nn.Module, originals: dict[str, Any]) -> dict[str, Any]:
    state = type(module).__getstate__(module) | originals
    return {name: value for name, value in state.items() if value is not _ABSENT}


def _shadow(stack: ExitStack, attributes: dict[str, Any], name: str, value: Any) -> None:
    if name in attributes:
        stack.callback(attributes.__setitem__, name, attributes[name])
    else:
        stack.callback(attributes.pop, name, None)
    attributes[name] = value


def wrap_method(
    stack: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any], keep_signature: bool = False
) -> None:
    """Send a method's calls to `wrapper(method, ...)`.

    torch.compile guards on an instance's `forward`, so a model compiled earlier sees the change. For a
    plain function it compares only the code, so wrapping again later does not make it compile again.
    """
    method = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    if keep_signature:  # transformers reads the signature to decide which arguments to pass.
        call.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
    patch(stack, owner, name, call)


@contextmanager
def claimed(model: nn.Module, purpose: str) -> Iterator[None]:
    """Claim the sole right to patch the model. Two users' patches would change each other's results."""
    with _users_lock:
        if model in _users:
            thread, other = _users[model]
            where = "" if thread == threading.get_ident() else " in another thread"
            raise SelfcondError(
                f"{purpose} cannot start: the model is in use by {other}{where}; let that end first, and "
                "join conditions with selfcond.combine"
            )
        _users[model] = threading.get_ident(), purpose
    try:
        yield
    finally:
        del _users[model]


def claim_of(model: nn.Module) -> str | None:
    """Return the purpose for which this thread has claimed the model, or None."""
    thread, purpose = _users.get(model, (None, None))
    return purpose if thread == threading.get_ident() else None


@contextmanager
def _eager() -> Iterator[None]:
    """Turn torch.compile off. The setting is global, so it is restored only when its last user ends."""
    with _users_lock:
        if not _eager_users:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_users.append(None)
    try:
        yield
    finally:
        with _users_lock:
            _eager_users.pop()
            if not _eager_users:
                _stance.close()


def prepare_inference(stack: ExitStack, model: PreTrainedModel) -> None:
    """Turn off dropout, compiled graphs that would miss our patches, and RoPE's memory of earlier calls."""
    stack.enter_context(_eager())
    for module in model.modules():
        if module.training:
            patch(stack, module, "training", False)
    for module in rotary_modules(model, "dynamic") if has_dynamic_rope(model) else ():
        wrap_method(stack, module, "forward", partial(_without_history, module.original_max_seq_len))


def rotary_modules(model: PreTrainedModel, rope_type: str) -> list[Any]:
    return [module for module in model.modules() if rope_type in str(vars(module).get("rope_type"))]


def _without_history(
    switch: int, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Dynamic RoPE keeps the angles of the longest text that it has seen, until a short text resets them."""
    if position_ids.max() + 1 < switch:
        return forward(x, position_ids, *args, **kwargs)
    reset = partial(forward, x, torch.zeros_like(position_ids[..., :1]), *args, **kwargs)
    reset()
    angles = forward(x, position_ids, *args, **kwargs)
    reset()
    return angles


def use_fast_ops(stack: ExitStack, model: PreTrainedModel, linears: Mapping[nn.Module, Any]) -> None:
    """Use faster ops for the same maths. `linears` maps modules to the `forward` that replaces theirs."""
    for module in model.modules():
        if module in linears:
            patch(stack, module, "forward", linears[module])
        elif type(module) in (NewGELUActivation, FastGELUActivation) and "forward" not in vars(module):
            patch(stack, module, "forward", gelu_tanh)
    if input_device(model).type == "cuda":
        stack.enter_context(sdpa_kernel(ATTENTION))
    # glibc keeps freed memory up to twice the largest block under 32 MiB that it has seen freed. Without
    # this one, every layer's activations go back to the system and are paged in again by the next.
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


@contextmanager
def inference(model: PreTrainedModel) -> Iterator[None]:
    """Run without gradients, and in the model's own dtype even under the caller's autocast."""
    before, _inference_state.model = getattr(_inference_state, "model", None), model
    try:
        with torch.inference_mode(), torch.autocast(input_device(model).type, enabled=False):
            yield
    finally:
        _inference_state.model = before


def is_in_pass(model: nn.Module) -> bool:
    return getattr(_inference_state, "model", None) is model


class Gate:
    """Refuses calls of `trunks` until the stack closes, except in our passes and in the thread `owner`."""

    def __init__(self, stack: ExitStack, model: nn.Module, trunks: Iterable[nn.Module], purpose: str) -> None:
        self.owner: int | None = threading.get_ident()
        self._model, self._purpose = model, purpose
        for trunk in trunks:
            wrap_method(stack, trunk, "forward", self._admit, keep_signature=True)
        earlier, deadline = set(_calls_elsewhere(model)), time.monotonic() + PATIENCE
        while earlier and (earlier := earlier & set(_calls_elsewhere(model))):
            if time.monotonic() > deadline:
                raise SelfcondError(
                    f"{purpose} cannot start: another thread is running the model; let it end"
                )
            time.sleep(0.001)

    def _admit(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (is_in_pass(self._model) or threading.get_ident() == self.owner):
            raise SelfcondError(
                f"the model cannot be called: it is in use by {self._purpose}, in this or another thread; "
                "let that end first, or load a second copy"
            )
        return forward(*args, **kwargs)


def _calls_elsewhere(model: nn.Module) -> Iterator[FrameType]:
    """Yield the frames in which other threads run the model. A call that began earlier shows only there."""
    for thread, top in sys._current_frames().items():
        frame = None if thread == threading.get_ident() else top
        while frame is not None:
            if (called := called_module(frame)) is model or called is model.base_model:
                yield frame
            frame = frame.f_back


class _Logits(TorchFunctionMode):
    """Changes a router's logits as they are computed. A hook would run after the experts are chosen."""

    def __init__(self, width: int, change: Change) -> None:
        super().__init__()
        self.width, self.change = width, change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self.change(result) if func is F.linear and result.shape[-1] == self.width else result


def call_changed(site: Site, change: Change, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the site's `forward`, with `change` applied to its units [..., width]."""
    if site.kind == "router":
        with _Logits(site.width, change):
            return forward(*args, **kwargs)
    output = forward(*args, **kwargs)
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)


def watch_site(stack: ExitStack, site: Site, show: Callable[[Any], object]) -> None:
    """Call `show` with the site's output in each call, after any forcing, until the stack closes."""

    def hook(module: object, args: object, output: Any) -> None:
        show(output[0] if site.kind != "linear" and isinstance(output, tuple | list) else output)

    if site.kind == "router":
        wrap_method(stack, site.module, "forward", partial(_show_logits, site, show))
    else:
        stack.enter_context(site.module.register_forward_hook(hook))


def _show_logits(site: Site, show: Callable[[Any], object], forward: Any, *args: Any, **kwargs: Any) -> Any:
    seen: list[Tensor] = []

    def keep(logits: Tensor) -> Tensor:
        seen.append(logits)
        return logits

    output = call_changed(site, keep, forward, *args, **kwargs)
    for logits in seen:  # They are shown only now, since an inner forcing writes to them after `keep`.
        show(logits)
    return output
