"""Wrapping a method permanently. The plugin is never removed from a vLLM process."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

Method = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Method) -> None:
    """Send the calls of a class's, object's or module's function to `wrapper(function, ...)`."""
    method = getattr(owner, name)
    wrapped: Method = partial(wrapper, method)
    if isinstance(owner, type):  # A partial is quicker to call, but only a function is given `self`.
        wrapped = lambda *args, **kwargs: wrapper(method, *args, **kwargs)  # noqa: E731
    setattr(owner, name, wraps(method)(wrapped))
