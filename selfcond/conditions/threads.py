"""Which calls a `conditioned` block steers: those of its own threads, and their reruns in a backward pass."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import wraps
from itertools import takewhile
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from selfcond.errors import SelfcondError
from selfcond.model.private_api import checkpoint_frames, checkpoint_node, is_recomputing

_classes_lock = threading.Lock()


class ThreadState(threading.local):
    """What one thread is doing with the model."""

    def __init__(self) -> None:
        self.steered = False
        self.handed_plain = False  # Whether it runs a `generate` handed over by a thread outside the block.
        # In `generate`, this holds the prompt's length and where each row's reply opens.
        self.prompt: tuple[Tensor, Tensor | None] | None = None
        self.fed: Tensor | None = None  # In `generate` on a recurrent model, this counts the tokens so far.
        # In the model's forward, this holds the ids, the labels, and whether the call may score tokens.
        self.outer: tuple[Any, Any, bool] | None = None
        self.slots: Tensor | None = None  # In the blocks, this is int32 [rows, length].
        self.unrecorded = False  # Whether a forced site has run with gradients off or in a checkpoint.


class Threads:
    def __init__(self) -> None:
        self.call, self.ended = ThreadState(), False
        self.call.steered = True
        self._older = set(threading.enumerate())
        self._running, self._idle = 0, threading.Condition()

    def end(self) -> None:
        """Wait for the calls that were handed over, which would otherwise go on unsteered."""
        with self._idle:
            self.ended = True
            self._idle.wait_for(lambda: not self._running)
        self.call.steered = False

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def steered(*args: Any, **kwargs: Any) -> Any:
            with self._idle:
                if self.ended and not self.call.steered:
                    _refuse(
                        "the `conditioned` block ended before this call began; wait for the call inside "
                        "the block",
                        kwargs,
                    )
                self._running += 1
            before, self.call.steered = self.call.steered, True
            try:
                return function(*args, **kwargs)
            finally:
                self.call.steered = before
                with self._idle:
                    self._running -= 1
                    self._idle.notify_all()

        return steered

    def check_plain(self, kwargs: dict[str, Any]) -> None:
        """Refuse a streaming call from a new thread, since it is unclear whether it should be steered."""
        is_new = threading.current_thread() not in self._older
        if kwargs.get("streamer") is not None and is_new and not self.call.handed_plain:
            _refuse(
                "a thread started during a `conditioned` block streams from the model, and selfcond cannot "
                "tell whether to steer it; start it with target=model.generate or "
                "target=live.bind(function)",
                kwargs,
            )

    def follow_generate(self, stack: ExitStack, model: Any) -> None:
        """Steer `model.generate` if the thread that looks it up is steered, whichever thread then calls it.

        Only a descriptor on the class learns who reads an attribute. Other instances are passed through.
        """
        kind = type(model)
        with _classes_lock:
            if not isinstance(reader := vars(kind).get("generate"), _Generate):
                kind.generate = reader = _Generate(kind)
            reader.models[id(model)] = self._hand_over
        stack.callback(reader.forget, model)

    def _hand_over(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        if self.call.steered:
            return self.bind(generate)
        reader = threading.current_thread()

        @wraps(generate)
        def plain(*args: Any, **kwargs: Any) -> Any:
            before = self.call.handed_plain
            self.call.handed_plain = before or threading.current_thread() is not reader
            try:
                return generate(*args, **kwargs)
            finally:
                self.call.handed_plain = before

        return plain


class _Generate:
    """Replaces a class's `generate` while any of its models is in a `conditioned` block."""

    def __init__(self, kind: Any) -> None:
        self.kind, self.is_own = kind, "generate" in vars(kind)
        self.method = inspect.getattr_static(kind, "generate")
        self.models: dict[int, Callable[..., Any]] = {}

    def __get__(self, model: Any, kind: Any = None) -> Any:
        if type(model) is not self.kind:  # It was read from the class, or from an instance of a subclass.
            return self.method.__get__(model, kind)
        generate = vars(model).get("generate") or self.method.__get__(model, kind)
        hand_over = self.models.get(id(model))
        return hand_over(generate) if hand_over else generate

    def __set__(self, model: Any, value: Any) -> None:
        vars(model)["generate"] = value

    def __delete__(self, model: Any) -> None:
        del vars(model)["generate"]

    def forget(self, model: Any) -> None:
        with _classes_lock:
            del self.models[id(model)]
            if not self.models and self.is_own:
                self.kind.generate = self.method
            elif not self.models:
                del self.kind.generate


def _refuse(message: str, kwargs: dict[str, Any]) -> NoReturn:
    if (streamer := kwargs.get("streamer")) is not None:
        streamer.end()  # Its reader would otherwise wait for ever.
    raise SelfcondError(message)


def will_run_again() -> bool:
    return not torch.is_inference_mode_enabled() and any(_checkpoints())


def is_second_run() -> bool:
    return torch.is_grad_enabled() and any(map(is_recomputing, checkpoint_frames()))


def on_backward(output: Any, hook: Callable[[Any], None]) -> None:
    """Call `hook` when a gradient reaches a model's `output`, or the checkpoint that is computing it."""
    for value in output.values() if isinstance(output, Mapping) else output:
        if isinstance(value, Tensor) and value.requires_grad:
            value.register_hook(hook)
    # A reentrant checkpoint records no graph, and is one node in the caller's graph.
    for frame in _checkpoints():
        if (node := checkpoint_node(frame)) is not None:
            node.register_prehook(hook)


def _checkpoints() -> Iterator[FrameType]:
    """Yield the frames of the open checkpoints that are in their first run."""
    return takewhile(lambda frame: not is_recomputing(frame), checkpoint_frames())
