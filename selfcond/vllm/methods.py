"""Wrapping a method for good. vLLM's processes never go back to being plain."""

from collections.abc import Callable
from functools import wraps
from typing import Any

Method = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Method) -> None:
    """Send the calls of a class's, object's or module's function to `wrapper(function, ...)`."""
    method = getattr(owner, name)
    setattr(owner, name, wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))
