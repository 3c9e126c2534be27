"""Where a site's units lie in a call of its module, to be read or changed there."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from selfcond.model.patching import wrap_method
from selfcond.model.sites import Site

Change = Callable[[Tensor], Tensor]


class _Logits(TorchFunctionMode):
    """A router chooses in the call that computes its logits, so a hook on its output comes too late."""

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
    """Show what the site gives in each call, after any forcing, until the stack closes."""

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
    for logits in seen:  # only now, since a forcing further in writes to them after `keep`
        show(logits)
    return output
