"""Telling norms and activations by what they compute."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfcond.model.findings import settings
from selfcond.model.foreign_code import trace_foreign
from selfcond.model.patching import patch

PLAIN: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}  # whatever torch's defaults are
ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


class Unrecognised(Exception):
    """The block does something that a lean one does not."""


class Norm(NamedTuple):
    eps: float
    centred: bool
    offset: float  # added to the weight


def close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=2e-5, atol=2e-5)


class Leaves:
    """Modules of one class and the same settings are tried once."""

    def __init__(self, random: torch.Generator) -> None:
        self._random = random
        self._known: dict[object, Norm | str] = {}

    def identify(self, module: nn.Module, width: int) -> Norm | str:
        """A norm over the last dimension, or the name of an activation."""
        shapes = {name: p.shape for name, p in module._parameters.items() if p is not None}
        if module._buffers or shapes.keys() - {"weight", "bias"} or set(shapes.values()) - {(width,)}:
            raise Unrecognised
        values = settings(module)
        functions = [getattr(module, name) for name in values if callable(getattr(module, name))]
        key = type(module), width, *shapes, repr(values), *functions
        if key not in self._known:
            self._known[key] = self._try(module, width, list(shapes), list(values.values()))
        return self._known[key]

    def _try(self, module: nn.Module, width: int, names: list[str], values: list[Any]) -> Norm | str:
        # Tiny values show the epsilon, and huge ones a clamp.
        scales = torch.tensor([1e-4, 1e-3, 1e-2, 1.0, 2.0, 4.0, 30.0, 1e4], **PLAIN)
        scales = scales.repeat(-(-64 // width))[:, None]
        x = (torch.randn(len(scales), width, generator=self._random, **PLAIN) + 0.5) * scales
        own = {name: torch.randn(width, generator=self._random, **PLAIN) for name in names}
        with ExitStack() as stack, trace_foreign() as patches:
            patch(stack, module, "_parameters", module._parameters | own)
            y = type(module).forward(module, x.clone()[None])[0]
        if patches:  # they may act otherwise another time
            raise Unrecognised
        for name, function in ACTIVATIONS.items():
            if not own and close(y, function(x)):
                return name
        for eps in (value for value in values if isinstance(value, float)):
            for centred in False, True:
                z = x - x.mean(1, keepdim=True) * centred
                z = z * (z.square().mean(1, keepdim=True) + eps).rsqrt()
                for offset in 0.0, 1.0:
                    if close(y, z * (own.get("weight", 1.0) + offset) + own.get("bias", 0.0)):
                        return Norm(eps, centred, offset)
        raise Unrecognised
