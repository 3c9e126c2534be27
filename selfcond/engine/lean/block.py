"""Running one lean block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from selfcond.engine.lean.wiring import NormLayer, Sites, Wiring
from selfcond.engine.step import Step
from selfcond.engine.weights import Linears, merged_weight
from selfcond.model.private_api import own_parameters
from selfcond_kernels.activation import activate
from selfcond_kernels.attention import rotate_append
from selfcond_kernels.linear import merged_linear
from selfcond_kernels.norm import add_norm
from selfcond_kernels.overwrite import Forced

# It sees the output [tokens, units] of merged sites, and may leave an overwrite to the op that reads it next.
OutputHook = Callable[[Tensor, Step], Forced | None]
NormArguments = tuple[Tensor | None, Tensor | None, float, bool]  # weight, bias, eps and centred
NO_NORM: NormArguments = (None, None, 0.0, False)
Buffers = Callable[[str, int], Tensor]  # (name, width) -> [tokens, width], the same for every block


class LeanBlock:
    """It takes 10 launches on a GPU, whatever is forced. Each writes to a buffer that stays where it is."""

    def __init__(self, wiring: Wiring, linears: Linears) -> None:
        self.wiring = w = wiring
        self.groups = w.qkv, w.projection, w.ups, w.down
        self.taps: tuple[OutputHook | None, ...] = (None,) * len(self.groups)
        self._matmuls = [_matmul(sites, linears) for sites in self.groups]
        self._widths = [sum(site.width for site in sites) for sites in self.groups]
        self._first, self._second = _norm(w.first_norm), _norm(w.second_norm)
        self._after_attention, self._after_mlp = (
            _norm(n) if n else None for n in (w.attention_norm, w.mlp_norm)
        )
        q, k, _ = w.heads
        self._turning: dict[str, Any] = {"interleaved": bool(w.rotation and w.rotation.interleaved)}
        if q.norm and k.norm:
            self._turning |= {"q_norm": _weight(q.norm), "k_norm": _weight(k.norm), "eps": q.norm.norm.eps}

    def run(self, x: Tensor, angles: tuple[Tensor, ...], step: Step, buffer: Buffers) -> None:
        """Add the block's work to x [tokens, width]."""
        w = self.wiring

        def linear(number: int, rows: Tensor) -> tuple[Tensor, Forced | None]:
            z = buffer(f"linear {number}", self._widths[number])
            self._matmuls[number](rows, out=z)
            return z, tap(z, step) if (tap := self.taps[number]) else None

        def add(
            delta: Tensor, forced: Forced | None, own: NormArguments | None, then: NormArguments | None = None
        ) -> None:
            """Add delta to x. `own` is a norm of delta before that, and `then` a norm of x after it."""
            if own:
                add_norm(delta, None, *own, delta, forced=forced)
            norm, out = then or NO_NORM, normed if then else None
            add_norm(x, delta, *norm, out, w.multiplier, forced=None if own else forced)

        normed = buffer("normed", x.shape[1])
        add_norm(x, None, *self._first, normed)
        z, forced = linear(0, normed)
        q, k, v = (heads.of(z) for heads in w.heads)
        keys, values = step.cache.of(w.layer, k, v)
        rotate_append(
            q,
            k,
            v,
            keys,
            values,
            step.places,
            *angles,
            pages=step.cache.pages,
            forced=forced,
            **self._turning,
        )
        mixed = buffer("attended", w.projection[0].inputs)
        step.attend(w.layer, q, keys, values, out=mixed.view(*q.shape[:2], -1), **w.scoring._asdict())
        attended = linear(1, mixed)
        if w.is_parallel:
            if w.second_norm is not w.first_norm:
                add_norm(x, None, *self._second, normed)
            add(*attended, self._after_attention)
        else:
            add(*attended, self._after_attention, self._second)
        (u, forced), product = linear(2, normed), buffer("activated", w.down[0].inputs)
        activate(u[:, w.gate], w.activation, product, None if w.up is None else u[:, w.up], forced=forced)
        add(*linear(3, product), self._after_mlp)


def _matmul(sites: Sites, linears: Linears) -> Callable[..., object]:
    if sites[0].module in linears.of:
        layers = [linears.of[site.module] for site in sites]
        for layer in layers:  # a tape holds their addresses, and a parameter's `data` can be replaced
            layer.weight, layer.bias = layer.weight.detach(), _floats(layer.bias)
        return partial(merged_linear, layers=layers)
    weight = merged_weight(sites).t()
    biases: list[Any] = [site.module.bias for site in sites]
    if all(bias is None for bias in biases):
        return partial(torch.mm, mat2=weight)
    filled = [weight.new_zeros(s.width) if b is None else b for s, b in zip(sites, biases, strict=True)]
    return partial(torch.addmm, torch.cat(filled), mat2=weight)


def _weight(layer: NormLayer) -> Tensor | None:
    weight = _floats(own_parameters(layer.module).get("weight"))
    return weight + layer.norm.offset if weight is not None and layer.norm.offset else weight


def _floats(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.detach().float().contiguous()


def _norm(layer: NormLayer) -> NormArguments:
    return (
        _weight(layer),
        _floats(own_parameters(layer.module).get("bias")),
        layer.norm.eps,
        layer.norm.centred,
    )
