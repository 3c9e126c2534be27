"""Keeping other calls out of a model while it is patched for ours. They would change the results of both."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any

from torch import nn

from selfcond.errors import SelfcondError
from selfcond.model.patching import is_in_pass, wrap_method

PATIENCE = 10.0  # seconds, for a call that is under way


class Gate:
    """Until the stack closes, `trunks` run only in our own passes, or in the thread `owner`."""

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
    """A call that began before the gate was there has left no sign but its thread's stack."""
    for thread, top in sys._current_frames().items():
        frame = None if thread == threading.get_ident() else top
        while frame is not None:
            is_call = frame.f_code.co_name in ("forward", "_call_impl")
            if is_call and any(frame.f_locals.get("self") is part for part in (model, model.base_model)):
                yield frame
            frame = frame.f_back
