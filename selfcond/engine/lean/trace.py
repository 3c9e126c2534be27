"""Traces a block's own code on random values, and recognizes its norms and activations by their outputs.

Between its layers the block may only move, add and multiply values that it has been given. What it computes
there is then a polynomial, so a lean block that agrees with it on random values agrees with it on all values.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfcond.engine.attention import ScoreOptions
from selfcond.model.findings import is_unpatched, settings, trace_foreign
from selfcond.model.patching import patch
from selfcond.model.private_api import PARAMETERS_ATTRIBUTE, TorchDispatchMode, own_buffers, own_parameters
from selfcond.model.sites import Site

CPU_FP32: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}  # whatever torch's defaults are
ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
TOKENS = 3
ARITHMETIC = {"add", "add_", "sub", "mul", "mul_", "neg", "cat", "stack", "repeat_interleave"}
COPIES = {"clone", "_to_copy", "_unsafe_view", "type_as"}


class Unrecognised(Exception):
    """The block does something that a lean one does not."""


class Norm(NamedTuple):
    eps: float
    centred: bool
    offset: float  # added to the weight


def close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=2e-5, atol=2e-5)


class _LayerIdentifier:
    """Recognizes norms and activations. Modules with the same class and settings are tried only once."""

    def __init__(self, random: torch.Generator) -> None:
        self._random = random
        self._known: dict[object, Norm | str] = {}

    def identify(self, module: nn.Module, width: int) -> Norm | str:
        """Return the module's norm over the last dimension, or the name of its activation."""
        shapes = {name: p.shape for name, p in own_parameters(module).items() if p is not None}
        if own_buffers(module) or shapes.keys() - {"weight", "bias"} or set(shapes.values()) - {(width,)}:
            raise Unrecognised
        values = settings(module)
        functions = [getattr(module, name) for name in values if callable(getattr(module, name))]
        key = type(module), width, *shapes, repr(values), *functions
        if key not in self._known:
            self._known[key] = self._try(module, width, list(shapes), list(values.values()))
        return self._known[key]

    def _try(self, module: nn.Module, width: int, names: list[str], values: list[Any]) -> Norm | str:
        # Tiny values show the epsilon, and huge ones a clamp.
        scales = torch.tensor([1e-4, 1e-3, 1e-2, 1.0, 2.0, 4.0, 30.0, 1e4], **CPU_FP32)
        scales = scales.repeat(-(-64 // width))[:, None]
        x = (torch.randn(len(scales), width, generator=self._random, **CPU_FP32) + 0.5) * scales
        own = {name: torch.randn(width, generator=self._random, **CPU_FP32) for name in names}
        with ExitStack() as stack, trace_foreign() as patches:
            patch(stack, module, PARAMETERS_ATTRIBUTE, own_parameters(module) | own)
            y = type(module).forward(module, x.clone()[None])[0]
        if patches:  # Patches may act differently on another input.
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


class LayerCall(NamedTuple):
    module: nn.Module
    kind: Site | Norm | str  # a string is the name of an activation
    input: Tensor
    output: Tensor


class Attention(NamedTuple):
    layer: int
    q: Tensor  # [tokens, heads, dim]
    k: Tensor
    v: Tensor
    scoring: ScoreOptions
    output: Tensor
    after: int  # how many layer calls came before it


class Trace(NamedTuple):
    input: Tensor  # [tokens, width]
    angles: tuple[Tensor, ...]  # cos and sin [tokens, any], if the block gets them; token 0 is not rotated
    calls: list[LayerCall]
    attentions: list[Attention]
    output: Tensor
    tuple_length: int  # the length of the tuple that the block returns; 0 for a bare tensor


def find_angles(arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    """Return the rotary cos and sin among a block's arguments, or an empty tuple."""
    pairs = (pair for pair in arguments if isinstance(pair, tuple) and len(pair) == 2)
    return next((pair for pair in pairs if isinstance(pair[0], Tensor) and isinstance(pair[1], Tensor)), ())


class _Polynomial(TorchDispatchMode):
    """Allows only views, copies and arithmetic, and only on tensors that the trace has supplied."""

    def __init__(self) -> None:
        super().__init__()
        self.known: dict[int, Tensor] = {}
        self.is_watching = True

    def know(self, tensor: Tensor) -> Tensor:
        self.known[id(tensor)] = tensor
        return tensor

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.is_watching = False
        yield
        self.is_watching = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_watching:
            return op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if not (op.is_view or name in ARITHMETIC or name in COPIES or (name == "dropout" and not args[2])):
            raise Unrecognised
        if any(id(tensor) not in self.known for tensor in _tensors(args)):
            raise Unrecognised
        result = op(*args, **(kwargs or {}))
        for tensor in _tensors([result]):
            self.know(tensor)
        return result


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    flat = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in flat if isinstance(item, Tensor)]


class Tracer:
    """Traces blocks. It reads no weight, and all its values are fp32 on the CPU, whatever the model's are."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = {site.module: site for site in sites}
        self._random = torch.Generator().manual_seed(0)
        self._identifier = _LayerIdentifier(self._random)

    def trace(
        self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Trace:
        """Trace a block with the `args` and `kwargs` that the model gave it for one row of TOKENS tokens."""
        mode, calls, attentions = _Polynomial(), list[LayerCall](), list[Attention]()

        def given(*shape: int) -> tuple[Tensor, Tensor]:
            """Return random values, and a copy of them that the block is free to change."""
            values = torch.randn(shape, generator=self._random, **CPU_FP32)
            return values, mode.know(values.clone())

        def layer(module: nn.Module, x: Tensor) -> Tensor:
            with mode.paused():
                kind = self._sites.get(module) or self._identifier.identify(module, x.shape[-1])
                output, copy = given(*x.shape[:-1], kind.width if isinstance(kind, Site) else x.shape[-1])
                calls.append(LayerCall(module, kind, x.clone(), output))
            return copy

        def attend(index: int, q: Tensor, k: Tensor, v: Tensor, scoring: ScoreOptions) -> Tensor:
            with mode.paused():
                output, copy = given(*q.shape[:2], v.shape[2])
                attentions.append(
                    Attention(index, q.clone(), k.clone(), v.clone(), scoring, output, len(calls))
                )
            return copy

        hidden, copy = given(*args[0].shape)
        real = find_angles([*args, *kwargs.values()])
        angles = tuple(part.to("cpu", torch.float32, copy=True) for part in real)
        for part, unrotated in zip(angles, (1, 0), strict=False):
            mode.know(part).view(TOKENS, -1)[0] = unrotated
        args = [copy, *(angles if real and value is real else value for value in args[1:])]
        kwargs = {name: angles if real and value is real else value for name, value in kwargs.items()}
        with ExitStack() as stack:
            for module in list(block.modules())[1:]:
                site = self._sites.get(module)
                if not is_unpatched(module) or (site and not site.is_plain):
                    raise Unrecognised
                if not list(module.children()) and not isinstance(module, nn.Dropout | nn.Identity):
                    patch(stack, module, "forward", partial(layer, module))
            with mode:
                result = forward(*args, **kwargs | {"selfcond_step": attend})
        output, *others = result if isinstance(result, tuple) else [result]
        if output.shape != hidden.shape or any(other is not None for other in others):
            raise Unrecognised
        flat = tuple(part.view(TOKENS, -1) for part in angles)
        return Trace(hidden[0], flat, calls, attentions, output[0], len(result) * isinstance(result, tuple))
