"""Running a block's own code with random values in place of what its layers would give.

Between its layers the block may only move, add and multiply values that it has been given. What it computes
there is then a polynomial, so a lean block that agrees with it on random values agrees with it on all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from selfcond.model.attention import Scoring
from selfcond.model.findings import is_stock
from selfcond.model.lean.leaves import PLAIN, Leaves, Norm, Unrecognised
from selfcond.model.patching import patch
from selfcond.model.sites import Site

TOKENS = 3
ARITHMETIC = {"add", "add_", "sub", "mul", "mul_", "neg", "cat", "stack", "repeat_interleave"}
COPIES = {"clone", "_to_copy", "_unsafe_view", "type_as"}


class Call(NamedTuple):
    module: nn.Module
    kind: Site | Norm | str  # the last names an activation
    input: Tensor
    output: Tensor


class Attention(NamedTuple):
    layer: int
    q: Tensor  # [tokens, heads, dim]
    k: Tensor
    v: Tensor
    scoring: Scoring
    output: Tensor
    after: int  # how many calls came before it


class Trace(NamedTuple):
    input: Tensor  # [tokens, width]
    angles: tuple[Tensor, ...]  # cos and sin [tokens, any] if the block is given them; token 0 is not turned
    calls: list[Call]
    attentions: list[Attention]
    output: Tensor
    tuple_length: int  # of what the block returns; 0 for a bare tensor


def find_angles(arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    """The rotary cos and sin among a block's arguments."""
    pairs = (pair for pair in arguments if isinstance(pair, tuple) and len(pair) == 2)
    return next((pair for pair in pairs if isinstance(pair[0], Tensor) and isinstance(pair[1], Tensor)), ())


class _Polynomial(TorchDispatchMode):
    """Refuses any other op, and any tensor that comes from elsewhere."""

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
    """No weight is read, and all values are fp32 on the CPU, whatever the model's are."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = {site.module: site for site in sites}
        self._random = torch.Generator().manual_seed(0)
        self._leaves = Leaves(self._random)

    def trace(
        self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Trace:
        """`args` and `kwargs` are what the model gave the block for one row of TOKENS tokens."""
        mode, calls, attentions = _Polynomial(), list[Call](), list[Attention]()

        def given(*shape: int) -> tuple[Tensor, Tensor]:
            """Random values, and a copy that the block is free to change."""
            values = torch.randn(shape, generator=self._random, **PLAIN)
            return values, mode.know(values.clone())

        def layer(module: nn.Module, x: Tensor) -> Tensor:
            with mode.paused():
                kind = self._sites.get(module) or self._leaves.identify(module, x.shape[-1])
                output, copy = given(*x.shape[:-1], kind.width if isinstance(kind, Site) else x.shape[-1])
                calls.append(Call(module, kind, x.clone(), output))
            return copy

        def attend(index: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
            with mode.paused():
                output, copy = given(*q.shape[:2], v.shape[2])
                attentions.append(
                    Attention(index, q.clone(), k.clone(), v.clone(), scoring, output, len(calls))
                )
            return copy

        hidden, copy = given(*args[0].shape)
        real = find_angles([*args, *kwargs.values()])
        angles = tuple(part.to("cpu", torch.float32, copy=True) for part in real)
        for part, unturned in zip(angles, (1, 0), strict=False):
            mode.know(part).view(TOKENS, -1)[0] = unturned
        args = [copy, *(angles if real and value is real else value for value in args[1:])]
        kwargs = {name: angles if real and value is real else value for name, value in kwargs.items()}
        with ExitStack() as stack:
            for module in list(block.modules())[1:]:
                site = self._sites.get(module)
                if not is_stock(module) or (site and not site.is_plain):
                    raise Unrecognised
                if not module._modules and not isinstance(module, nn.Dropout | nn.Identity):
                    patch(stack, module, "forward", partial(layer, module))
            with mode:
                result = forward(*args, **kwargs | {"selfcond_step": attend})
        output, *others = result if isinstance(result, tuple) else [result]
        if output.shape != hidden.shape or any(other is not None for other in others):
            raise Unrecognised
        flat = tuple(part.view(TOKENS, -1) for part in angles)
        return Trace(hidden[0], flat, calls, attentions, output[0], len(result) * isinstance(result, tuple))
