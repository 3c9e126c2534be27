"""Wrapping a method for good. vLLM's processes never go back to being plain."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

Method = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Method) -> None:
    """Send the calls of a class's, object's or module's function to `wrapper(function, ...)`."""
    method = getattr(owner, name)
    wrapped: Method = partial(wrapper, method)
    if isinstance(owner, type):  # only a function is given `self`, but a partial is quicker to call
        wrapped = lambda *args, **kwargs: wrapper(method, *args, **kwargs)  # noqa: E731
    setattr(owner, name, wraps(method)(wrapped))
